"""Several ranks against one device: on Gloo, in the emulator, and on NCCL."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import rank_cases as cases
import warpfuse as wf
from emulator import emulated
from ranks import LOOPBACK, Ranks
from warpfuse import dist

pytestmark = pytest.mark.distributed

COMPOSITIONS = [
    cases.collectives,
    cases.other_types_and_shapes,
    cases.ranks_whose_graphs_differ,
    cases.tensor_parallel,
    cases.halos,
    cases.causal_ring,
    cases.windowed_ring,
    cases.ring_with_arrays_and_dropout,
    cases.experts,
]
ON_GPU = pytest.mark.gpu


def run_case(case, back_end, group):
    torch.manual_seed(0)
    with emulated() if back_end == "emulator" else contextlib.nullcontext():
        case(group, "cuda" if back_end == "cuda" else "cpu")
        wf.synchronize()


@contextlib.contextmanager
def started(size, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPFUSE_ALSO_COMPILE", "")
        ranks = Ranks(size, device)
    try:
        yield ranks
    finally:
        ranks.kill()


def check_cases(size, back_end, chosen):
    with started(size, back_end) as ranks:
        for case in chosen:
            ranks.run(partial(run_case, case, back_end))
        assert ranks.end() == [0] * size


@pytest.mark.parametrize("size", [2, 4])
def test_compositions_on_the_cpu(size):
    check_cases(size, "cpu", COMPOSITIONS)


def test_kernels_wait_for_their_transfers():
    """In the emulator, a transfer happens only when the plan joins it."""
    check_cases(
        2,
        "emulator",
        [
            cases.other_types_and_shapes,
            cases.ranks_whose_graphs_differ,
            cases.halos,
            cases.causal_ring,
        ],
    )


@ON_GPU
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("half", [0, 1])
def test_compositions_on_nccl(size, half):
    check_cases(size, "cuda", [*COMPOSITIONS, cases.captured_and_profiled][half::2])


@pytest.mark.parametrize("size", [2, 4])
def test_a_model_trains_under_ddp_and_fsdp2(size, device):
    check_cases(size, device, [cases.ddp, cases.fsdp2, cases.inside_torch_compile])


def test_a_model_trains_in_a_pipeline_and_on_dtensors(device):
    check_cases(2, device, [cases.pipeline, cases.dtensors])


@pytest.mark.parametrize("back_end", ["cpu", "emulator", pytest.param("cuda", marks=ON_GPU)])
def test_ranks_that_disagree_get_no_result(back_end):
    check_cases(2, back_end, [cases.disagreements])


def fail_in_turn(fault, device, _):
    """The last rank is at fault. Returns the others' errors, and how long the first took."""
    group = dist.Group(timeout=5)
    x = torch.ones(1 << 12, device=device)
    for _ in range(2):
        assert dist.all_reduce(x, group).eq(group.size).all()
    torch.distributed.barrier()  # or the fault could strike a rank that is still in those
    start = time.monotonic()
    if group.rank == group.size - 1:
        if fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(3600 * (fault == "hangs"))
        x = x[1:]
    errors = []
    for _ in range(2):
        with pytest.raises(wf.Error) as raised:
            dist.all_reduce(x, group)
            wf.synchronize()
        errors.append(str(raised.value))
    assert wf.exp(0 * x).eq(1).all()  # the device is still of use
    return errors, time.monotonic() - start


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("fault", "message"), [("dies", "has died"), ("hangs", "has not come"), ("differs", "disagree")]
)
def test_a_faulty_rank_is_reported(size, fault, message, device):
    with started(size, device) as ranks:
        answering = range(size if fault == "differs" else size - 1)
        results = ranks.run(partial(fail_in_turn, fault, device), answering)
    # A rank that has given up looks dead to the rest.
    assert any(message in first for (first, _), _ in results)
    for (first, second), seconds in results:
        assert first.startswith("dist: ")
        assert second == first
        assert seconds < 30


def test_the_example_runs_under_torchrun():
    example = Path(__file__).parents[2] / "examples/ring_attention.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    on_cpu = {**os.environ, **LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "WARPFUSE_ALSO_COMPILE": ""}
    subprocess.run([*launcher, *address, example], env=on_cpu, check=True)
