"""Metal's rules on declarations and conversions, which need clang's syntax tree."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from metalsim.lowering import THREAD_MARK, closing

_LOCATION = re.compile(r"[< ](?:(?:(line)|([^ ,<]*(?:<[\w ]+>)?)):(\d+):(\d+)|col:(\d+))")
_NODE = re.compile(r"([| `-]*)(\w+) 0x")
_SPACE = re.compile(rf"__global_|__local|{re.escape(THREAD_MARK)}")
_FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl"}
_TYPED = {"VarDecl", "ParmVarDecl", "FieldDecl", "TypedefDecl", "TypeAliasDecl"}
_TYPED |= {"CStyleCastExpr", "CXXStaticCastExpr", "CXXReinterpretCastExpr", "CXXConstCastExpr"}
_IMPLICIT_BFLOAT = re.compile(r"ImplicitCastExpr .*'__bf16' <FloatingCast>$", re.MULTILINE)

IMPLICIT_BFLOAT = "Metal converts to bfloat only explicitly"


@dataclass(frozen=True)
class _Node:
    kind: str
    words: list[str]
    """Its name and flags, such as `static`."""
    type: str
    line: int
    column: int
    in_function: bool
    is_written: bool
    """As opposed to instantiated from a template, or made up by the compiler."""
    row: str


def _shader_nodes(tree: str) -> Iterator[_Node]:
    """Reads a dump, in which each location says only how it differs from the last."""
    in_shader, line, column = False, 0, 0
    parents: list[tuple[int, bool, bool]] = [(-1, False, True)]
    for row in tree.split("\n"):
        head, _, tail = row.partition("'")
        for same_file, file, new_line, new_column, only_column in _LOCATION.findall(head):
            if not same_file and file:
                in_shader = file.endswith("<stdin>")
            line, column = int(new_line or line), int(new_column or only_column)
        found = _NODE.match(head)
        if found is None:
            continue
        depth, kind = len(found[1]), found[2]
        while parents[-1][0] >= depth:
            parents.pop()
        if not kind.endswith(("Decl", "CastExpr")):
            continue
        _, in_function, is_written = parents[-1]
        words = (head.rpartition(">")[2] + tail.rpartition("'")[2]).split()
        is_written &= not {"implicit", "implicit_instantiation", "instantiated_from"} & {*words}
        is_written &= not any(word.startswith("explicit_instantiation") for word in words)
        if kind.endswith("Decl"):
            parents.append((depth, in_function or kind in _FUNCTIONS, is_written))
        if in_shader:
            type_ = tail.partition("'")[0]
            yield _Node(kind, words, type_, line, column, in_function, is_written, row)


def breaches(tree: str, marked: str, newest_version: int) -> Iterator[tuple[str, int]]:
    """Reasons and lines. `tree` is the dump of `marked`, in which `thread` has left a mark."""
    rows = marked.split("\n")
    for node in _shader_nodes(tree):
        if _IMPLICIT_BFLOAT.search(node.row):
            yield IMPLICIT_BFLOAT, node.line
        if not node.is_written:
            continue
        rest = rows[node.line - 1][node.column - 1 :] if node.line <= len(rows) else ""
        if _lacks_address_space(node, rows):
            yield "a pointer or reference needs an address space", node.line
        if node.kind == "VarDecl" and "__global_host" not in node.type:
            if not node.in_function:
                yield "a variable outside a function must be `constant`", node.line
            elif "static" in node.words and "constexpr" not in node.words:
                yield "a function cannot have a static variable", node.line
        is_method = node.kind in _FUNCTIONS - {"FunctionDecl"} and "static" not in node.words
        if is_method and newest_version >= 410 and "default" not in node.words:
            declaration = "\n".join([rest, *rows[node.line : node.line + 40]])
            if not _names_address_space(declaration):
                yield "from Metal 4.1 a method needs an address space", node.line


def implicit_bfloat_lines(tree: str) -> Iterator[int]:
    """Finds what clang's warnings miss: constants that bfloat holds exactly."""
    if _IMPLICIT_BFLOAT.search(tree):
        yield from (node.line for node in _shader_nodes(tree) if _IMPLICIT_BFLOAT.search(node.row))


def _lacks_address_space(node: _Node, rows: list[str]) -> bool:
    if node.kind not in _TYPED and node.kind not in _FUNCTIONS:
        return False
    type_ = node.type
    if node.kind in _FUNCTIONS:
        # Only the result. The mark of a `thread` result is printed after the parameters.
        marked_result = THREAD_MARK in type_[closing(type_, type_.find("(")) :]
        type_ = "" if marked_result else type_.partition("(")[0]
    while (outer := re.sub(r"<[^<>]*>|decltype\(.*\)|\[.*\]", "", type_)) != type_:
        type_ = outer
    if not re.search("[*&]", type_) or _SPACE.search(type_):
        return False
    # A deduced type brings its address space with it.
    return not re.search(r"\bauto\s+(?:const\s+)?\w+$", rows[node.line - 1][: node.column])


def _names_address_space(declaration: str) -> bool:
    declaration = declaration.removeprefix("operator()")
    after = declaration[closing(declaration, declaration.find("(")) + 1 :]
    return re.match(r"\s*(?:const\s+)?(?:/\*thread\*/|__attribute__..enable_if)", after) is not None
