"""Traces a function so that nothing that it reads from outside its arguments goes stale.

The arrays that the walk finds become inputs: the function is traced on copies of whatever leads to
them, with an Expr in place of each array, so that `1 + weight` is traced too, and not computed once
by the array's own library. The walk's guards watch the rest.
"""

import copy
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from . import _core
from ._core import Error, Expr
from ._habits import raise_if_habit
from ._runs import Runs
from ._state import (
    blank_instance,
    referent,
    state_of,
    store,
)  # fmt: skip
from ._walk import LENGTH, MEMBERS, MISSING, WEAK_REFERENCES, Guard, Walk


class Captures(Walk):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.copied: list[tuple[Any, Any, dict[Any, Any]]] = []  # original, copy, its first state

    def stand_in(self, value: Any) -> Any:
        """The value itself, unless it leads to an array."""
        if id(value) not in self.leads_to_array:
            return value
        if id(value) not in self.stand_ins:
            self.stand_ins[id(value)] = self.copy(value)
        return self.stand_ins[id(value)]

    def copy(self, value: Any) -> Any:
        def part(name: str) -> Any:
            return self.stand_in(getattr(value, name))

        if type(value) in WEAK_REFERENCES:
            refer = weakref.ref if type(value) is weakref.ref else weakref.proxy
            return refer(self.stand_in(referent(value)))
        if isinstance(value, FunctionType):
            parts = part("__globals__"), value.__name__, part("__defaults__"), part("__closure__")
            function = FunctionType(value.__code__, *parts)
            function.__kwdefaults__ = part("__kwdefaults__")
            vars(function).update(vars(value))
            return function
        if isinstance(value, MethodType):
            return MethodType(part("__func__"), part("__self__"))
        if isinstance(value, functools.partial):
            return type(value)(part("func"), *part("args"), **part("keywords"))
        if isinstance(value, _core.Function):
            return type(value)(part("__wrapped__"), False)
        if isinstance(value, (staticmethod, classmethod)):
            return type(value)(part("__func__"))
        if isinstance(value, property):
            return value.getter(part("fget"))
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(map(self.stand_in, value))

        # The rest can be part of a cycle, so each is registered before it is filled.
        if isinstance(value, CellType):
            cell = self.stand_ins[id(value)] = CellType()
            cell.cell_contents = part("cell_contents")
            self.copied.append((value, cell, state_of(cell)))
            return cell
        children = self.children[id(value)].items()
        replaced = {key: child for key, child in children if id(child) in self.leads_to_array}
        if isinstance(value, (list, deque, dict)):
            made = copy.copy(value)
        else:
            made = blank_instance(value, any(key.inherited for key in replaced))
            if made is None:
                self.uncopied.append(value)
                return value
            for key, item in state_of(value).items():
                store(made, key, item)
        self.stand_ins[id(value)] = made
        for key, child in replaced.items():
            store(made, key, self.stand_in(child))
        self.copied.append((value, made, state_of(made)))
        return made

    def write_back(self) -> None:
        """Repeats on the originals what the function assigned in the copies."""
        changes = [
            (original, key, item)
            for original, made, before in self.copied
            for key, item in state_of(made).items()
            if before.get(key, MISSING) is not item
        ]
        if any(isinstance(item, Expr) for _, _, item in changes):
            raise Error("the traced function stores an Expr in what it captures: return it instead")
        for original, key, item in changes:
            store(original, key, item)

    def check_uncopied(self) -> None:
        """The function could read a number from a real array, and that would be frozen."""
        copies = {key for key, made in self.stand_ins.items() if isinstance(made, FunctionType)}
        reached = self.uncopied + (self.overridden if self.calls_super else [])
        for array in self.arrays_in(reached, copies):
            raise Error(
                f"the traced function reaches a {type(array).__name__} through a class's name, "
                "super() or an object that cannot be copied, so later calls could see a stale "
                "copy: pass it as an argument, or hold it in an attribute of an instance"
            )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function on the copies, and adds what runs to `runs`."""
        args, kwargs = _core.map_leaves(self.stand_in, (args, kwargs))
        function = self.stand_in(self.function)
        self.check_uncopied()
        for key, made in self.stand_ins.items():
            self.runs.originals[id(made)] = made, self.found[key]
        result = self.runs.call(functools.partial(function, *args, **kwargs), self.entries)
        self.write_back()
        return result


def roots_in(nest: object) -> Iterator[object]:
    """The leaves, and the classes of the containers: a named tuple may have methods."""
    if not isinstance(nest, (tuple, list, dict)):
        yield nest
        return
    yield type(nest)
    for item in nest.values() if isinstance(nest, dict) else nest:
        yield from roots_in(item)


def own_handle(leaf: object) -> object:
    return leaf._unchecked() if isinstance(leaf, Expr) else leaf


def trace(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    runs: Runs | None = None,
) -> tuple[Any, list[Guard]]:
    """Calls the function on Exprs. Returns its result, and the guards of what it could read."""
    runs = runs or Runs()
    walk = functools.partial(
        Captures, function, list(roots_in((args, kwargs))), _core.capture, runs
    )

    def missed_arrays() -> bool:
        """Whether code that the first walk did not know may have met real arrays."""
        arrays = {key for key, value in after.found.items() if _core.is_array(value)}
        return len(runs.code) > known and not arrays <= before.found.keys()

    before = walk()
    while True:
        known = len(runs.code)
        try:
            # New handles, since an earlier attempt may have assigned to its own.
            result = before.call(*_core.map_leaves(own_handle, (args, kwargs)))
        except Exception as error:
            after = walk()
            if not missed_arrays():
                raise_if_habit(error)
                raise
        else:
            after = walk()
            if not missed_arrays():
                break
        before = after
    # A dict or set that the function adds to is a cache, whose keys settle. A list may be a log.
    grown = {
        key
        for key, (kind, holder, _, _) in after.guards.items()
        if kind in (LENGTH, MEMBERS) and isinstance(holder, (dict, set))
    }
    guards = after.guards | {key: guard for key, guard in before.guards.items() if key not in grown}
    return result, list(guards.values())
