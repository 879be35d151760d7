"""Finding the line that adds to a variable, and whether the code ever limits it."""

from __future__ import annotations

import ast
import linecache
import re
from functools import lru_cache
from typing import Any, NamedTuple

_ADDING = frozenset({"add", "append", "appendleft", "extend", "insert", "setdefault", "update"})
_TAKING = frozenset({"clear", "pop", "popitem", "popleft", "remove"})


class Origin(NamedTuple):
    """Where a variable was found. One that is neither local nor global is an attribute."""

    files: tuple[str, ...] = ()  # whose code may add to it
    function: tuple[str, int] | None = None  # a file, and a line in the function that has it
    callers: tuple[tuple[str, int], ...] = ()  # the lines that have called that function
    is_global: bool = False


class Keeper(NamedTuple):
    """Says where the source code adds to a growing variable, and whether it ever limits that."""

    line: str | None  # that adds to it, as file:number
    is_limited: bool  # its length is tested, or entries are taken out
    is_renewed: bool  # it is made anew again and again


class _Node(NamedTuple):
    code: ast.stmt | ast.expr
    function: ast.FunctionDef | None  # the innermost around it
    is_looped: bool  # within that
    is_guarded: bool  # by an `if` that compares sizes


def keeper_of(name: str, origin: Origin) -> Keeper:
    """Search the source for the line that adds to a variable, such as `losses` or `logs['a']`."""
    keys = re.findall(r"[^\W\d]\w*", name)
    # A dict's item may be named by a variable, so the dict's own name is tried next.
    for key in keys[-1:] + keys[-2:-1] * name.endswith("]"):
        for file in origin.files:
            nodes = _in_scope(_nodes(file), key, file, origin)
            if adding := [x for x in nodes if key in _added_to(x.code, key)]:
                first = min(adding, key=lambda x: (not _is_repeated(x), x.code.lineno))
                is_renewed = any(x.is_looped and _sets_anew(x.code, key) for x in nodes)
                is_renewed |= any(_is_in_loop(*line) for line in origin.callers)
                is_limited = first.is_guarded or any(_limits(x.code, key) for x in nodes)
                return Keeper(f"{file}:{first.code.lineno}", is_limited, is_renewed)
    return Keeper(None, False, False)


def _is_repeated(node: _Node) -> bool:
    return node.is_looped or (node.function is not None and node.function.name != "__init__")


def _in_scope(nodes: list[_Node], key: str, file: str, origin: Origin) -> list[_Node]:
    """Leave out the functions that have another variable of the same name."""
    if origin.function is None and not origin.is_global:
        return nodes
    assigned = {x.function for x in nodes if _is_stored(x.code, key)}
    others = assigned - {x.function for x in nodes if key in getattr(x.code, "names", ())} - {None}
    if origin.function is not None and origin.function[0] == file:
        others = {x for x in others if x and not _covers(x, origin.function[1])} | {None}
    return [x for x in nodes if x.function not in others]


def _is_stored(node: ast.AST, key: str) -> bool:
    return isinstance(node, ast.Name) and node.id == key and isinstance(node.ctx, ast.Store)


def _covers(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _is_in_loop(file: str, line: int) -> bool:
    return any(x.is_looped and x.code.lineno == line for x in _nodes(file))


def storing_line(file: str, first: int, last: int) -> tuple[str, bool] | None:
    """Return a method's line that stores in an attribute, and whether that may be a cache's."""
    for node, _, _, is_guarded in _nodes(file):
        if first <= node.lineno <= last and "self" in _added_to(node, ""):
            return f"{file}:{node.lineno}", is_guarded or isinstance(node, ast.Assign)
    return None


def _nodes(file: str) -> list[_Node]:
    """Return a file's statements and expressions, each with its enclosing function and loop."""
    return _nodes_in("".join(linecache.getlines(file)))


@lru_cache(maxsize=8)
def _nodes_in(source: str) -> list[_Node]:
    try:
        pending: list[tuple[Any, ...]] = [(ast.parse(source), None, False, False)]
    except (SyntaxError, ValueError):
        return []
    nodes = []
    while pending:
        node, function, is_looped, is_guarded = pending.pop()
        if isinstance(node, ast.stmt | ast.expr):
            nodes.append(_Node(node, function, is_looped, is_guarded))
        if isinstance(node, ast.FunctionDef):
            function, is_looped, is_guarded = node, False, False
        is_looped |= isinstance(node, ast.For | ast.While)
        is_guarded |= isinstance(node, ast.If) and _compares_sizes(node.test)
        pending += [(x, function, is_looped, is_guarded) for x in ast.iter_child_nodes(node)]
    return nodes


def _compares_sizes(node: ast.AST) -> bool:
    """Return whether a test is one such as `count < capacity`, and not one for being empty."""
    if not isinstance(node, ast.Compare) or isinstance(node.ops[0], ast.NotEq | ast.In | ast.NotIn):
        return False
    sides = node.left, *node.comparators
    return not any(
        isinstance(x, ast.Constant) and not (type(x.value) is int and x.value > 1) for x in sides
    ) and (not isinstance(node.ops[0], ast.Eq) or any(_names(x) == ["len"] for x in sides))


def _names(node: ast.AST) -> list[object]:
    """Return the parts of a path such as `self.logs["loss"]`."""
    if isinstance(node, ast.Subscript):
        key = [node.slice.value] if isinstance(node.slice, ast.Constant) else []
        return [*_names(node.value), *key]
    if isinstance(node, ast.Attribute):
        return [*_names(node.value), node.attr]
    return _names(node.func) if isinstance(node, ast.Call) else [getattr(node, "id", None)]


def _added_to(node: ast.AST, key: str) -> list[object]:
    """Return the path of what a node adds to, or nothing."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        is_hook = key.endswith("hooks") and re.fullmatch(r"register_\w*hook", node.func.attr)
        return [key] if is_hook else _names(node.func.value) * (node.func.attr in _ADDING)
    if isinstance(node, ast.AugAssign):
        return _names(node.target)
    if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Subscript):
        return _names(target)
    if isinstance(node, ast.Assign) and any(key in _names(x) for x in ast.walk(node.value)):
        return [name for x in ast.walk(node.targets[0]) for name in _names(x)]
    return []


def _sets_anew(node: ast.AST, key: str) -> bool:
    targets = ast.walk(node.targets[0]) if isinstance(node, ast.Assign) else ()
    return any(_names(x)[-1] == key for x in targets) and key not in _added_to(node, key)


def _limits(node: ast.AST, key: str) -> bool:
    if isinstance(node, ast.Assign) and isinstance(cut := node.value, ast.Subscript):
        is_own = _names(node.targets[0])[-1] == key and key in _names(cut)
        return is_own and isinstance(cut.slice, ast.Slice)
    if isinstance(node, ast.Compare) and _compares_sizes(node):
        calls = (x for x in (node.left, *node.comparators) if isinstance(x, ast.Call))
        return any(_names(x) == ["len"] and key in _names(x.args[0]) for x in calls if x.args)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr in _TAKING and key in _names(node.func.value)
    return isinstance(node, ast.Delete) and key in _names(node.targets[0])
