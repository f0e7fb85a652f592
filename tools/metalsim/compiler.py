"""Turns Metal source into a host library, and checks Metal's rules on the way.

The kernels of a source differ only in the explicit instantiation at its end. Everything before that
is checked and precompiled once.
"""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from metalsim import ir, rules
from metalsim.errors import RuleError
from metalsim.instrument import Variable, instrument
from metalsim.lowering import BUFFER_SLOTS, kernel_parameters, lower
from metalsim.toolchain import INCLUDE, TRIPLE, build_shared, cached, clang

_INSTANTIATION = re.compile(r"\btemplate\s*\[\[host_name[^;#]*;\s*\Z")
_TRAPS = "array-bounds,integer-divide-by-zero,shift-exponent,return"
_FRONT_END = [
    *("-Xclang", "-fsycl-is-device", "-Xclang", "-ffake-address-space-map"),
    # SYCL mode crashes on bfloat without a host target.
    *("-Xclang", "-aux-triple", "-Xclang", TRIPLE),
    *("-Xclang", f"-fsanitize={_TRAPS}", "-Xclang", f"-fsanitize-trap={_TRAPS}"),
    *("-Xclang", "-fbfloat16-excess-precision=none", "-Xclang", "-ffloat16-excess-precision=none"),
    *("-O1", "-Xclang", "-disable-llvm-passes", "-gline-tables-only", "-gno-column-info"),
    *("-cl-single-precision-constant", "-flax-vector-conversions=none", "-fsigned-char"),
    *("-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-fno-stack-protector"),
    *("-fno-math-errno", "-ffp-contract=off", "-fno-strict-float-cast-overflow"),
    # Or the optimiser could widen an offset that overflows on the GPU.
    "-fwrapv",
    # A variable that is read before it is set gives NaN or nonsense, not a lucky zero.
    "-ftrivial-auto-var-init=pattern",
    *("-fvisibility=hidden", "-fno-caret-diagnostics", "-fno-asynchronous-unwind-tables"),
    *rules.WARNING_FLAGS,
]
_BACK_END = ["-O1", "-w", "-x", "ir", "-"]


@dataclass(frozen=True)
class Kernel:
    library: Path
    buffer_names: dict[int, str]
    variables: list[Variable]


@dataclass(frozen=True)
class Specialisation:
    """The parts of a launch that decide what is compiled."""

    source: str
    entry: str
    constants: tuple[tuple[int, int], ...]
    newest_version: int


def compile_kernel(wanted: Specialisation) -> Kernel:
    folder = cached("kernel", repr(wanted), lambda folder: _build_kernel(folder, wanted))
    facts = json.loads((folder / "kernel.json").read_text())
    variables = [Variable(**variable) for variable in facts["variables"]]
    return Kernel(folder / "kernel.so", dict(facts["buffer_names"]), variables)


def _language_flags(version: int) -> list[str]:
    return ["-std=c++17" if version >= 400 else "-std=c++14", *_FRONT_END]


def _dump_tree(source: str, text: str, *flags: str | Path) -> str:
    language = _language_flags(rules.language_version(source))
    result = clang("-x", "c++", *language, "-undef", "-w", "-fsyntax-only", *flags, "-", text=text)
    rules.check_diagnostics(result, source)
    return result.stdout


def _build_header(folder: Path, source: str, newest_version: int) -> None:
    version = rules.language_version(source)
    macros = ["-undef", "-D__METAL__", f"-D__METAL_VERSION__={version}"]
    result = clang(
        *("-E", "-x", "c++", *_language_flags(version), *macros),
        *("-isystem", INCLUDE, "-include", "metalsim/entry.h", "-"),
        text=source,
    )
    rules.check_diagnostics(result, source)
    metal = result.stdout
    rules.check_text(metal, source)
    lowered, variable_names = lower(metal)
    (folder / "header.metal").write_text(metal, "utf-8")
    (folder / "header.h").write_text(lowered, "utf-8")
    (folder / "variables.json").write_text(json.dumps(variable_names))
    result = clang(
        *("-x", "c++-header", *_language_flags(version), "-undef", "-fpch-instantiate-templates"),
        *("-Xclang", "-fno-pch-timestamp", folder / "header.h", "-o", folder / "header.pch"),
    )
    rules.check_diagnostics(result, source)
    rules.check_declarations(
        metal, source, lambda text: _dump_tree(source, text, "-Xclang", "-ast-dump"), newest_version
    )


def _build_kernel(folder: Path, wanted: Specialisation) -> None:
    source, entry, version = wanted.source, wanted.entry, wanted.newest_version
    found = _INSTANTIATION.search(source)
    shared, instantiation = (source[: found.start()], found[0]) if found else (source, "")
    header = cached("header", f"{version} {shared}", lambda at: _build_header(at, shared, version))

    namespace, _, name = entry.partition("<")[0].rpartition("::")
    parameters = kernel_parameters((header / "header.metal").read_text("utf-8"), name)
    slots = ", ".join(str(parameter.slot) for parameter in parameters)
    first_line = shared.count("\n") + 1
    tail = (
        f'# {first_line} "<stdin>"\n{instantiation}\n'
        'extern "C" __attribute__((visibility("default"), nodebug)) void metalsim_entry() {'
        f"__metalsim::enter<{slots}>({entry}); }}"
    )
    rules.check_text(tail.rpartition("\n")[0], source)
    tail, _ = lower(tail)
    precompiled = ["-include-pch", str(header / "header.pch")]
    result = clang(
        *("-x", "c++", *_language_flags(rules.language_version(source)), "-undef"),
        *(*precompiled, "-S", "-emit-llvm", "-o", "-", "-"),
        text=tail,
    )
    rules.check_diagnostics(result, source)
    if "bfloat" in entry:
        # The kernel's own namespace is a small part of a tree that is mostly MLX's headers.
        only = ["-Xclang", f"-ast-dump-filter={namespace}"] if namespace else []
        tree = _dump_tree(source, tail, *precompiled, "-Xclang", "-ast-dump-all", *only)
        rules.check_conversions(tree, source)
    module = ir.parse(result.stdout)
    rules.check_code(module, source)
    if "<" in entry and not instantiation and "host_name" not in source:
        raise RuleError(f"{entry} is a template, and the source does not instantiate it")

    variable_names = json.loads((header / "variables.json").read_text())
    code, variables = instrument(module, variable_names, dict(wanted.constants))
    build_shared(folder / "kernel.so", *_BACK_END, text=code)
    facts = {
        "buffer_names": [(p.slot, p.name) for p in parameters if p.slot < BUFFER_SLOTS],
        "variables": [asdict(variable) for variable in variables],
    }
    (folder / "kernel.json").write_text(json.dumps(facts))
