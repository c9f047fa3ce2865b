"""What needs no other rank: plans for a group's spec, a group of one, and bad input."""

import numpy as np
import pytest
import torch

import warpfuse as wf
from warpfuse import dist

GROUP = dist.Group.spec(1, 4)
TOKENS = wf.spec((1, 16, 16384, 128), wf.bfloat16)


def causal(q, k, v):
    return dist.ring_attention(q, k, v, GROUP, wf.masks.causal())


def outline(report):
    """T for a transfer, and A for attention."""
    letters = ({"link": "T"}.get(s.bound, "A" * (s.family == "attention")) for s in report.steps)
    return "".join(letters)


def test_a_rings_transfers_start_before_the_work_that_hides_them():
    report = wf.jit(causal).explain(*[TOKENS] * 3, target="h100")
    assert outline(report) == "TTA" * 3 + "A"
    assert not any(step.spill_bytes for step in report.steps)
    assert all("beside" in step.reason for step in report.steps if step.bound == "link")
    backward = wf.jit(lambda q, k, v: wf.vjp(causal, q, k, v)[1](q))
    expected = outline(report) + "TTA" + "TTTTA" * 2 + "TTA" + "TT"
    assert outline(backward.explain(*[TOKENS] * 3, target="h100")) == expected


def test_a_rings_memory_does_not_grow_with_the_ranks():
    def workspace(size):
        group = dist.Group.spec(1, size)
        ring = wf.jit(lambda *x: dist.ring_attention(*x, group, wf.masks.causal()))
        both = wf.jit(lambda q, k, v: wf.vjp(ring, q, k, v)[1](q))
        return both.explain(*[TOKENS] * 3, target="h100").workspace_bytes

    assert workspace(16) < 1.2 * workspace(4)


def test_zigzag_positions_cover_the_sequence_and_balance_causal_work():
    seen = [
        wf.jit(lambda x, r=r: x + dist.positions(64, dist.Group.spec(r, 4)))(np.zeros(1))
        for r in range(4)
    ]
    assert sorted(np.concatenate(seen)) == list(range(64))
    assert len({positions.sum() for positions in seen}) == 1


@pytest.mark.parametrize(
    ("collective", "share"),
    [
        (dist.all_reduce, 1.5),
        (dist.all_gather, 3),
        (dist.reduce_scatter, 0.75),
        (dist.all_to_all, 0.75),
        (dist.shift, 1),
    ],
)
def test_explain_shows_bytes_and_times(collective, share):
    report = collective.explain(wf.spec(1 << 20), GROUP, target="h100")
    (step,) = report.steps
    assert (step.operations, step.sent_bytes) == ([collective.__name__], share * 2**22)
    assert step.nvlink_seconds == pytest.approx(step.sent_bytes / 450e9)
    assert step.infiniband_seconds == pytest.approx(step.sent_bytes / 50e9)
    assert "over NVLink or" in str(report)
    assert report.svg().startswith("<svg")
    assert "NVLink" not in str(collective.explain(wf.spec(4), GROUP, target="l40s"))


def test_a_group_of_one_needs_no_transport():
    alone, x = dist.Group.spec(0, 1), torch.randn(1, 2, 6, 8)
    for collective in dist.all_reduce, dist.all_gather, dist.reduce_scatter, dist.shift:
        assert torch.equal(collective(x, alone), x)
    assert torch.equal(dist.ring_attention(x, x, x, alone), wf.attention(x, x, x))


X = np.ones((6, 2), np.float32)
HEADS = np.ones((1, 1, 3, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.all_reduce(X, GROUP), "spec has no other ranks"),
        (lambda: dist.all_reduce(X, None), "expected a warpfuse.dist.Group"),
        (lambda: dist.all_reduce(X, GROUP, "prod"), "none of sum"),
        (lambda: dist.reduce_scatter(X, GROUP), r"4 ranks cannot share axis 0 of the shape \[6, 2"),
        (lambda: dist.halo(X, GROUP, 7), "cannot give a width of 7"),
        (lambda: dist.ring_attention(HEADS, HEADS, HEADS, GROUP), "12 tokens cannot be cut"),
        (lambda: dist.positions(8, GROUP, "striped"), "neither zigzag nor"),
        (lambda: dist.moe(X, X, *[np.ones((1, 2, 2))] * 3, 1, GROUP), "cannot share 2 experts"),
        (lambda: dist.Group.spec(4, 4), "no rank 4"),
        (dist.Group, "init_process_group"),
        (lambda: wf.chunked(lambda x: dist.shift(x, GROUP))(X), "with collectives"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(wf.Error, match=message):
        call()
