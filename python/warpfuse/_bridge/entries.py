"""What Dynamo reads in place of the code in _jit.py. It is also right when Python runs it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _jit
from .._jit import Jitted

reason = "a Warpfuse call cannot join the graph"
try:
    from . import translation
    from .translation import comptime
except (ImportError, AttributeError) as error:
    can_translate = False
    reason += f" of PyTorch {torch.__version__}: {error}"
else:
    can_translate = True

outside_graph = functools.partial(torch.compiler.disable, reason=reason)
options_outside_graph = outside_graph(_jit.set_options)


@outside_graph
def call_outside_graph(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (function if isinstance(function, Jitted) else Jitted(function))._run(*args, **kwargs)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    results: list[Any] = []
    if can_translate:
        comptime(translation.translate)  # appends to `results`
    return results[0] if results else call_outside_graph(function, args, kwargs)


def jit(function: Callable[..., Any]) -> Any:
    return functools.partial(call, function)


def options(deterministic: bool | None, portable: bool | None) -> Any:
    return (options_in_graph if can_translate else options_outside_graph)(deterministic, portable)


@contextlib.contextmanager
def options_in_graph(deterministic: bool | None, portable: bool | None) -> Iterator[None]:
    comptime(translation.enter_options)
    try:
        yield
    finally:
        comptime(translation.leave_options)


if can_translate:
    with contextlib.suppress(AttributeError):  # they are then compiled, which only takes longer
        for entry in Jitted.__call__, _jit.HiddenGet.__call__, _jit.jit, _jit.options, call:
            translation.skip_frame(entry)
        translation.skip_frame(_jit.bind, offers_frame=True)
