"""Reads a function's source for its branches and loops: what each one's condition asks, and what its body touches."""

import ast
import dis
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import CodeType
from typing import NamedTuple

from ..ir.ops import names

Path = tuple[str, ...]  # `self.block.conv` is ("self", "block", "conv")
ANY_ITEM = "[]"  # in a path, stands for a subscript
SIZE: Path = ("<size>",)  # a size of something that no path names

_SIZES = names("shape size numel")
_PIECES = names("split chunk unbind")  # these give a list whose length is a size
# The answers to these are the same for all inputs of the example's form.
_FIXED_ATTRIBUTES = names("dtype device ndim dim is_cuda is_meta is_nested requires_grad is_floating_point")
_FIXED_FUNCTIONS = names("isinstance hasattr callable type is_tensor")
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class Guard(NamedTuple):
    """An operand of `and` or `or` that may settle the condition alone, as in `self.training and ...`."""

    path: Path
    tests_none: bool  # it is `path is None`, and not just `path`
    decides_if: bool


@dataclass(frozen=True, eq=False)
class ForkSyntax:
    """An `if`, a loop, or a statement with a conditional expression in it."""

    lines: range
    asks: frozenset[Path]  # the condition reads the values or sizes of these
    touches: frozenset[Path]  # the body reads, writes or calls these
    guards: tuple[Guard, ...] = ()
    tests: frozenset[str] = frozenset()  # every variable in the condition
    skips: frozenset[Path] | None = None  # if it can return: what the rest of the function touches


@dataclass
class FunctionSyntax:
    forks: dict[int, list[ForkSyntax]] = field(default_factory=dict)  # by each of their lines
    made_from: dict[str, set[Path]] = field(default_factory=dict)  # for each variable, what is assigned to it
    pieces: set[str] = field(default_factory=set)  # variables that hold the pieces of a tensor


@cache
def read_function(code: CodeType, file: str) -> FunctionSyntax:
    """`file` is the code's own. Code objects from two files can compare equal."""
    found = FunctionSyntax()
    tree = _parsed("".join(linecache.getlines(file)))
    functions = list(_definitions(tree, code)) if tree else []
    forks = [fork for each in functions for fork in _forks(each)] if tree else list(_without_source(code))
    for fork in forks:
        for line in fork.lines:
            found.forks.setdefault(line, []).append(fork)
    if not found.forks:
        return found
    for function in functions:
        for target, value in _assignments(function):
            for name in _variables(target, ast.Store):
                found.made_from.setdefault(name, set()).update(_asked(value))
                if _cuts_a_tensor(value):
                    found.pieces.add(name)
    return found


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source) if source else None
    except SyntaxError:  # the file has changed since it was imported
        return None


def _without_source(code: CodeType) -> Iterator[ForkSyntax]:
    """If the function may branch at all, then each of its lines counts as a fork that touches everything."""
    branches = any("JUMP" in each.opname and "IF" in each.opname for each in dis.get_instructions(code))
    if (branches or "range" in code.co_names) and code.co_name != "__init__":  # as dataclasses generate
        variables = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        touches: set[Path] = {(variable,) for variable in variables}
        touches |= {(variable, name) for variable in variables for name in code.co_names}
        for line in {line for *_, line in code.co_lines() if line}:
            yield ForkSyntax(range(line, line + 1), frozenset([SIZE]), frozenset(touches), skips=frozenset())


def _definitions(node: ast.AST, code: CodeType) -> Iterator[ast.FunctionDef | ast.Lambda]:
    for child in ast.iter_child_nodes(node):
        first = min((each.lineno for each in getattr(child, "decorator_list", ())), default=getattr(child, "lineno", 0))
        if first <= code.co_firstlineno <= getattr(child, "end_lineno", code.co_firstlineno):
            is_named_so = getattr(child, "name", "<lambda>") == code.co_name
            if isinstance(child, _FUNCTIONS) and first == code.co_firstlineno and is_named_so:
                yield child
            yield from _definitions(child, code)


def _forks(function: ast.FunctionDef | ast.Lambda) -> Iterator[ForkSyntax]:
    body = function.body
    statements = body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
    for statement, loop in _statements(statements, None):
        if isinstance(statement, ast.If | ast.While | ast.For):
            conditions = [statement.iter if isinstance(statement, ast.For) else statement.test]
            parts: list[ast.AST] = [*statement.body, *statement.orelse]
            if not statement.orelse and isinstance(statement.body[-1], ast.Raise):
                continue  # a check, after which nothing runs
        elif hasattr(statement, "body"):
            continue
        else:
            conditions = [node.test for node in ast.walk(statement) if isinstance(node, ast.IfExp)]
            parts = [statement]
        for condition in conditions:
            kinds = {type(node) for part in parts for node in ast.walk(part)}
            skipped = [loop] if loop and kinds & {ast.Break, ast.Continue} else []
            end = statement.end_lineno or statement.lineno
            rest = [later for later, _ in _statements(statements, None) if later.lineno > end]
            yield ForkSyntax(
                lines=range(statement.lineno, end + 1),
                asks=frozenset(_asked(condition)),
                touches=_touched([*parts, *skipped], condition),
                guards=tuple(_guards(condition)),
                tests=frozenset(_variables(condition, ast.Load)),
                skips=_touched(rest, condition) if ast.Return in kinds else None,
            )


def _statements(block: Iterable[ast.AST], loop: ast.stmt | None) -> Iterator[tuple[ast.stmt, ast.stmt | None]]:
    """Each statement at any depth, with the loop around it. Inner functions are read when they are called."""
    for node in block:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.expr):
            continue
        if isinstance(node, ast.stmt):
            yield node, loop
        yield from _statements(ast.iter_child_nodes(node), node if isinstance(node, ast.For | ast.While) else loop)


def _assignments(function: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(function):
        if isinstance(node, ast.Assign):
            yield from ((target, node.value) for target in node.targets)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            yield node.target, node.value
        elif isinstance(node, ast.For):
            yield node.target, node.iter


def _variables(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def _cuts_a_tensor(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Attribute) and each.attr in _PIECES for each in ast.walk(node))


def _path(node: ast.AST) -> Path | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute | ast.Subscript) and (base := _path(node.value)):
        return (*base, node.attr if isinstance(node, ast.Attribute) else ANY_ITEM)
    return None


def _asked(node: ast.AST) -> Iterator[Path]:
    if _is_fixed(node):
        return
    if path := _path(node):
        yield path
    elif isinstance(node, ast.Attribute) and node.attr in _SIZES:
        yield SIZE
    else:
        for child in ast.iter_child_nodes(node):
            yield from _asked(child)


def _is_fixed(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare):
        return all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops)
    if isinstance(node, ast.Call) and (function := _path(node.func)):
        is_rank = function == ("len",) and any(_SIZES & set((_path(arg) or ())[-1:]) for arg in node.args)
        return is_rank or function[-1] in _FIXED_FUNCTIONS
    return isinstance(node, ast.Attribute) and node.attr in _FIXED_ATTRIBUTES


def _touched(nodes: Iterable[ast.AST], condition: ast.AST) -> frozenset[Path]:
    found: set[Path] = set()
    for node in nodes:
        reads_no_data = isinstance(node, ast.Attribute) and node.attr in _SIZES | _FIXED_ATTRIBUTES
        if node is condition or reads_no_data:
            continue
        path = _path(node)
        found |= {path} if path else _touched(ast.iter_child_nodes(node), condition)
    return frozenset(found)


def _guards(condition: ast.expr) -> Iterator[Guard]:
    if not isinstance(condition, ast.BoolOp):
        return
    for operand in condition.values:
        decides_if, tests_none = isinstance(condition.op, ast.Or), False
        if isinstance(operand, ast.UnaryOp) and isinstance(operand.op, ast.Not):
            operand, decides_if = operand.operand, not decides_if
        if isinstance(operand, ast.Compare) and _is_fixed(operand) and ast.unparse(operand.comparators[0]) == "None":
            decides_if = decides_if == isinstance(operand.ops[0], ast.Is)
            operand, tests_none = operand.left, True
        if (path := _path(operand)) and ANY_ITEM not in path:
            yield Guard(path, tests_none, decides_if)
