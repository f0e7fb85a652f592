"""Respells preprocessed Metal as C++ that clang accepts. Every line keeps its number.

Clang's SYCL mode has the address spaces that Metal needs: `thread` is the default one, and the
others are distinct types that survive into LLVM IR, where `instrument` finds them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from metalsim.errors import RuleError

BUFFER_SLOTS = 31
# In the order of metalsim_argument in the core.
POSITIONS = [
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "thread_position_in_threadgroup",
    "threads_per_threadgroup",
    "thread_position_in_grid",
    "threads_per_grid",
    "thread_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "threads_per_simdgroup",
]

# Shows in a syntax tree where `thread` was written, and changes nothing else.
THREAD_MARK = "__attribute__((noderef))"

_ADDRESS_SPACES = {
    "device": "__attribute__((opencl_global_device))",
    "constant": "const __attribute__((opencl_global_host))",
    "threadgroup": "__attribute__((opencl_local))",
}
_OPAQUE = r'^#.*$|"(?:[^"\\\n]|\\.)*"'
KERNEL = re.compile(
    r"(?:\[\[kernel\b[^\]]*\]\]|\bkernel\b)(?:\s|\[\[[^\]]*\]\])*(\w+)\s+(\w+)\s*\("
)
# A declaration of an object, not of a pointer or reference to one.
THREADGROUP_VARIABLE = re.compile(
    r"(?<=[;{}])(?P<space>(?:\s|^#.*$)*)(?P<before>(?:alignas\s*\([^;]*?\)\s*|volatile\s+)*)"
    r"threadgroup\s+(?P<type>[^;=&{}]*?[\w>])\s+(?P<name>\w+)\s*(?P<extents>(?:\[[^;]*?\]\s*)*)"
    r"(?P<after>(?:__attribute__|alignas)\s*\([^;]*\)\s*)?;",
    re.MULTILINE,
)
# Clang puts the address space on the parameter, where Metal puts it on the elements.
_ARRAY_PARAMETER = re.compile(
    r"(\b(?:device|constant|threadgroup)\s[\w\s:]*\s)(\w+)\[[^][]*\](?=(?:\[[^][]*\])*\s*[,)])"
)
_FUNCTION_CONSTANT = re.compile(r"\b(constant\b[\w\s]*)\[\[function_constant\((\d+)\)\]\]")
_VECTOR = r"(?:(?:metal::)?vec<[^<>;]*>|(?:u?(?:char|short|int|long)|half|b?float)[234]\b)"
_METAL_ATTRIBUTE = re.compile(
    rf"\[\[\s*(?:buffer|threadgroup|host_name|kernel|max_total_threads_per_threadgroup|{'|'.join(POSITIONS)})"
    r"\b[^\]]*\]\]|\bkernel(?=\s+void\b)"
)


@dataclass(frozen=True)
class Parameter:
    name: str
    slot: int
    """A buffer index, or BUFFER_SLOTS plus an index into POSITIONS."""


def closing(text: str, opening: int) -> int:
    """Where the bracket at `opening` closes."""
    pair = {"(": "()", "{": "{}"}[text[opening]]
    depth = 0
    for bracket in re.compile(f"[{pair}]").finditer(text, opening):
        depth += 1 if bracket[0] == pair[0] else -1
        if depth == 0:
            return bracket.start()
    return len(text)


def kernel_parameters(text: str, name: str) -> list[Parameter]:
    """Reads from its attributes what each parameter of the kernel `name` is bound to."""
    kernel = next((found for found in KERNEL.finditer(text) if found[2] == name), None)
    if kernel is None:
        raise RuleError(f"no [[kernel]] function is named {name}")
    declared = text[kernel.end() : closing(text, kernel.end() - 1)]
    parameters: list[Parameter] = []
    for declaration in _split_list(re.sub(r"(?m)^#.*$", "", declared)):
        head, _, attribute = declaration.partition("[[")
        attribute = attribute.strip().removesuffix("]]").strip()
        taken = [parameter.slot for parameter in parameters]
        if attribute in POSITIONS:
            slot = BUFFER_SLOTS + POSITIONS.index(attribute)
        elif index := re.fullmatch(r"buffer\((\d+)\)", attribute):
            slot = int(index[1])
        elif not attribute:
            slot = min(set(range(len(taken) + 1)) - set(taken))
        else:
            raise RuleError(f"{name}: unknown or unsupported attribute [[{attribute}]]")
        if attribute not in POSITIONS and slot >= BUFFER_SLOTS:
            raise RuleError(f"{name}: buffer index {slot} is beyond Metal's {BUFFER_SLOTS} buffers")
        if slot in taken:
            raise RuleError(f"{name}: two parameters are bound to [[{attribute}]]")
        parameters.append(Parameter(re.findall(r"\w+", head)[-1], slot))
    return parameters


def _split_list(text: str) -> Iterator[str]:
    depth = start = 0
    for at, character in enumerate(text):
        depth += (character in "<([") - (character in ">)]")
        if character == "," and depth == 0:
            yield text[start:at]
            start = at + 1
    if text.strip():
        yield text[start:]


def lower(text: str, thread: str = "") -> tuple[str, list[str]]:
    """Returns the C++, and the names of the threadgroup variables by index."""
    spaces = _ADDRESS_SPACES | {"thread": thread}
    names: list[str] = []

    def place_variable(found: re.Match[str]) -> str:
        if found["type"].count("*") > "".join(re.findall("<.*>", found["type"], re.DOTALL)).count(
            "*"
        ):
            return found[0]
        name, alignment = found["name"], found["before"] + (found["after"] or "")
        holder = f"__{name}_holder"
        names.append(name)
        declaration = (
            f"struct {holder} {{ {alignment} {found['type']} value{found['extents']}; }}; "
            f"threadgroup auto& {name} = static_cast<threadgroup {holder}*>("
            f"metalsim_threadgroup_variable({len(names) - 1}, sizeof({holder}), alignof({holder}))"
            ")->value;"
        )
        lines = found[0].count("\n") - found["space"].count("\n")
        return found["space"] + declaration.replace("\n", " ") + "\n" * lines

    text = THREADGROUP_VARIABLE.sub(place_variable, text)
    text = _FUNCTION_CONSTANT.sub(r'extern \1 asm("metalsim_constant_\2")', text)
    text = _METAL_ATTRIBUTE.sub(lambda found: "\n" * found[0].count("\n"), text)
    text = _ARRAY_PARAMETER.sub(r"\1(*\2)", text)
    text = _lower_literals(_lower_vector_constructors(_lower_methods(text)))
    words = re.compile(rf"{_OPAQUE}|/\*thread\*/|\b(?:{'|'.join(spaces)})\b", re.MULTILINE)
    return words.sub(lambda found: spaces.get(found[0], found[0]), text), names


def _lower_methods(text: str) -> str:
    """Clang has no address spaces on methods, so only `thread` ones can be called. The others,
    which MLX declares beside them, become distinct overloads that are never chosen."""
    text = re.sub(
        r"(\)\s*(?:const\s+)?)thread\b(?=\s*(?:[:{;=]|->|noexcept))", r"\1/*thread*/", text
    )
    return re.sub(
        r"(\)\s*(?:const\s+)?)(?:device|threadgroup|constant)\b(?=\s*[:{;])",
        lambda found: (
            f"{found[1]} __attribute__((enable_if(sizeof(char[{found.start()}]) == 0, "
            '"metalsim can call only methods that are qualified thread")))'
        ),
        text,
    )


def _lower_vector_constructors(text: str) -> str:
    """Clang's vectors have no constructors, and a cast between two of them keeps the bits."""
    aliases = re.findall(rf"\btypedef {_VECTOR} (\w+);", text)
    members = "|".join([_VECTOR, *(rf"typename \w+::{alias}" for alias in set(aliases))])
    aliases = re.findall(rf"\busing (\w+) = (?:{members});", text)
    vector = "|".join([_VECTOR, *(rf"{alias}\b" for alias in set(aliases))])
    construct = r"__metalsim::construct<\1>("
    text = re.sub(rf"(?<![\w:.~])(?<!operator )({vector})\((?!\))", construct, text)
    text = re.sub(rf"\bstatic_cast<({vector})>\(", construct, text)
    # `short2 size(a, b);` is told from a function's declaration by its lack of parameter types.
    argument = r"(?:(?!\w\s+\w)[^;{}(),&])+"
    declaration = rf"(?<![\w:])({vector}) (\w+)\(({argument}(?:,{argument})+)\);"
    return re.sub(declaration, r"\1 \2 = __metalsim::construct<\1>(\3);", text)


def _lower_literals(text: str) -> str:
    types = {"h": "half", "bf": "bfloat"}
    return re.sub(
        r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?)(h|bf)\b",
        lambda found: f"({types[found[2]]}({found[1]}f))",
        text,
    )
