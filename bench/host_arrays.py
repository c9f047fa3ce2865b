"""`chunked` on pageable host arrays, beside moving the same bytes from and to pinned memory."""

from functools import partial
from typing import Any

import torch

import warpfuse as wf
from table import Cells, Row, Settings, verdict
from timing import Contender, race, wall_time

ELEMENTS = 2**29  # float32: 2 GiB in, and 2 GiB out
TARGET = 0.8
# The peer moves one pair of buffers again and again, since pinning gigabytes takes seconds.
PEER_PARTS = 8


def job(x: Any) -> Any:
    return x * wf.tanh(x) + 1


def pinned_transfers(elements: int) -> Contender:
    """Both ways at once."""
    shape = (2, elements // PEER_PARTS)
    host, device = torch.zeros(shape, pin_memory=True), torch.zeros(shape, device="cuda")
    up, down = torch.cuda.Stream(), torch.cuda.Stream()

    def transfer() -> None:
        for _ in range(PEER_PARTS):
            with torch.cuda.stream(up):
                device[0].copy_(host[0], non_blocking=True)
            with torch.cuda.stream(down):
                host[1].copy_(device[1], non_blocking=True)

    return transfer


def measure(settings: Settings) -> Cells:
    torch.manual_seed(0)
    elements = 2**14 if settings.tiny else ELEMENTS
    on_device = torch.randn(elements, device=settings.device)
    x, y = on_device.cpu(), torch.zeros(elements)
    split = wf.chunked(job, memory_cap=2**15 if settings.tiny else None, device=settings.device)
    contenders: dict[str, Contender] = {"ours": partial(split, x, out=y)}
    contenders["ours"]()
    torch.testing.assert_close(y.to(settings.device), on_device * on_device.tanh() + 1)
    if settings.device == "cuda":
        contenders["pinned"] = pinned_transfers(elements)

    seconds = race(contenders, wall_time)
    rates = ", ".join(f"{name} {x.nbytes / time / 1e9:.1f}" for name, time in seconds.items())
    cells = {"µs": f"{seconds['ours'] * 1e6:.0f}"}
    if "pinned" in seconds:
        of_peer = seconds["pinned"] / seconds["ours"]
        cells |= {"× peer": f"{of_peer:.3f}", "Target": f"{TARGET:.2f}"}
        cells["Holds"] = verdict(of_peer >= TARGET)
    return cells | {"Detail": f"GB/s each way: {rates}; {split.explain(x).count} chunks"}


ROWS = [Row("chunked x·tanh(x) + 1, float32, 2^29 on the host", measure)]
