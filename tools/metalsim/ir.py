"""Just enough of a reader for the unoptimised LLVM IR that clang prints."""

import re
from dataclasses import dataclass, field

# The numbers that -ffake-address-space-map gives to the spaces chosen in lowering.py.
SPACES = {"3": "threadgroup", "5": "device", "6": "constant"}

CALLEE = re.compile(r"\bcall [^@]*@([\w.$]+)\(")
# A pointer that leaves its address space for the default one, which stands for `thread`.
CAST_TO_THREAD = re.compile(r"(%\d+) = addrspacecast ptr addrspace\((\d)\) (%\d+) to ptr(?:,|$)")
MEMORY_INTRINSIC = re.compile(r"call void @llvm\.(memcpy|memmove|memset)\.")


@dataclass
class Instruction:
    text: str
    line: int
    """In the shader's source, or 0 inside a stand-in header."""


@dataclass
class Function:
    symbol: str
    name: str
    header: str
    body: list[Instruction] = field(default_factory=list)
    callees: set[str] = field(default_factory=set)


@dataclass
class Module:
    functions: dict[str, Function]
    rest: list[str]
    """Types, globals, declarations, attributes and metadata."""


def parse(text: str) -> Module:
    """Splits a module into functions, and trades its debug information for line numbers."""
    lines = dict(re.findall(r"(?m)^!(\d+) = (?:distinct )?!DILocation\(line: (\d+)", text))
    names = dict(re.findall(r'(?m)^!(\d+) = distinct !DISubprogram\(name: "([^"]*)"', text))
    debug = re.compile(r",? !dbg !(\d+)")
    module = Module({}, [])
    function = None
    for row in text.split("\n"):
        node = ""
        if found := debug.search(row):
            row, node = row[: found.start()] + row[found.end() :], found[1]
        if row.startswith("define "):
            symbol = re.findall(r"@([\w.$]+)\(", row)[0]
            function = module.functions[symbol] = Function(symbol, names.get(node, symbol), row)
        elif function is None:
            # Without these, LLVM drops the debug nodes that remain.
            if not row.startswith(("!llvm.dbg.cu", "!llvm.module.flags")):
                module.rest.append(row)
        elif row == "}":
            function = None
        else:
            function.body.append(Instruction(row, int(lines.get(node, 0))))
            if call := CALLEE.search(row):
                function.callees.add(call[1])
    return module
