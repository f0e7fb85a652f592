"""Makes a shader's LLVM IR call the core's hooks.

This happens before any optimisation, so the hooks see each access as the source spells it, with the
alignment that its type promises.
"""

import itertools
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from metalsim import ir
from metalsim.core import FaultKind
from metalsim.errors import SimulatorError
from metalsim.lowering import BUFFER_SLOTS

FIRST_VARIABLE_REGION = BUFFER_SLOTS + 1
_SIZED_HOOKS = {1, 2, 4, 8, 16}
_LINE_BITS = 20
# Calls for which the core must know the route that led to them.
_PATH_USERS = {
    "metalsim_threadgroup_barrier",
    "metalsim_simdgroup_barrier",
    "metalsim_collective",
    "metalsim_atomic",
    "metalsim_bad_index",
}
# By the numbers of clang's sanitizer checks.
_TRAPS = {
    3: FaultKind.BAD_DIVISION,
    11: FaultKind.MISSING_RETURN,
    18: FaultKind.BAD_INDEX,
    20: FaultKind.BAD_SHIFT,
}
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}

_TYPE = r"(<[^>]*>|ptr addrspace\(\d\)|\w+)"
_POINTER = r"ptr addrspace\((\d)\) (.+?), align (\d+)"
_ACCESS = re.compile(
    rf"(\s*(?:%\d+ = )?(load|store) (?:volatile )?{_TYPE}(?: .+?)?), {_POINTER}(?:,|$)"
)
_OWN_SUBSCRIPT = re.compile(
    r"\s*(%\d+) = getelementptr [a-z ]*?(?:<[^>]*>|\w+), ptr %\d+, i64 \S+$"
)
_OWN_ACCESS = re.compile(rf"\s*(?:%\d+ = load|store) {_TYPE}(?: .+?)?, ptr (%\d+), align")
# Inlining shows the optimiser which variable a thread's pointer is into, and it can then drop most
# of these checks. A pointer that it cannot trace has the largest size.
_CHECK_OWN_ACCESS = f"""
declare void @metalsim_trap(i64, i64) cold noreturn
declare i64 @llvm.objectsize.i64.p0(ptr, i1, i1, i1)
define internal void @check_own_access(ptr %pointer, i64 %size, i64 %line) alwaysinline {{
  %room = call i64 @llvm.objectsize.i64.p0(ptr %pointer, i1 false, i1 true, i1 true)
  %fits = icmp uge i64 %room, %size
  br i1 %fits, label %inside, label %outside
inside:
  ret void
outside:
  call void @metalsim_trap(i64 {FaultKind.BAD_INDEX:d}, i64 %line)
  unreachable
}}"""
_OPERAND = re.compile(r"ptr (?:addrspace\((\d)\) )?(?:align (\d+) )?(%\d+)")
_VARIABLE = re.compile(r"(\s*%\d+) = call .*@metalsim_threadgroup_variable\(\D+32\D+(\d+),(.*)\)")


@dataclass(frozen=True)
class Variable:
    name: str
    size: int
    address: int


def region_address(region: int, offset: int) -> int:
    """The made-up address at which a shader sees a region. It is mid-way through the region's
    range, so that an access before its start is still blamed on it."""
    return (region << 56) + (1 << 55) + offset


def instrument(
    module: ir.Module, variable_names: list[str], constants: Mapping[int, int]
) -> tuple[str, list[Variable]]:
    """Returns the new IR and the threadgroup variables, in the order of their regions."""
    rewriter = _Rewriter(module, variable_names)
    rows = [_define_constant(row, constants) for row in module.rest]
    for function in module.functions.values():
        rows += [function.header, *rewriter.rewrite(function), "}"]
    rows += [
        *sorted(rewriter.declarations),
        "@metalsim_path = external global i64",
        _CHECK_OWN_ACCESS,
    ]
    # A reference to a made-up address must not be read ahead of its hook, nor assumed aligned.
    text = re.sub(
        r"(addrspace\(\d\)[a-z ]*) align \d+ dereferenceable\(\d+\)", r"\1", "\n".join(rows)
    )
    return text, rewriter.variables


def _define_constant(row: str, constants: Mapping[int, int]) -> str:
    found = re.match(r'(@\S*metalsim_constant_(\d+)"?) = external (.*constant i\d+)', row)
    if found is None:
        return row
    if int(found[2]) not in constants:
        raise SimulatorError(f"function constant {found[2]} has no value")
    return f"{found[1]} = internal {found[3]} {int(constants[int(found[2])])}"


def _size_of(type_: str) -> int:
    if vector := re.fullmatch(r"<(\d+) x (.*)>", type_):
        return int(vector[1]) * _size_of(vector[2])
    return ((_BITS.get(type_.split()[0]) or int(type_[1:])) + 7) // 8


class _Rewriter:
    def __init__(self, module: ir.Module, variable_names: list[str]) -> None:
        self.variables: list[Variable] = []
        self.declarations: set[str] = set()
        self._variable_names = variable_names
        self._values = (f"%sim{number}" for number in itertools.count())
        self._random = random.Random(0)
        self._path_users = set(_PATH_USERS)
        while callers := {
            symbol
            for symbol, function in module.functions.items()
            if symbol not in self._path_users and function.callees & self._path_users
        }:
            self._path_users |= callers

    def rewrite(self, function: ir.Function) -> Iterator[str]:
        casts: dict[str, tuple[str, str]] = {}
        subscripts: set[str] = set()
        for instruction in function.body:
            text, line = instruction.text, instruction.line
            call = ir.CALLEE.search(text)
            if call is None and "addrspace" not in text:
                if line and (subscript := _OWN_SUBSCRIPT.match(text)):
                    subscripts.add(subscript[1])
                elif (own := _OWN_ACCESS.match(text)) and own[2] in subscripts:
                    size = _size_of(own[1])
                    yield f"call void @check_own_access(ptr {own[2]}, i64 {size}, i64 {line})"
                yield text
            elif call is None:
                if cast := ir.CAST_TO_THREAD.search(text):
                    casts[cast[1]] = cast[2], cast[3]
                access = _ACCESS.match(text)
                yield from self._load_or_store(access, line) if access else [text]
            elif ir.MEMORY_INTRINSIC.search(text):
                yield from self._copy_or_fill(text, line, casts)
            elif variable := _VARIABLE.match(text):
                yield self._place_variable(variable)
            elif call[1] == "llvm.ubsantrap":
                kind = _TRAPS[int(re.findall(r"i8 (\d+)", text)[0])]
                yield f"call void @metalsim_trap(i64 {kind:d}, i64 {line})"
            elif call[1] in self._path_users and line:
                yield from self._extend_path(text, line)
            else:
                yield text

    def _hook(
        self, use: str, space: str, pointer: str, size: int, alignment: int, line: int
    ) -> tuple[str, str]:
        """Returns the host pointer, and the call that yields it."""
        hook = f"@metalsim_{ir.SPACES[space]}_{use}"
        arguments = [(f"ptr addrspace({space})", pointer), ("i32", line << 8 | alignment - 1 & 255)]
        if size in _SIZED_HOOKS:
            hook += f"_{size}"
        else:
            arguments.append(("i64", size))
        types = ", ".join(type_ for type_, _ in arguments)
        self.declarations.add(
            f"declare ptr {hook}({types}) nounwind memory(inaccessiblemem: readwrite)"
        )
        host = next(self._values)
        values = ", ".join(f"{type_} {value}" for type_, value in arguments)
        return host, f"{host} = call ptr {hook}({values})"

    def _load_or_store(self, access: re.Match[str], line: int) -> Iterator[str]:
        start, use, type_, space, pointer, alignment = access.groups()
        if "@" in pointer:  # A constant in the source.
            yield access.string
            return
        host, call = self._hook(use, space, pointer, _size_of(type_), int(alignment), line)
        yield call
        yield f"{start}, ptr {host}, align 1"

    def _copy_or_fill(
        self, text: str, line: int, casts: Mapping[str, tuple[str, str]]
    ) -> Iterator[str]:
        size = int(re.findall(r"i64 (\d+), i1", text)[0])
        # From the right, so that the source is read first and the spans stay valid.
        for operand in reversed(list(_OPERAND.finditer(text))):
            space, pointer = casts.get(operand[3], (operand[1], operand[3]))
            if space is None:
                continue
            use = "store" if text[operand.start() - 1] == "(" else "load"
            host, call = self._hook(use, space, pointer, size, int(operand[2] or 1), line)
            yield call
            type_ = "ptr"
            if operand[1]:
                type_, plain, host = f"ptr addrspace({space})", host, next(self._values)
                yield f"{host} = addrspacecast ptr {plain} to {type_}"
            text = f"{text[: operand.start()]}{type_} {host}{text[operand.end() :]}"
        yield text

    def _place_variable(self, call: re.Match[str]) -> str:
        size, alignment = map(int, re.findall(r" (\d+)", call[3]))
        # Aligned as its type asks, and no better.
        address = region_address(FIRST_VARIABLE_REGION + len(self.variables), alignment)
        self.variables.append(Variable(self._variable_names[int(call[2])], size, address))
        return f"{call[1]} = inttoptr i64 {address} to ptr addrspace(3)"

    def _extend_path(self, call: str, line: int) -> Iterator[str]:
        outer, route, inner = itertools.islice(self._values, 3)
        step = self._random.getrandbits(63 - _LINE_BITS) << _LINE_BITS | line
        yield f"{outer} = load i64, ptr @metalsim_path"
        yield f"{route} = and i64 {outer}, {-1 << _LINE_BITS}"
        yield f"{inner} = add i64 {route}, {step}"
        yield f"store i64 {inner}, ptr @metalsim_path"
        yield call
        yield f"store i64 {outer}, ptr @metalsim_path"
