"""The method: contenders take turns for several rounds, and each one's median counts.

A GPU that draws full power slows within milliseconds, so whoever ran after a slow peer would gain.
Hence each turn starts with runs that do not count, and every other round goes backwards.
"""

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from statistics import median
from typing import Any

import torch

from runner import alone

Contender = Callable[[], object]
Timer = Callable[[Contender], float]

ROUNDS = 3
SECONDS_PER_HALF_TURN = 0.04
# Few enough that the launch queue never fills, which would make the host wait.
CALLS_PER_TURN = 300


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def wall_time(run: Contender) -> float:
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


def host_time(run: Contender, calls: int = CALLS_PER_TURN) -> float:
    """The time that a call keeps the host busy, without waiting for the GPU."""
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def event() -> Any:
    recorded = torch.cuda.Event(enable_timing=True)
    recorded.record()
    return recorded


@cache
def flush_buffer() -> Any:
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return torch.zeros(5 * l2_bytes, dtype=torch.uint8, device="cuda")


def flush_times(count: int) -> list[float]:
    flush_buffer().zero_()
    events = []
    for _ in range(count + 1):
        flush_buffer().zero_()
        events.append(event())
    synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Pauses the other jobs, and waits until the GPU has done what they had queued."""
    if torch.cuda.is_initialized():
        flush_times(1)  # which allocates, and loads the kernel
    with alone():
        for _ in range(100 if torch.cuda.is_initialized() else 0):
            times = flush_times(64)
            if max(times) < min(times) + 5e-4:  # another process's time slice is longer
                break
        yield


def device_time(run: Contender, hides_host: bool = True) -> float:
    """The median time of a run on the GPU, with L2 flushed before each.

    With `hides_host`, there are so many flushes that the GPU never waits for a launch.
    """
    flush, flush_seconds = flush_buffer().zero_, min(flush_times(2))
    start = time.perf_counter()
    event()
    run()
    event()
    host = time.perf_counter() - start
    synchronize()
    wall = time.perf_counter() - start
    # The GPU was busy for `wall - host` at least.
    flushes = max(1, math.ceil((2.25 * host - wall) / flush_seconds)) if hides_host else 1
    runs = math.ceil(SECONDS_PER_HALF_TURN / (wall + flushes * flush_seconds))
    pairs = []
    for _ in range(2 * runs):
        for _ in range(flushes):
            flush()
        before = event()
        run()
        pairs.append((before, event()))
    synchronize()
    return float(median(before.elapsed_time(after) for before, after in pairs[runs:])) / 1e3


def race(contenders: Mapping[str, Contender], timer: Timer) -> dict[str, float]:
    """Seconds for each contender."""
    for run in contenders.values():
        run()  # which may compile
    order, rounds = list(contenders), []
    with quiet():
        for _ in range(ROUNDS):
            rounds.append({name: timer(contenders[name]) for name in order})
            order.reverse()
    return {name: median(times[name] for times in rounds) for name in contenders}


def peak_bytes(run: Contender) -> int:
    """Beyond what was held before. Warpfuse too takes its memory from PyTorch's allocator."""
    gc.collect()  # or garbage that is freed during the run would lower its peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return int(torch.cuda.max_memory_allocated() - before)
