"""`jit` and `options`. The calls themselves are in C++."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeAlias, TypeVar, cast

from . import _captures, _core
from ._core import Error, Report

# An Expr inside a traced function. Outside, an array of any library that Warpfuse knows.
Array: TypeAlias = Any
Signature = TypeVar("Signature", bound=Callable[..., Any])


def bridge() -> Any:
    """None when Python runs this code. Dynamo reads `import_bridge` instead: see _bridge."""


def import_bridge() -> Any:
    from ._bridge import entries

    return entries


# What torch.compiler.substitute_in_graph does, with no import of PyTorch.
vars(bridge)["_torchdynamo_inline"] = import_bridge


def offer_frame(instance: object) -> None:
    """PyTorch's later releases raise if `fullgraph=True` finds no frame to compile, and a module
    whose `forward` is jitted has no other.
    """


def bind(jitted: "Jitted", instance: object, owner: type | None = None) -> Any:
    if instance is None:
        return jitted
    offer_frame(instance)
    return functools.partial(jitted, instance) if bridge() else Method(jitted, instance)


class HiddenGet:
    """`bind`, as a `__get__` that seems to be written in C.

    To PyTorch 2.11's Dynamo, an attribute is a method if its `__get__` is written in Python, even
    where an instance holds it. So only a function that is known to be a method shows its own.
    """

    def __call__(self, jitted: "Jitted", instance: object, owner: type | None = None) -> Any:
        return bind(jitted, instance)

    def __get__(self, jitted: "Jitted | None", owner: type | None = None) -> Any:
        return cast(Any, bind).__call__ if jitted is None else functools.partial(bind, jitted)


@functools.cache
def with_visible_get(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__get__": bind})


class Jitted(_core.Function):
    """What `jit` returns."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any], constant_floats: bool = False) -> None:
        if not callable(function):
            raise Error(f"jit: expected a function, not {type(function).__name__}")
        super().__init__(function, constant_floats)
        functools.update_wrapper(self, function, updated=())
        self._constant_floats = constant_floats
        if isinstance(function, FunctionType) and function.__code__.co_varnames[:1] == ("self",):
            self._become_method()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if bridge():
            return bridge().call(self, *args, **kwargs)
        return self._run(*args, **kwargs)

    _run = _core.Function.__call__

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return _captures.trace(self.__wrapped__, args, kwargs)

    __get__ = HiddenGet()

    def __set_name__(self, owner: type, name: str) -> None:
        self._become_method()

    def _become_method(self) -> bool:
        """Whether it was none before."""
        kind: Any = type(self)
        if is_new := kind.__get__ is not bind:
            self.__class__ = with_visible_get(kind)
        return is_new

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Jitted":
        # A function copies as itself; a bound method follows its instance.
        function = copy.deepcopy(self.__wrapped__, memo)
        return self if function is self.__wrapped__ else Jitted(function)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, jit has taken the function's name, by which pickle would look it up.
        found: object = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (Jitted, (self.__wrapped__,))


class Method(functools.partial[Any]):
    """A jitted function, bound to an instance."""

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        return cast(Jitted, self.func).explain(*self.args, *args, **kwargs)

    def profile(self, *args: Any, **kwargs: Any) -> Report:
        return cast(Jitted, self.func).profile(*self.args, *args, **kwargs)

    def precompile(self, *args: Any, **kwargs: Any) -> Report:
        return cast(Jitted, self.func).precompile(*self.args, *args, **kwargs)


def jit(function: Callable[..., Any]) -> Jitted:
    """Turns a function of Exprs into one of arrays, which runs as a few fused kernels.

    Arrays and floats are run-time values. Integers, booleans, strings and None reach the function
    as they are, and each new value traces it again, as does each new shape or type.
    """
    return cast(Jitted, bridge().jit(function)) if bridge() else Jitted(function)


def operation(function: Signature) -> Signature:
    """Lets one of Warpfuse's own functions compile itself when it is called outside a trace."""
    return cast(Signature, Jitted(function))


def constant_operation(function: Signature) -> Signature:
    """The same, for a function whose floats must be known while tracing."""
    return cast(Signature, Jitted(function, constant_floats=True))


def options(
    *, deterministic: bool | None = None, portable: bool | None = None
) -> "contextlib._GeneratorContextManager[None]":
    """Sets options for the calls inside a `with` block, in this thread or task only."""
    return (bridge().options if bridge() else set_options)(deterministic, portable)


def options_in_force() -> dict[str, bool]:
    return {option.name: option.get(False) for option in (_core.deterministic, _core.portable)}


@contextlib.contextmanager
def set_options(deterministic: bool | None, portable: bool | None) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for variable, value in (_core.deterministic, deterministic), (_core.portable, portable):
            if value is not None:
                undo.callback(variable.reset, variable.set(bool(value)))
        yield
