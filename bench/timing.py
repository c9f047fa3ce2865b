"""The method: contenders take turns for several rounds, and each one's median counts."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch

Contender = Callable[[], object]
Timer = Callable[[Contender], float]

ROUNDS = 5
SECONDS_PER_TURN = 0.01
MOST_RUNS_PER_TURN = 20
# Few enough that the launch queue never fills, which would make the host wait.
CALLS_PER_TURN = 300
# Autograd and long lists of arrays can keep the host busy for longer than the kernels run.
LONG_HEAD_START = 200


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def wall_time(run: Contender) -> float:
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


def device_time(run: Contender, head_start: int = 10) -> float:
    """The median time of a run on the GPU, with L2 flushed before each."""
    runs = min(MOST_RUNS_PER_TURN, 1 + int(SECONDS_PER_TURN / wall_time(run)))
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    flush = torch.empty(5 * l2_bytes, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    # A head start for the host, so that the GPU never waits for a launch between two events.
    for _ in range(head_start):
        flush.zero_()
    for start, end in events:
        flush.zero_()
        start.record()
        run()
        end.record()
    synchronize()
    return float(median(start.elapsed_time(end) for start, end in events)) / 1e3


def host_time(run: Contender, calls: int = CALLS_PER_TURN) -> float:
    """The time that a call keeps the host busy, without waiting for the GPU."""
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def race(contenders: Mapping[str, Contender], timer: Timer) -> dict[str, float]:
    """Seconds for each contender. The first round warms up and does not count."""
    rounds = [{name: timer(run) for name, run in contenders.items()} for _ in range(1 + ROUNDS)]
    return {name: median(times[name] for times in rounds[1:]) for name in contenders}
