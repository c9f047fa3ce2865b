"""What compiled models did, and what they left to PyTorch."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._core import Report, named_gpu, recordings, scaled
from ._meta import meta_literals_allowed


@dataclasses.dataclass(eq=False)
class Recording:
    target: str | None
    left_to_pytorch: dict[str, str] = dataclasses.field(default_factory=dict)  # and why
    plans: list[Report] = dataclasses.field(default_factory=list)  # in the order that they ran
    peak_bytes: int = 0  # of the meta tensors that compiled graphs took and made

    def __post_init__(self) -> None:
        self._held_bytes = 0
        self._held: dict[int, weakref.finalize[..., Any]] = {}  # by each storage's id

    def __str__(self) -> str:
        lines = [f"  {name}: {why}" for name, why in sorted(self.left_to_pytorch.items())]
        heading = "Left to PyTorch:" if lines else "Nothing was left to PyTorch."
        peak = [f"Peak memory: {scaled(self.peak_bytes, 'B')}."] if self.peak_bytes else []
        return "\n".join([*map(str, self.plans), *peak, heading, *lines])

    def _hold(self, storage: Any) -> None:
        if id(storage) not in self._held:
            key, size = id(storage), storage.nbytes()
            self._held[key] = weakref.finalize(storage, self._release, key, size)
            self._held_bytes += size
            self.peak_bytes = max(self.peak_bytes, self._held_bytes)

    def _release(self, key: int, size: int) -> None:
        del self._held[key]
        self._held_bytes -= size


def count_memory(values: Any) -> bool:
    """Whether any of them is a meta tensor."""
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_meta]
    for recording in recordings:
        for tensor in tensors if recording.target else ():
            recording._hold(tensor.untyped_storage())
    return bool(tensors)


class MemoryCounter(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count_memory(result := op(*args, **(kwargs or {})))
        return result


def recorded(
    arguments: Sequence[Any], left_to_pytorch: dict[str, str]
) -> contextlib.AbstractContextManager[Any]:
    """For one run of a compiled graph. Each call in it adds its own plan."""
    for recording in recordings:
        recording.left_to_pytorch.update(left_to_pytorch)
    return MemoryCounter() if recordings and count_memory(arguments) else contextlib.nullcontext()


@contextlib.contextmanager
def record(target: str | None = None) -> Iterator[Recording]:
    """Notes what the back end leaves to PyTorch in all that runs inside the block.

    With a `target`, such as "h100", it also explains each part that Warpfuse runs, and each jitted
    call. On meta tensors nothing runs, so any model's plans can be seen on any machine.
    """
    if target is not None:
        named_gpu(target)  # refuses an unknown one
    # A list and not a context variable, since a backward pass runs on a thread of its own.
    recordings.append(recording := Recording(target))
    try:
        with meta_literals_allowed():
            yield recording
    finally:
        recordings.remove(recording)
        for finalizer in list(recording._held.values()):
            finalizer.detach()
