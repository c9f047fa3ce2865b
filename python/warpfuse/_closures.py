"""Lets a function that is made anew for each call, such as a lambda, share one trace.

`jit` tells functions apart by their identity. So a function is passed in parts: a template that all
functions of one definition share, and the values that it closes over, as ordinary arguments.
"""

import dataclasses
import dis
import functools
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple, cast

from ._jit import Jitted, Signature
from .masks import Combinable

MAX_DEPTH = 8  # of functions that close over functions


class Parts(NamedTuple):
    template: FunctionType
    closure: tuple[Any, ...]
    defaults: tuple[Any, ...]


@dataclasses.dataclass(unsafe_hash=True)
class Definition:
    code: CodeType
    namespace_id: int
    namespace: dict[str, Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=1024)
def template_of(definition: Definition) -> FunctionType | None:
    """None for code that assigns to its closure, which so cannot be a copy."""
    code = definition.code
    stores = (op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF")
    if not set(code.co_freevars).isdisjoint(stores):
        return None
    cells = tuple(CellType(None) for _ in code.co_freevars)
    return FunctionType(code, definition.namespace, closure=cells)


def is_tuple_of_functions(value: object) -> bool:
    if isinstance(value, Combinable):
        return True
    return type(value) is tuple and all(isinstance(x, (FunctionType, Combinable)) for x in value)


def take_apart(value: Any, outer: tuple[FunctionType, ...] = ()) -> Any:
    """Parts, or else the value itself, which is right too but is traced on its own."""
    if isinstance(value, Combinable):
        return Combinable(take_apart(value.function, outer))
    if is_tuple_of_functions(value):
        return tuple(take_apart(item, outer) for item in value)
    if not isinstance(value, FunctionType) or value.__kwdefaults__ or vars(value):
        return value
    template = template_of(Definition(value.__code__, id(value.__globals__), value.__globals__))
    if template is None or value in outer or len(outer) == MAX_DEPTH:
        return value
    try:
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # not assigned yet
        return value
    defaults = value.__defaults__ or ()
    # As an argument, a container would make inputs of arrays that the function never uses.
    containers = (item for item in (*closure, *defaults) if isinstance(item, (tuple, list, dict)))
    if not all(map(is_tuple_of_functions, containers)):
        return value
    outer += (value,)
    return Parts(
        template,
        tuple(take_apart(item, outer) for item in closure),
        tuple(take_apart(item, outer) for item in defaults),
    )


def put_together(value: Any) -> Any:
    if isinstance(value, Combinable):
        return Combinable(put_together(value.function))
    if type(value) is tuple:
        return tuple(map(put_together, value))
    if not isinstance(value, Parts):
        return value
    template: Any = value.template
    return FunctionType(
        template.__code__,
        template.__globals__,
        argdefs=tuple(map(put_together, value.defaults)),
        closure=tuple(CellType(put_together(item)) for item in value.closure),
    )


class TakesFunctions(Jitted):
    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: take_apart(value) for name, value in kwargs.items()}
        return super()._run(*map(take_apart, args), **kwargs)


def higher_order_operation(function: Signature) -> Signature:
    """A `constant_operation` that gets its functions as parts, for `put_together`."""
    return cast(Signature, TakesFunctions(function, constant_floats=True))
