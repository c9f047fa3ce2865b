"""`jit` and `options`. The calls themselves are in C++."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

from . import _captures, _core
from ._core import Error, Report

# An Expr inside a traced function. Outside, an array of any library that Warpfuse knows.
Array: TypeAlias = Any
Signature = TypeVar("Signature", bound=Callable[..., Any])


def dynamo_traces() -> bool:
    """Whether torch.compile is reading this code, and not running it. Needs no import of torch."""
    return False


vars(dynamo_traces)["_torchdynamo_inline"] = lambda: True


class LoadsDynamoSupport:
    """Wraps a `__get__`. Dynamo looks that up on the class before it reads any of our code, and by
    then needs the repair in _dynamo.py. Python itself only calls it.
    """

    def __init__(self, get: Callable[..., Any]) -> None:
        self.get = get

    def __call__(self, *args: Any) -> Any:
        return self.get(*args)

    def __get__(self, jitted: object, owner: type | None = None) -> Any:
        if "torch._dynamo" in sys.modules:
            with contextlib.suppress(Error):  # only code that compiles needs to hear of it
                from . import _dynamo_support  # noqa: F401
        return self.get.__get__(jitted, owner)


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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if dynamo_traces():
            from ._dynamo_support import call

            return call(self, args, kwargs)
        return self._run(*args, **kwargs)

    _run = _core.Function.__call__

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return _captures.trace(self.__wrapped__, args, kwargs)

    @LoadsDynamoSupport
    def __get__(self, instance: object, owner: type | None = None) -> "Jitted | Method":
        if instance is None:
            return self
        if dynamo_traces():
            from ._dynamo_support import bound

            return cast(Method, bound(self, instance))
        return Method(self, instance)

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
    if dynamo_traces():
        from ._dynamo_support import jitted

        return cast(Jitted, jitted(function))
    return Jitted(function)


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
    if dynamo_traces():
        from ._dynamo_support import traced_options

        return traced_options(deterministic, portable)
    return set_options(deterministic, portable)


def options_in_force() -> dict[str, bool]:
    return {option.name: option.get(False) for option in (_core.deterministic, _core.portable)}


@contextlib.contextmanager
def set_options(deterministic: bool | None, portable: bool | None) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for variable, value in (_core.deterministic, deterministic), (_core.portable, portable):
            if value is not None:
                undo.callback(variable.reset, variable.set(bool(value)))
        yield
