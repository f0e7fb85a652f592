"""The rules of the Metal Shading Language that C++ does not share.

Clang enforces most address-space rules itself. The rest are read from the preprocessed text, from
clang's warnings, from its syntax tree and from the code that it generates.
"""

import graphlib
import re
import subprocess
from collections.abc import Callable, Iterator
from typing import NoReturn

from metalsim import declarations, ir
from metalsim.errors import RuleError, quote_line
from metalsim.lowering import KERNEL, THREAD_MARK, THREADGROUP_VARIABLE, closing, lower

WARNING_FLAGS = [
    "-Wno-everything",
    "-Wc++11-narrowing",
    "-Wc++20-extensions",
    "-Wc++23-extensions",
    "-Wimplicit-float-conversion",
    "-Wno-implicit-int-float-conversion",
    "-Wreturn-type",
    "-Wvla",
]

_QUALIFIERS = "thread|threadgroup|device|constant"
_FORBIDDEN_WORDS = {
    "Metal has no such type": [r"double|long\s+long|__int128|wchar_t|\d+[uU]?(?:ll|LL)[uU]?"],
    "Metal lacks this part of C++": [
        r"goto|new|delete(?!\s*;)|virtual|dynamic_cast|typeid|try|catch|throw",
        "register|thread_local|asm",
    ],
    "Metal has no C++ standard library": [r"std\s*::"],
    "Metal reserves this name": [
        "vertex|fragment|threadgroup_imageblock|ray_data|object_data",
        r"kernel(?!\s*(?:\]\]|,\s*max_total|void\b))",
        # A type, then a keyword where a variable's name belongs.
        rf"(?!(?:{_QUALIFIERS}|const|volatile)\b)\w+\s+(?:half|bfloat|{_QUALIFIERS})(?=\s*[,)=;[])",
    ],
    "a Metal function cannot be called main": [r"main(?=\s*\()"],
}


def language_version(source: str) -> int:
    """The oldest version that must compile `source`: 4.0 for NAX, and otherwise macOS 14's."""
    return 400 if "<MetalPerformancePrimitives/" in source else 310


def _breach(reason: str, source: str, line: int) -> NoReturn:
    raise RuleError(reason + quote_line(source, line))


def _split(preprocessed: str) -> tuple[str, str]:
    """The stand-ins, and the shader without directives and strings, each line at its own number."""
    stand_ins: list[str] = []
    rows: dict[int, str] = {}
    line, in_shader = 1, False
    for row in preprocessed.split("\n"):
        if marker := re.match(r'# (\d+) "(.*)"', row):
            line, in_shader = int(marker[1]), marker[2] == "<stdin>"
            continue
        if not in_shader:
            stand_ins.append(row)
        elif not row.startswith("#") or "METAL internals" in row:
            rows[line] = rows.get(line, "") + re.sub(r'"(?:[^"\\]|\\.)+"', '"_"', row)
        line += 1
    shader = (rows.get(line, "") for line in range(1, max(rows, default=0) + 1))
    return "\n".join(stand_ins), "\n".join(shader)


def check_declarations(
    preprocessed: str, source: str, dump_tree: Callable[[str], str], newest_version: int
) -> None:
    stand_ins, shader = _split(lower(preprocessed, THREAD_MARK)[0])
    tree = dump_tree(f'# 1 "stand-ins"\n{stand_ins}\n# 1 "<stdin>"\n{shader}')
    for reason, line in declarations.breaches(tree, shader, newest_version):
        _breach(reason, source, line)


def check_conversions(tree: str, source: str) -> None:
    for line in declarations.implicit_bfloat_lines(tree):
        _breach(declarations.IMPLICIT_BFLOAT, source, line)


def check_text(preprocessed: str, source: str) -> None:
    _, text = _split(preprocessed)
    for reason, at in _text_breaches(text, language_version(source)):
        _breach(reason, source, text.count("\n", 0, at) + 1)


def _text_breaches(text: str, version: int) -> Iterator[tuple[str, int]]:
    for reason, words in _FORBIDDEN_WORDS.items():
        for found in re.finditer(rf"\b(?:{'|'.join(words)})(?!\B\w)", text):
            yield f"`{found[0]}`: {reason}", found.start()

    if version < 320:
        for found in re.finditer(r"(?:[=(,{;]|\breturn)\s*(\[)[&=\w\s,]*\]\s*[({]", text):
            yield "lambdas need Metal 3.2", found.start(1)

    bodies = []
    for kernel in KERNEL.finditer(text):
        if kernel[1] != "void":
            yield "a kernel must return void", kernel.start(1)
        opening = text.find("{", closing(text, kernel.end() - 1))
        bodies.append(range(opening, closing(text, opening)))
    for found in THREADGROUP_VARIABLE.finditer(text):
        if "*" not in found["type"] and not any(found.start() in body for body in bodies):
            yield "only a kernel can declare a threadgroup variable", found.start("name")

    internals = [range(*m.span()) for m in re.finditer(r"(?s)internals : enable.*?: disable", text)]
    for found in re.finditer(r"(?<!enum )\b(?:struct|class)\s+\w+\s*(?:<[^{};]*>\s*)?:(?!:)", text):
        if not any(found.start() in span for span in internals):
            yield "Metal has no derived classes", found.start()


def check_diagnostics(result: subprocess.CompletedProcess[str], source: str) -> None:
    if result.returncode != 0:
        report = re.sub(r"(?m)^.*: warning: .*\n(?:.*: note: .*\n)*", "", result.stderr)
        lines = re.findall(r"<stdin>:(\d+)", report) or ["0"]
        report = re.sub(r"\S*<stdin>:", "line ", report).strip()
        _breach(f"the shader does not compile:\n{report[:4000]}", source, int(lines[0]))
    for line, warning in re.findall(r"<stdin>:(\d+):[\d:]* warning: (.*)", result.stderr):
        if reason := _warning_breach(warning):
            _breach(reason, source, int(line))


def _warning_breach(warning: str) -> str | None:
    if "-conversion]" not in warning:
        return warning
    to_bfloat = re.search(r" to '(?:[^']*' \(aka ')?[^']*__bf16'", warning)
    return declarations.IMPLICIT_BFLOAT if to_bfloat else None


def check_code(module: ir.Module, source: str) -> None:
    try:
        graphlib.TopologicalSorter({s: f.callees for s, f in module.functions.items()}).prepare()
    except graphlib.CycleError as cycle:
        function = module.functions[cycle.args[1][0]]
        line = max(instruction.line for instruction in function.body)
        _breach(f"{function.name} is recursive", source, line)
    for function in module.functions.values():
        for reason, line in _code_breaches(function):
            _breach(reason, source, line)


def _code_breaches(function: ir.Function) -> Iterator[tuple[str, int]]:
    # Clang lets `thread T*` take a device pointer by deducing a T that has an address space.
    arguments = re.split(r"[<>,]", re.sub(r"<[^<>]*>(?=[ *&]*[*&])", "", function.name))
    lines = [instruction.line for instruction in function.body if instruction.line]
    if lines and any(re.search(r"__(?:global_|local)[^*&]*$", part) for part in arguments):
        yield f"{function.name} takes another address space's memory as thread memory", lines[0]
    # Clang casts a pointer to `thread` to copy a struct, which Metal allows, and for nothing else.
    copied = {
        value
        for instruction in function.body
        if ir.MEMORY_INTRINSIC.search(instruction.text)
        for value in re.findall(r"%\d+", instruction.text)
    }
    for instruction in function.body:
        text, line = instruction.text, instruction.line
        if "= addrspacecast" in text:
            cast = ir.CAST_TO_THREAD.search(text)
            if cast is None or cast[1] not in copied:
                spaces = re.findall(r"\bptr\b(?: addrspace\((\d)\))?", text)
                old, new = (ir.SPACES.get(space, "thread") for space in (spaces[0], spaces[-1]))
                yield f"{old} memory is used as {new} memory", line
        elif line and re.search(r"= bitcast <(\d+) x .* to <\1 x", text):
            yield "metalsim needs this vector conversion spelled as vec<T, N>(value)", line
