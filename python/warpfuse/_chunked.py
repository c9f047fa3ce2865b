"""`chunked`. The splitting and the pipeline are in C++."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

from . import _core
from ._core import Chunks, Error
from ._jit import Jitted


class Chunked:
    """What `chunked` returns."""

    def __init__(self, jitted: Jitted, chunker: _core.Chunker, progress: object) -> None:
        functools.update_wrapper(self, jitted, updated=())
        self._jitted, self._chunker, self._progress = jitted, chunker, progress

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted._run_chunked(self._chunker, self._progress, args, kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Chunks:
        """How a call would be split. Specs may stand in for the arrays."""
        return self._jitted._explain_chunked(self._chunker, args, kwargs)


def device_number(device: object) -> int | None:
    if device is None:
        return None
    if str(device) == "cpu":
        return -1
    named = re.fullmatch(r"cuda(?::(\d{1,4}))?", str(device))
    if not named:
        raise Error(f"chunked: the device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if not _core.gpu_count():
        raise Error(f"chunked: the device is {device}, but there is no GPU")
    return int(named[1]) if named[1] else None


def whole_number(name: str, value: Any, bits: int) -> int:
    if isinstance(value, float) and value.is_integer():  # such as 2e9
        value = int(value)
    if not hasattr(value, "__index__") or operator.index(value).bit_length() >= bits:
        raise Error(f"chunked: {name} must be an integer of {bits} bits, not {value!r}")
    return operator.index(value)


def chunked(
    fn: Callable[..., Any],
    axis: int = 0,
    memory_cap: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    *,
    device: object = None,
) -> Chunked:
    """Runs `fn` on the GPU over host arrays of any size, a chunk at a time.

    The first array is split along `axis`, and the others as the math requires. A call holds at most
    `memory_cap` bytes on the GPU, and calls `progress(done, count)` after each chunk.
    """
    if not callable(fn):
        raise Error(f"chunked: expected a function, not {type(fn).__name__}")
    if progress is not None and not callable(progress):
        raise Error(f"chunked: progress must be a function, not {type(progress).__name__}")
    cap = None if memory_cap is None else whole_number("memory_cap", memory_cap, 64)
    chunker = _core.Chunker(whole_number("axis", axis, 32), cap, device_number(device))
    return Chunked(fn if isinstance(fn, Jitted) else Jitted(fn), chunker, progress)
