"""Loops with few sequences and many steps, which run as a relay or in parallel along time."""

import math
import re

import numpy as np
import pytest
import torch

import warpfuse as wf
from emulator import emulated
from gradient_checks import KERNELS, assert_near, on, steps_of


def skeletons(function, *arguments):
    steps = [step for step in steps_of(function, *arguments) if step.family == "recurrence"]
    return [re.search(r"wf::(\w+)\(arguments\)", step.source)[1] for step in steps]


def scanner(step, axis=0, reverse=False):
    """`step(xp, states, rows)` gives the next states, of which the first is recorded."""

    def recording(states, rows):
        states = step(wf, states, rows)
        return states, states[0]

    return wf.jit(lambda states, xs: wf.scan(recording, states, xs, axis, reverse))


def by_hand(step, states, xs, axis=0, reverse=False, dtype=torch.float64):
    states = [x.cpu().to(dtype).numpy() for x in states]
    rows = list(zip(*(x.cpu().to(dtype).movedim(axis, 0).numpy() for x in xs), strict=True))
    ys = []
    with np.errstate(all="ignore"):
        for row in rows[::-1] if reverse else rows:
            states = step(np, states, row)
            ys.append(states[0])
    ys = np.stack(ys[::-1] if reverse else ys, axis)
    return [torch.tensor(x) for x in (*states, ys)]


def decayed(xp, states, rows):
    return [xp.exp(-abs(rows[0]) / 100) * states[0] + rows[1]]


def remembered(xp, states, rows):
    """No step is ever forgotten, and the maps do not commute."""
    return [xp.where(rows[0] > 0, states[0], -states[0]) + xp.round(rows[1])]


def squashed(xp, states, rows):
    return [xp.tanh(states[0] / 2 + rows[0]) * rows[1]]


def with_resets(xp, states, rows):
    return [rows[1] - xp.where(rows[0] > 3, 0, -states[0]) / 1.001]


def biquad(xp, states, rows):
    return [1.6 * states[0] - 0.81 * states[1] + rows[0] * rows[1], states[0]]


def check(device, step, shape, axis, reverse, expected, states=1):
    xs = [torch.randn(shape).to(device) for _ in range(2)]
    starts = [torch.randn_like(xs[0].select(axis, 0)).contiguous() for _ in range(states)]
    ours = scanner(step, axis, reverse)
    assert skeletons(ours, starts, xs) == expected
    last, ys = ours(starts, xs)
    *right_last, right = by_hand(step, starts, xs, axis, reverse)
    tolerance = 200 * torch.finfo(torch.float32).eps
    assert_near(ys.cpu(), right, tolerance)
    for found, wanted in zip(last, right_last, strict=True):
        assert (found.cpu() - wanted).abs().max() <= tolerance * right.abs().max()


@on(*KERNELS)
@pytest.mark.parametrize(
    ("shape", "axis", "reverse"),
    [((256, 70), 0, False), ((3, 203, 20), 1, True), ((37, 148), 1, True), ((5, 131), 1, False)],
)
def test_a_relay(device, shape, axis, reverse):
    check(device, squashed, shape, axis, reverse, ["run_relay"])


LOOK_BACK = ["clear_maps", "run_look_back"]


@on(*KERNELS)
@pytest.mark.parametrize(
    ("step", "states", "shape", "axis", "reverse", "expected"),
    [
        (decayed, 1, (20_000,), 0, False, LOOK_BACK),
        (decayed, 1, (2, 12_292), 1, True, LOOK_BACK),
        (decayed, 1, (5_003, 11), 0, True, LOOK_BACK),
        (with_resets, 1, (3, 4_099), 1, False, ["run_parallel_scan"]),
        (biquad, 2, (12_001, 2), 0, False, LOOK_BACK),
        (remembered, 1, (70_001,), 0, False, LOOK_BACK),  # a tree of two levels
        (remembered, 1, (71_000, 8), 0, True, LOOK_BACK),  # and of three
    ],
)
def test_an_affine_step_runs_along_time(device, step, states, shape, axis, reverse, expected):
    check(device, step, shape, axis, reverse, expected, states)


def test_the_order_of_blocks_changes_no_bit():
    arguments = [torch.ones(())], [torch.randn(70_001) / 100, torch.randn(70_001)]
    results = []
    for seed in (1, 2):
        with emulated(seed):
            results.append(scanner(decayed)(*arguments)[1])
    assert torch.equal(*results)


def ringing(xp, states, rows):
    """A sine of 220 Hz, at 48 kHz. The coefficients here and below are exact in float32."""
    return [(2 - 27 * 2.0**-15) * states[0] - states[1] + rows[0], states[0]]


def averaged(xp, states, rows):
    return [states[0] + 3 * 2.0**-26 * (rows[0] - states[0])]


@on(*KERNELS)
@pytest.mark.parametrize(("step", "states"), [(ringing, 2), (averaged, 1)])
def test_a_long_memory_loses_no_more_than_the_plain_loop(device, step, states):
    starts, xs = [torch.ones((), device=device)] * states, [torch.zeros(48_000, device=device)]
    assert skeletons(scanner(step), starts, xs) == LOOK_BACK
    exact, plain = (by_hand(step, starts, xs, dtype=d)[-1] for d in (torch.float64, torch.float32))
    assert (scanner(step)(starts, xs)[1].cpu() - exact).abs().max() <= (plain - exact).abs().max()


def linear(xp, states, rows):
    return [rows[0] * states[0] + rows[1]]


@on(*KERNELS)
@pytest.mark.parametrize(
    ("start", "changes"),
    [
        pytest.param(0, {range(100, 9_000): (1e10, 0)}, id="the product overflows"),
        pytest.param(1, {range(20_000): (10, -9)}, id="an unstable fixed point"),
        pytest.param(2.0**30, {(3, 4): (2.0**-76, 0), (6, 7): (2.0**76, 0)}, id="it underflows"),
        pytest.param(1, {(5,): (1, math.inf), range(6, 15_000): (0.5, 1)}, id="an infinite state"),
        pytest.param(1, {(7_000,): (math.inf, 1)}, id="an infinite factor"),
        pytest.param(1, {(12_345,): (1, math.nan)}, id="NaN"),
    ],
)
def test_maps_that_would_lose_the_answer_are_not_used(device, start, changes):
    a, b = torch.ones(20_000), torch.zeros(20_000)
    for places, values in changes.items():
        a[list(places)], b[list(places)] = values
    starts, xs = [torch.tensor(float(start), device=device)], [a.to(device), b.to(device)]
    assert skeletons(scanner(linear), starts, xs) == LOOK_BACK
    (last,), ys = scanner(linear)(starts, xs)
    expected = by_hand(linear, starts, xs, dtype=torch.float32)
    torch.testing.assert_close([last.cpu(), ys.cpu()], expected, rtol=0, atol=0, equal_nan=True)


@on(*KERNELS)
def test_a_bad_map_deep_in_the_tree_is_found(device):
    a, b = torch.ones(140_000), torch.ones(140_000)
    a[70_000:70_100], b[69_999:70_100], a[69_999] = 1e10, 0, 0
    starts, xs = [torch.zeros((), device=device)], [a.to(device), b.to(device)]
    expected = by_hand(linear, starts, xs, dtype=torch.float32)[1]
    assert torch.equal(scanner(linear)(starts, xs)[1].cpu(), expected)


@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        (lambda xp, s, x: [s[0] * s[0] + x[0]], wf.float32),
        (lambda xp, s, x: [x[0] / s[0]], wf.float32),
        (lambda xp, s, x: [xp.where(s[0] > 0, s[0], x[0])], wf.float32),
        (lambda xp, s, x: [s[0] + x[0]], wf.bfloat16),
        (lambda xp, s, x: [s[0] + x[0]], wf.float64),
    ],
)
def test_other_steps_stay_in_order(step, dtype):
    arguments = [wf.spec((), dtype)], [wf.spec((100_000,), dtype)]
    assert skeletons(scanner(step), *arguments) == ["run_relay"]


@pytest.mark.parametrize("target", ["a100", "h200", "rtx5090"])
@pytest.mark.parametrize(("step", "states"), [(decayed, 1), (biquad, 2)])
def test_one_long_sequence_is_read_once_and_nothing_spills(target, step, states):
    x = wf.spec((2**24,))
    report = scanner(step).explain([wf.spec(())] * states, [x, x], target=target)
    assert sum(step.bytes for step in report.steps) // 2**26 == 3
    assert report.workspace_bytes < 2**20
    assert not any(step.spill_bytes for step in report.steps)


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((8, 4096, 2560), 1, ["run_relay"]),
        ((8, 2560, 4096), 2, ["run_parallel_scan"]),
        ((1, 65536, 512), 1, LOOK_BACK),
    ],
)
def test_with_many_sequences_a_warp_lies_along_memory(shape, axis, expected):
    def program(x, g):
        def step(h, row):
            h = wf.exp(wf.astype(row[1], wf.float32)) * h + row[0]
            return h, wf.astype(h, x.dtype)

        start = wf.zeros(shape[:axis] + shape[axis + 1 :], dtype=wf.float32)
        return wf.scan(step, start, (x, g), axis)[1]

    steps = wf.jit(program).explain(*[wf.spec(shape, wf.bfloat16)] * 2, target="h200").steps
    assert [re.search(r"wf::(\w+)\(arguments\)", step.source)[1] for step in steps] == expected
