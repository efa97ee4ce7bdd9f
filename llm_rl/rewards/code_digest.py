"""A digest of a reward function's code, so that a resumed run can notice that the function was edited."""

import argparse
import dis
import hashlib
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

_CONSTANTS = (bool, int, float, str, bytes, type(None))
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR")
_FILLERS = ("NOP", "NOT_TAKEN", "EXTENDED_ARG")
_JUMPS = (*dis.hasjrel, *dis.hasjabs)
# These are skipped, because the function that computes a class's annotations holds its line number and module name.
_ANNOTATIONS = ("__annotate__", "__annotate_func__")
_MUTATORS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear")

Member = tuple[str, Any]
"""A value, with the name of the variable that holds it."""
Span = tuple[tuple[int, int], tuple[int, int]]
"""The line and column at which an expression starts, and those at which it ends."""


def code_digest(function: Any) -> str:
    """Returns a digest of the function, the user's helpers that it calls, and the values they read but never change.

    It ignores comments, docstrings, layout and installed libraries. It also ignores paths, because a project may move.
    """
    walk = _Walk()
    constants = list(walk.constants("", function))
    values = [value for name, value in constants if name not in walk.state]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


class _Walk:
    """A walk through everything that a function refers to."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self.state: set[str] = set()
        """Variables that the code itself changes, such as a counter or a cache."""

    def constants(self, name: str, value: Any) -> Iterator[Member]:
        """Yields every constant that can be reached from `value`, with the name of its variable."""
        if isinstance(value, _CONSTANTS):
            is_path = name and isinstance(value, str) and os.path.isabs(value) and os.path.exists(value)
            yield name, None if is_path else value
        elif id(value) not in self._seen or isinstance(value, tuple | frozenset | slice):  # counted at each use
            self._seen[id(value)] = value
            for member in self._members(name, value):
                yield from self.constants(*member)

    def _members(self, name: str, value: Any) -> list[Member]:
        if isinstance(value, set | frozenset):
            return [(name, item) for item in sorted(value, key=repr)]
        if isinstance(value, tuple | list | dict):
            return [(name, item) for item in (value.items() if isinstance(value, dict) else value)]
        if isinstance(value, slice):  # the slice in `text[:200]` is compiled as a constant
            return [(name, value.start), (name, value.stop), (name, value.step)]
        if isinstance(value, re.Pattern):
            return [(name, value.pattern), (name, value.flags)]
        if isinstance(value, partial):
            return [(name, value.func), (name, value.args), *value.keywords.items()]
        if inspect.ismethod(value):
            return [(name, value.__func__), (name, value.__self__)]
        if isinstance(value, CodeType):
            steps = _steps(value)
            self.state |= set() if value.co_name in ("__init__", "__post_init__") else _changed_by(value, steps)
            return [("", part) for step in steps for part in (step.operation, step.operand)]
        if isinstance(value, FunctionType):
            return _function_members(value)
        kind = value if inspect.isclass(value) else type(value)
        if kind not in (SimpleNamespace, argparse.Namespace) and not _is_users(kind):
            # functools.cache and static methods wrap a function.
            return [(name, value.__wrapped__)] if callable(value) and hasattr(value, "__wrapped__") else []
        members = [
            (key, member)
            for key, member in getattr(value, "__dict__", {}).items()
            if not key.startswith("__") or (callable(member) and key not in _ANNOTATIONS)
        ]
        return [*members, (name, value.__bases__ if value is kind else kind)]


@dataclass
class _Step:
    """One bytecode instruction."""

    operation: str
    operand: Any
    """A constant, the name of a global or an attribute, a local's number, or the index of a jump's target."""
    name: Any
    """The name of its variable or attribute, if it has one."""
    span: Span | None
    """Where its expression is in the source. The second of two fused instructions has no span."""


def _steps(code: CodeType) -> list[_Step]:
    """Returns the instructions in a form that depends neither on line breaks nor on whether there is a docstring."""
    steps: list[_Step] = []
    jumps: list[_Step] = []
    index_at: dict[int, int] = {}
    for each in dis.get_instructions(code):
        index_at[each.offset] = len(steps)
        operation = each.opname.replace("_BORROW", "")
        number = each.arg or 0
        line, end_line, column, end_column = (place or 0 for place in each.positions or (0, 0, 0, 0))
        span = (line, column), (end_line, end_column)
        if operation.count("_FAST") == 2:  # neighbours on one line are fused, as in STORE_FAST_LOAD_FAST
            first, second = re.findall("[A-Z]+_FAST", operation)
            steps.append(_Step(first, number >> 4, each.argval[0], span))
            steps.append(_Step(second, number & 15, each.argval[1], None))
        elif operation == "STORE_NAME" and each.argval == "__firstlineno__":
            steps.pop()  # the line on which a class begins
        elif operation not in _FILLERS:
            operand = each.argval if each.opcode in (*dis.hasconst, *dis.hasname, *_JUMPS) else number
            steps.append(_Step(operation, operand, each.argval, span))
            jumps += steps[-1:] if each.opcode in _JUMPS else []
    for jump in jumps:
        jump.operand = index_at[jump.operand]
    return steps


def _changed_by(code: CodeType, steps: list[_Step]) -> set[str]:
    """Returns the outer variables and attributes that the code assigns or mutates, as in `seen.add(x)`."""
    changed = {step.name for step in steps if step.operation in _STORES}
    for index, step in enumerate(steps):
        is_change = step.operation == "STORE_SUBSCR" or (step.operation == "LOAD_ATTR" and step.name in _MUTATORS)
        if is_change and step.span:
            changed |= _containers(step.span, steps[:index])
    return changed - set(code.co_cellvars)


def _containers(span: Span, before: list[_Step]) -> set[str]:
    """Returns the names that are loaded at the start of the expression, such as `cache` in `cache[x] = y`."""
    start, end = span
    if names := {step.name for step in before if step.operation in _LOADS and step.span and step.span[0] == start}:
        return names
    # Its first load may be fused to the instruction that precedes it.
    for first, second in reversed(list(pairwise(before))):
        if first.span and not start <= first.span[0] < end:
            return set() if second.span else {second.name}
    return set()


def _function_members(function: FunctionType) -> list[Member]:
    code = function.__code__
    cells = function.__closure__ or ()
    enclosed = [(name, _contents(cell)) for name, cell in zip(code.co_freevars, cells, strict=True)]
    if _is_library(code.co_filename):
        return [("", function.__qualname__), *enclosed]
    names = list(_names(code))
    found = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    modules = [value for _, value in found if inspect.ismodule(value) and _is_users(value)]
    found += [(name, vars(module)[name]) for module in modules for name in names if name in vars(module)]
    defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
    return [("", code), *defaults, *(function.__kwdefaults__ or {}).items(), *enclosed, *found]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _is_users(module_or_class: Any) -> bool:
    if inspect.ismodule(module_or_class):
        return not _is_library(getattr(module_or_class, "__file__", None) or "<frozen")
    module = sys.modules.get(module_or_class.__module__)
    return module is None or module.__name__ == "__main__" or _is_users(module)


def _is_library(filename: str) -> bool:
    return filename.startswith((*_LIBRARIES, "<frozen"))
