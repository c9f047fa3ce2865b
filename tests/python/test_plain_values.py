"""Values made only of plain numbers and integers take the type that they meet."""

import re

import numpy as np
import pytest
import torch

import warpfuse as wf
from gradient_checks import EVERYWHERE, on

N = 12


def looped(xp, step, state, count):
    if xp is wf:
        return wf.iterate(step, state, count, with_number=True)
    for number in range(count):
        state = step(state, number)
    return state


def slopes(xp, t):
    if xp is wf:
        return wf.grad(lambda t: wf.sum(wf.sin(t[1:]) * t[:-1] / 3))(t)
    return (np.pad(np.cos(t[1:]) * t[:-1], (1, 0)) + np.pad(np.sin(t[1:]), (0, 1))) / 3


def ramp(xp):
    return xp.arange(N) / N


# Each takes NumPy or Warpfuse, an array of integers, and a float argument.
PLAIN = {
    "list": lambda xp, i, dt: xp.asarray([1 / 3, 1 / 9, dt] * 4),
    "nested list": lambda xp, i, dt: xp.asarray([[0.1, 2] * 3, [3, 4] * 3]).reshape(N),
    "where": lambda xp, i, dt: xp.where(i > 3, 0.1, 0.2),
    "quotient": lambda xp, i, dt: ramp(xp),
    "linspace": lambda xp, i, dt: xp.linspace(dt, 1, N),
    "fractional arange": lambda xp, i, dt: xp.arange(0, 1.15, 0.1),
    "integers by a float": lambda xp, i, dt: i * dt + (i > 2) * 0.7,
    "functions": lambda xp, i, dt: xp.sqrt(i) * xp.sin(2 * np.pi * ramp(xp)) + ramp(xp) ** (1 / 3),
    "views": lambda xp, i, dt: xp.roll(xp.pad(ramp(xp), 1, constant_values=0.3)[::-1], 1)[2:],
    "gather": lambda xp, i, dt: xp.concat([ramp(xp), i])[i],
    "reductions": lambda xp, i, dt: ramp(xp) / xp.sum(ramp(xp)) + xp.mean(i) + xp.std(i),
    "scan": lambda xp, i, dt: xp.cumulative_sum(ramp(xp), include_initial=True)[1:],
    "sort": lambda xp, i, dt: xp.sort(xp.cos(i)),
    "product": lambda xp, i, dt: xp.cos(i[:, None] * ramp(xp)) @ ramp(xp),
    "guard": lambda xp, i, dt: xp.where(xp.arange(N) * 0.1 == 0.3, 1.0, 0.1),
    "loop": lambda xp, i, dt: looped(xp, lambda v, n: v * 1.1 + n * dt, ramp(xp), 5),
    "gradient": lambda xp, i, dt: slopes(xp, ramp(xp)),
}
AT_LEAST_FLOAT32 = {
    "ones": lambda xp, i, dt: xp.ones(N) / 3 + xp.zeros(N),
    "full": lambda xp, i, dt: xp.full(N, 0.1) + xp.ones_like(ramp(xp)) / 7,
    "eye": lambda xp, i, dt: (xp.eye(N) / 3)[2],
}
INTEGERS = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8])
X = np.linspace(1, 2, N)


def times(name):
    return wf.jit(lambda x, i, dt: x * (PLAIN | AT_LEAST_FLOAT32)[name](wf, i, dt))


@pytest.mark.parametrize("name", PLAIN | AT_LEAST_FLOAT32)
def test_a_float64_gets_all_the_digits(name):
    expected = X * (PLAIN | AT_LEAST_FLOAT32)[name](np, INTEGERS, 0.1)
    found = times(name)(X, INTEGERS, 0.1)
    np.testing.assert_allclose(found, expected, rtol=1e-14, atol=1e-14, strict=True)


@pytest.mark.parametrize("name", PLAIN | AT_LEAST_FLOAT32)
def test_other_floats_keep_their_type(name):
    assert times(name)(X.astype(np.float32), INTEGERS, 0.1).dtype == np.float32
    narrow = times(name)(X.astype(np.float16), INTEGERS, 0.1)
    assert narrow.dtype == (np.float16 if name in PLAIN else np.float32)


@on(*EVERYWHERE)
def test_kernels_give_each_type_its_own(device):
    @wf.jit
    def both(x, y):
        window = wf.sin(ramp(wf)) + wf.cumulative_sum(ramp(wf))
        return x * window, y * window, window

    x = torch.tensor(X, device=device)
    wide, narrow, alone = both(x, x.half())
    expected = torch.tensor(np.sin(ramp(np)) + np.cumsum(ramp(np)), device=device)
    torch.testing.assert_close(wide, x * expected, rtol=1e-14, atol=0)
    torch.testing.assert_close(narrow, (x.half() * expected).half())
    torch.testing.assert_close(alone, expected.float())


@pytest.mark.parametrize("dtype", [wf.float32, wf.bfloat16])
def test_narrower_kernels_hold_no_float64(dtype):
    def scale(x):
        return x * wf.where(x > 0, 0.1, 0.2) * wf.sin(wf.arange(4096) / 4096)

    for step in wf.jit(scale).explain(wf.spec(4096, dtype), target="h100").steps:
        assert not re.search(r"\bdouble\b", step.source)


@pytest.mark.parametrize(
    "make",
    [
        lambda: wf.astype(ramp(wf), wf.float32),
        lambda: wf.asarray(ramp(wf), dtype=wf.float32),
        lambda: wf.asarray([0.1] * N, dtype=wf.float32),
        lambda: wf.arange(N, dtype=wf.float32) / N,
        lambda: wf.linspace(0, 1, N, dtype=wf.float32),
        lambda: wf.ones(N, dtype=wf.float32) / 3,
        lambda: wf.eye(N, dtype=wf.float32)[0] / 3,
        lambda: wf.cumulative_sum(wf.arange(N), dtype=wf.float32) / 7,
        lambda: wf.random.normal(N, seed=1),
        lambda: wf.grad(lambda y: wf.sum(y / 3))(wf.ones(N, dtype=wf.float32)),
    ],
)
def test_a_named_type_is_kept(make):
    alone, wide, narrow = wf.jit(lambda x, y: (make(), x * make(), y * make()))(X, np.float16(X))
    np.testing.assert_array_equal(wide, X * alone, strict=True)
    assert narrow.dtype == np.float32


def test_indices_and_masks_agree_with_the_wide_value():
    def look_up(xp, table):
        place = xp.arange(100) * 0.29 * 100
        whole = xp.astype(place, xp.int64)
        return table[whole] + (place - whole), xp.where(place == whole, table[:100], 0.0)

    table = np.arange(3000.0) ** 2
    np.testing.assert_allclose(wf.jit(lambda t: look_up(wf, t))(table), look_up(np, table), 1e-15)


def test_assignments_meet_a_type_too():
    def assign(xp, x, y):
        a, b, c = xp.zeros(N), ramp(xp), ramp(xp)
        a[1:] = x[1:] / 3
        b += x
        c += y
        return a, b, c

    y = X.astype(np.float16)
    *wide, single = wf.jit(lambda x, y: assign(wf, x, y))(X, y)
    np.testing.assert_allclose(wide, assign(np, X, y)[:2], rtol=1e-15, strict=True)
    np.testing.assert_allclose(single, np.float32(ramp(np) + y), rtol=1e-6, strict=True)


def test_gradients_reach_plain_variables():
    @wf.jit
    def slopes(x, dt):
        by_array = wf.grad(lambda t: wf.sum(x * wf.sin(t)))(ramp(wf))
        by_number = wf.grad(lambda dt: wf.sum(x * wf.sort(wf.arange(N) * dt)))(dt)
        return x * by_array, x * by_number

    by_array, by_number = slopes(X, 0.1)
    np.testing.assert_allclose(by_array, X * X * np.cos(ramp(np)), rtol=1e-14)
    np.testing.assert_allclose(by_number, X * (X @ np.arange(N)), rtol=1e-14)


@on(*EVERYWHERE)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_clock_is_carried_in_64_bits(device, dtype):
    count = 10_000 if device == "cuda" else 1000
    u = torch.zeros(2, dtype=dtype, device=device)
    u, clock = wf.iterate(lambda s: (s[0] * 0 + s[1], s[1] + 0.1), (u, 0.0), count)
    expected = looped(np, lambda t, _: t + 0.1, 0.0, count)
    assert (u.dtype, clock.dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    assert clock == torch.tensor(expected, dtype=clock.dtype)
    assert u[0] == torch.tensor(expected - 0.1, dtype=dtype)


def test_a_function_of_the_clock_is_computed_in_the_type_that_it_meets():
    def solve(u):
        return wf.iterate(lambda s: (s[0] + wf.sin(s[1]), s[1] + 0.1), (u, 0.0), 9)

    steps = wf.jit(solve).explain(wf.spec(4096), target="h100").steps
    assert set(re.findall(r"(\w+) \w+ = \w*sin", "".join(x.source for x in steps))) == {"float"}


@pytest.mark.parametrize("count", [0, 7])
@pytest.mark.parametrize(
    ("start", "step"),
    [
        (lambda xp, x: (x, 0.0), lambda s, n: (s[0] + n * 0.1, s[1] + s[0].sum())),
        (lambda xp, x: (x, ramp(xp)), lambda s, n: (s[0] + s[1], s[1] * 1.1)),
        (lambda xp, x: (x, xp.zeros(N)), lambda s, n: (s[0] / 3, s[1] + s[0])),
        (lambda xp, x: (x, xp.asarray(0.0)), lambda s, n: (s[0], s[1] + 0.1)),
    ],
)
def test_plain_states_beside_a_float64(start, step, count):
    found = wf.jit(lambda x: looped(wf, step, start(wf, x), count))(X)
    for pair in zip(found, looped(np, step, start(np, X), count), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-14, strict=True)


def test_what_follows_from_a_state_that_becomes_a_float64():
    def step(state, pull):
        distance, before, speed, passed = state
        return distance + before, speed, speed + pull * (1 + 1e-12), passed + (speed > 1)

    @wf.jit
    def run(x):
        start = wf.zeros(N), wf.zeros(N), wf.zeros(N), wf.zeros(N, dtype=wf.int64)
        return wf.iterate(lambda s: (step(s, x), s[0] / 3), start, 5, has_records=True)

    found, records = run(X)
    start = *np.zeros((3, N)), np.zeros(N, np.int64)
    for pair in zip(found, looped(np, lambda s, _: step(s, X), start, 5), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-14, strict=True)
    before_last = looped(np, lambda s, _: step(s, X), start, 4)
    np.testing.assert_allclose(records[4], before_last[0] / 3, rtol=1e-14, strict=True)


def test_records_of_a_clock_and_sums_of_narrow_floats():
    def step(state):
        u, y, clock, total, sums = state
        return (u, y, clock + 0.1, total + wf.sum(y), sums + y), clock

    @wf.jit
    def run(u, y):
        return wf.iterate(step, (u, y, 0.0, 0.0, wf.zeros(1)), 3000, has_records=True)

    (*_, total, sums), times = run(X, np.ones(1, np.float16))
    assert (total.dtype, total, sums.dtype, sums) == (np.float32, 3000, np.float32, 3000)
    np.testing.assert_allclose(times, np.arange(3000) * 0.1, rtol=1e-12)


@on(*EVERYWHERE)
@pytest.mark.parametrize(
    ("dtype", "base"), [(torch.int32, 1700000000), (torch.int64, 1700000000), (torch.int64, 2**62)]
)
def test_large_integers_keep_the_digits_in_which_they_differ(device, dtype, base):
    @wf.jit
    def statistics(x):
        return wf.std(x), wf.var(x), wf.nn.layer_norm(x), wf.nn.softmax(x // 60), wf.mean(x)

    small = torch.tensor([0.0, 60, 120], device=device)
    expected = (
        small.std(correction=0),
        small.var(correction=0),
        torch.layer_norm(small, [3]),
        (small / 60).softmax(0),
        small.mean() + base,
    )
    torch.testing.assert_close(statistics(small.to(dtype) + base), expected)


def test_integers_that_cancel_or_span_their_range():
    assert wf.mean(np.array([2**40 + 1, -(2**40)])) == 0.5
    assert wf.mean(np.array([2**30 + 1, -(2**30)], np.int32)) == 0.5
    wide = np.random.default_rng(0).integers(-(2**63), 2**63, (3, 1000))
    for norm in wf.nn.rms_norm, wf.nn.layer_norm:
        np.testing.assert_allclose(norm(wide), norm(wide.astype(np.float64)), atol=1e-5)
        np.testing.assert_array_equal(norm(0 * wide, eps=1e-30), 0 * wide.astype("f"), strict=True)
    for name in "mean", "std":
        for x in wide, wide >> 2 | 2**62, wide.astype(np.int32):
            found, expected = (getattr(xp, name)(x, axis=1) for xp in (wf, np))
            np.testing.assert_allclose(found, expected, rtol=1e-5)
