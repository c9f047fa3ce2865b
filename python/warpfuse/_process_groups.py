"""A group of ranks from one of `torch.distributed`, which then also carries CPU arrays."""

import datetime
import functools
import math
from typing import Any

from . import _core
from ._core import DType, Error


class Group(_core.Group):
    """The ranks of a process group, by default all. Every one of them must make it.

    If that has an NCCL back end, this makes a communicator of its own on the current GPU. A rank
    that keeps the others waiting for `timeout` seconds gives them an `Error`.
    """

    def __init__(self, process_group: Any = None, timeout: float = 300.0) -> None:
        import torch
        from torch import distributed

        if not distributed.is_initialized():
            raise Error("dist: call torch.distributed.init_process_group before making a Group")
        group = distributed.group.WORLD if process_group is None else process_group
        if not isinstance(group, distributed.ProcessGroup):
            raise Error(f"dist: expected a process group of this rank, not {type(group).__name__}")
        if not 0 < timeout < math.inf:
            raise Error(f"dist: the time-out is {timeout} s, and must be positive")
        back_ends = distributed.get_backend_config(group).split(",")
        on_host, ids, gpu = None, [None], 0
        if any(name.startswith("cpu:") for name in back_ends):
            on_host = functools.partial(transfer, group, datetime.timedelta(seconds=timeout))
        if "cuda:nccl" in back_ends:
            _core.require_nccl()  # on every rank, or the others would wait for the first
            gpu = torch.cuda.current_device()
            ids = [_core.unique_id() if group.rank() == 0 else None]  # type: ignore[list-item]
            distributed.broadcast_object_list(ids, group=group, group_src=0)
        self.rank: int = group.rank()
        self.size: int = group.size()
        super().__init__(self.rank, self.size, on_host, ids[0], gpu, timeout)

    @classmethod
    def spec(cls, rank: int, size: int) -> "Group":
        """Stands in for a group in `explain`, `precompile` and `profile`."""
        group = cls.__new__(cls)
        _core.Group.__init__(group, rank, size, None, None, 0, 0.0)
        group.rank, group.size = rank, size
        return group

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self  # a copy of a model talks to the same ranks


def transfer(
    group: Any,
    timeout: datetime.timedelta,
    exchange: str,
    by: int,
    dtype: DType,
    sent: memoryview,
    received: memoryview,
) -> None:
    """Through tensors of its own, which an operation that has timed out may go on using."""
    import torch
    from torch import distributed

    rank, size = group.rank(), group.size()
    source = torch.frombuffer(sent, dtype=torch.uint8).clone()
    if exchange in ("all_reduce", "reduce_scatter"):
        options = distributed.AllreduceOptions()
        options.timeout = timeout
        group.allreduce([source.view(getattr(torch, str(dtype)))], options).wait()
        result = source if exchange == "all_reduce" else source.chunk(size)[rank]
    else:
        options = distributed.AllToAllOptions()
        options.timeout = timeout
        result, counts = torch.empty(len(received), dtype=torch.uint8), [[], []]  # type: ignore[var-annotated]
        if exchange == "all_gather":
            source = source.repeat(size)
        if exchange == "shift":
            peers = (rank - by) % size, (rank + by) % size
            counts = [[len(sent) * (each == peer) for each in range(size)] for peer in peers]
        group.alltoall_base(result, source, *counts, options).wait()
    torch.frombuffer(received, dtype=torch.uint8).copy_(result)
