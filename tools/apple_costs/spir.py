"""Respells the LLVM IR of a Metal shader, so that Mesa takes it as an OpenCL kernel."""

import re
from collections.abc import Mapping

from apple_costs.patterns import must

_TARGET = """target datalayout = "e-i64:64-v16:16-v24:32-v32:32-v48:64-v96:128-n16:32-G1"
target triple = "spir64-unknown-unknown"
"""
_ADDRESS = re.compile(
    r"(?m)^  %([\w.]+) = getelementptr [a-z ]*?(i\d+|half|float|<[24] x \w+>), "
    r"ptr addrspace\(1\) (\S+), i64 (\S+)$"
)
_FILL_OR_COPY = re.compile(
    r"(?m)^  .*call void @llvm\.mem(?:set|cpy)\S*\((.*), i64 (\d+), i1 false.*"
)
_FUNCTION_CONSTANT = re.compile(
    r'(?m)^(@\S*metalsim_constant_(\d+)"?) = external .*?((?:addrspace\S+ )?constant \w+)'
)
_LONG_DIVISION = re.compile(r"(?m)^  %([\w.]+) = ([su](?:div|rem)) i64 (\S+), (%\S+)$")
# The M1 and M2 have no bfloat instructions: widening is a shift, and narrowing rounds to even.
_BFLOAT = """
define internal float @agx_widen(i16 %bits) alwaysinline {
  %wide = zext i16 %bits to i32
  %top = shl i32 %wide, 16
  %value = bitcast i32 %top to float
  ret float %value
}
define internal i16 @agx_narrow(float %value) alwaysinline {
  %bits = bitcast float %value to i32
  %top = lshr i32 %bits, 16
  %odd = and i32 %top, 1
  %half = add i32 %bits, 32767
  %sum = add i32 %half, %odd
  %rounded = lshr i32 %sum, 16
  %short = trunc i32 %rounded to i16
  %nan = fcmp uno float %value, 0.0
  %result = select i1 %nan, i16 32704, i16 %short
  ret i16 %result
}
"""


def for_spir(module: str, threads: int, constants: Mapping[int, int]) -> str:
    """Respells the host's IR for OpenCL's SPIR-V."""
    module = re.sub(r"(?m)^(target |\$).*\n", "", module)
    module = re.sub(r",? comdat(\([^)]*\))?", "", module)
    module = re.sub(r' "(target|tune)-\w+"="[^"]*"', "", module)
    module = re.sub(r"\b(linkonce_odr|weak_odr)( dso_local| hidden)*", "internal", module)
    module = module.replace("addrspace(5)", "addrspace(1)").replace("addrspace(6)", "addrspace(2)")
    module = re.sub(
        r"@llvm\.mem[\w.]+", lambda m: m[0].replace("p5", "p1").replace("p6", "p2"), module
    )
    module = module.replace("@llvm.fmuladd.", "@llvm.fma.")
    lines = module.splitlines()
    declared = dict.fromkeys(line for line in lines if line.startswith("declare "))
    module = "\n".join([*(line for line in lines if line not in declared), *declared, ""])
    module = re.sub(
        r"(?m)^define .*?void (@agx_entry\(.*\)).*\{$",
        r"define spir_kernel void \1 !reqd_work_group_size !900000 {",
        module,
    )
    module = _FUNCTION_CONSTANT.sub(
        lambda m: f"{m[1]} = internal {m[3]} {int(constants.get(int(m[2]), 0))}", module
    )
    module += f"!900000 = !{{i32 {threads}, i32 1, i32 1}}\n"
    module += "!opencl.ocl.version = !{!900001}\n!900001 = !{i32 3, i32 0}\n"
    return _TARGET + _without_bfloat(_with_threadgroup_variables(module)) + _BFLOAT


def _with_threadgroup_variables(module: str) -> str:
    variables: dict[str, str] = {}

    def place(call: re.Match[str]) -> str:
        index, size, alignment = re.findall(r" (\d+)(?:,|$)", call[1])
        name = f"@threadgroup_{index}_{size}"
        variables[name] = (
            f"{name} = internal addrspace(3) global [{size} x i8] undef, align {alignment}\n"
        )
        return f"getelementptr i8, ptr addrspace(3) {name}, i64 0"

    module = re.sub(r"call .*@metalsim_threadgroup_variable\((.*)\).*", place, module)
    return module + "".join(variables.values())


def _without_bfloat(module: str) -> str:
    """Mesa's OpenCL has no bfloat, so values are kept as their bits and worked on as floats."""

    def respell(line: str) -> str:
        found = re.match(r"  %([\w.]+) = (\w+) (.*)", line)
        if not found or "bfloat" not in line:
            return line
        name, operation, rest = found.groups()
        result, wide = f"  %{name} = ", f"%wide.{name}"
        narrow = f"\n{result}call i16 @agx_narrow(float {wide})"
        if cast := re.fullmatch(r"(\w+) (\S+) to bfloat", rest):
            if operation == "bitcast":
                return line
            operation = {"float": "bitcast", "half": "fpext"}.get(cast[1], operation)
            return f"  {wide} = {operation} {cast[1]} {cast[2]} to float{narrow}"
        if cast := re.fullmatch(r"bfloat (\S+) to (\w+)", rest):
            if operation == "bitcast":
                return line
            operation = {"float": "bitcast", "half": "fptrunc"}.get(cast[2], operation)
            widen = f"  {wide} = call float @agx_widen(i16 {cast[1]})\n"
            return f"{widen}{result}{operation} float {wide} to {cast[2]}"
        fused = re.match(r"bfloat @llvm\.fma\.bf16\((.*)\)", rest)
        plain = re.fullmatch(r"(\w+ )?bfloat (.*)", rest)
        if not fused and not (plain and re.fullmatch("f(add|sub|mul|div|neg|cmp)", operation)):
            return line
        operands = (fused[1].replace("bfloat ", "") if fused else must(plain)[2]).split(", ")
        names = [f"{wide}.{i}" for i in range(len(operands))]
        text = "".join(
            f"  {to} = call float @agx_widen(i16 {operand})\n"
            for to, operand in zip(names, operands, strict=True)
        )
        if fused:
            return (
                f"{text}  {wide} = call float @llvm.fma.f32(float {', float '.join(names)}){narrow}"
            )
        if operation == "fcmp":
            return f"{text}{result}fcmp {must(plain)[1]}float {', '.join(names)}"
        return f"{text}  {wide} = {operation} float {', '.join(names)}{narrow}"

    module = re.sub(r"(?m)^declare bfloat @llvm.*\n", "", module)
    module = "\n".join(map(respell, module.split("\n")))
    module = re.sub(r"\b0xR([0-9A-F]{4})\b", r"u0x\1", module)
    return re.sub(r"(?<![\w.:])bfloat\b", "i16", module)


def after_optimising(module: str) -> str:
    module = re.sub(r"(?m)^(declare|  .*\bcall) (.*@_Z)", r"\1 spir_func \2", module)
    module = _ADDRESS.sub(_as_integer_sum, _FILL_OR_COPY.sub(_as_vectors, module))
    module = _with_free_halves(_LONG_DIVISION.sub(_in_32_bits, module))
    return re.sub(r"(?m)^.*@llvm\.(assume|experimental\.noalias|lifetime).*\n", "", module)


def _as_integer_sum(found: re.Match[str]) -> str:
    """Mesa merges chained array indices in 64 bits, and then misses the load's own base + index."""
    name, element, base, index = found.groups()
    count, bits = must(re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", element)).groups()
    size = (
        int(count or 1) * {"half": 2, "float": 4}.get(bits, 0)
        or int(count or 1) * int(bits[1:]) // 8
    )
    return (
        f"  %base.{name} = ptrtoint ptr addrspace(1) {base} to i64\n"
        f"  %bytes.{name} = shl i64 {index}, {size.bit_length() - 1}\n"
        f"  %sum.{name} = add i64 %base.{name}, %bytes.{name}\n"
        f"  %{name} = inttoptr i64 %sum.{name} to ptr addrspace(1)"
    )


def _in_32_bits(found: re.Match[str]) -> str:
    """Mesa spells out a 64-bit division in 64 steps, whose constants crowd out the kernel's own."""
    name, operation, top, bottom = found.groups()
    return (
        f"  %top.{name} = trunc i64 {top} to i32\n"
        f"  %bottom.{name} = trunc i64 {bottom} to i32\n"
        f"  %short.{name} = {operation} i32 %top.{name}, %bottom.{name}\n"
        f"  %{name} = zext i32 %short.{name} to i64"
    )


def _with_free_halves(module: str) -> str:
    """The GPU reads either half of a register at no cost, but Mesa sees that only in a vector."""
    tops = dict(re.findall(r"(?m)^  (%\S+) = lshr (?:exact )?i32 (%\S+), 16$", module))

    def half(found: re.Match[str]) -> str:
        name, word = found.groups()
        return (
            f"  %halves.{name} = bitcast i32 {tops.get(word, word)} to <2 x i16>\n"
            f"  %{name} = extractelement <2 x i16> %halves.{name}, i32 {int(word in tops)}"
        )

    return re.sub(r"(?m)^  %([\w.]+) = trunc [a-z ]*i32 (%\S+) to i16$", half, module)


def _as_vectors(found: re.Match[str]) -> str:
    """A memset would become a table of constants, which the stand-in device cannot hold."""
    pointers = re.findall(r"(ptr(?: addrspace\(\d\))?) .*?align (\d+) [^%@]*([%@][\w.]+)", found[1])
    size = min(4, int(found[2]) & -int(found[2]), *(int(align) for _, align, _ in pointers))
    count = 4 if int(found[2]) % (4 * size) == 0 else 1
    vector = f"<4 x i{8 * size}>" if count == 4 else f"i{8 * size}"
    if len(pointers) == 1 and not found[1].endswith("i8 0"):
        return found[0]
    lines = []
    for at in range(0, int(found[2]), count * size):
        name = f"%part.{found.start()}.{at}"
        for side, (kind, _, pointer) in enumerate(pointers):
            lines.append(f"  {name}.{side} = getelementptr i8, {kind} {pointer}, i64 {at}")
        if len(pointers) == 2:
            lines.append(f"  {name} = load {vector}, {pointers[1][0]} {name}.1, align {size}")
        value = name if len(pointers) == 2 else "zeroinitializer"
        lines.append(f"  store {vector} {value}, {pointers[0][0]} {name}.0, align {size}")
    return "\n".join(lines)
