"""`iterate` against the same steps in a Python loop."""

import pytest
import torch

import warpfuse as wf
from gradient_checks import EVERYWHERE, KERNELS, assert_near, assert_same_gradients, on, variables


def looped(step, state, count):
    for _ in range(count):
        state = step(state)
    return state


def stored(x):
    """A step with this in it is launched, and so is never one kernel with its loop."""
    return wf._core.materialized(x) if isinstance(x, wf.Expr) else x


BOTH_WAYS = pytest.mark.parametrize("kept", [stored, lambda x: x], ids=["launched", "on chip"])


def steps_of(function, *arguments):
    return wf.jit(function).explain(*arguments, target="h100").steps


@on(*EVERYWHERE)
@pytest.mark.parametrize("count", [0, 1, 2, 3, 8, 101])
@BOTH_WAYS
def test_any_count(device, count, kept):
    x, c = torch.randn(2, 5, 7, device=device)
    before = x.clone()
    solve = wf.jit(lambda x, c, rate: wf.iterate(lambda u: kept(u * rate + c[0]), x, count))
    found = solve(x, c, 0.9)
    assert_near(found, looped(lambda u: u * 0.9 + c[0].double(), x.double(), count), 1e-5)
    assert torch.equal(x, before)


@on(*EVERYWHERE)
@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 60, 61, 62])
@BOTH_WAYS
def test_states_that_take_over_one_another(device, count, kept):
    def step(s):
        return {
            "old": s["new"],
            "new": kept(s["old"] + s["new"]),
            "ring": s["ring"][::-1],
            "same": s["same"],
        }

    a, b, c, d, e = torch.randint(9, (5, 6), device=device)
    state = {"old": a, "new": b, "ring": [c, d], "same": e}
    torch.testing.assert_close(wf.iterate(step, state, count), looped(step, state, count))


def wave(xp, speed, wavelet, source, receivers):
    def step(state, number):
        before, u = state
        curve = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u
        after = 2 * u - before + speed * curve + source * wavelet[number]
        return (u, after), {"trace": after[3, receivers], "energy": xp.sum(after * after)}

    return step


@on(*EVERYWHERE)
def test_a_wave_with_a_source_and_receivers(device):
    speed, wavelet = torch.rand(20, 48, device=device) / 4, torch.randn(70, device=device)
    source, receivers = torch.zeros_like(speed), torch.tensor([0, 7, 47], device=device)
    source[5, 9] = 1

    @wf.jit
    def solve(speed, *rest):
        still = wf.zeros_like(speed)
        step = wave(wf, speed, *rest)
        return wf.iterate(step, (still, still), 70, with_number=True, has_records=True)

    (_, last), records = solve(speed, wavelet, source, receivers)
    step = wave(torch, speed.double(), wavelet.double(), source.double(), receivers)
    state, expected = (0 * speed.double(),) * 2, []
    for number in range(70):
        state, record = step(state, number)
        expected.append(record)
    assert_near(last, state[1], 1e-4)
    for name, found in records.items():
        assert_near(found, torch.stack([record[name] for record in expected]), 1e-4)


def test_an_earlier_time_level_is_not_copied_and_records_move_one_row():
    def solve(u):
        def step(state):
            return (state[1], stored(state[0] - state[1])), state[1][:4]

        return wf.iterate(step, (u, u), 10**6, has_records=True)

    size = 1 << 20
    steps = steps_of(solve, wf.spec(size))
    assert len(steps) < 40
    assert sum(step.bytes * step.runs for step in steps) < 3.01 * 4 * size * 10**6


def test_the_result_is_one_of_the_two_buffers_and_numbers_are_not_stored():
    solve = wf.jit(lambda u, dt: wf.iterate(lambda u: stored(u + dt / 2 * wf.sin(u)), u, 1000))
    report = solve.explain(wf.spec(1024), 0.1, target="h100")
    assert report.workspace_bytes == 4096
    assert sum(step.runs for step in report.steps) == 1000
    assert len({step.source for step in report.steps}) == 1


@on(*EVERYWHERE)
def test_loops_nest_and_hold_products_and_reductions(device):
    def outer(xp, loop, a):
        def inner(v):
            w = a @ v
            return w / xp.sqrt(xp.sum(w * w))

        return lambda v: loop(inner, v, 40) + v / 2

    a, v = torch.rand(24, 24, device=device), torch.rand(24, 8, device=device)
    found = wf.jit(lambda a, v: wf.iterate(outer(wf, wf.iterate, a), v, 37))(a, v)
    assert_near(found, looped(outer(torch, looped, a.double()), v.double(), 37), 1e-5)


@on(*EVERYWHERE)
@BOTH_WAYS
def test_strided_and_overlapping_arrays(device, kept):
    x = torch.randn(9, 6, device=device).T
    expected = looped(lambda u: u.flip(0) * 0.5 + 1, x, 5)
    wf.jit(lambda x: wf.iterate(lambda u: kept(wf.flip(u, 0) * 0.5 + 1), x, 5))(x, out=x)
    assert torch.equal(x, expected)


@on(*EVERYWHERE)
@BOTH_WAYS
def test_a_narrow_state_is_rounded_after_each_step(device, kept):
    x = torch.full((4,), 255, dtype=torch.bfloat16, device=device)
    assert wf.iterate(lambda u: kept(u + 1), x, 10).tolist() == [256] * 4


@on(*EVERYWHERE)
def test_each_step_draws_anew_but_not_what_was_drawn_before(device):
    @wf.jit
    def draws(x):
        fixed = wf.random.uniform(4)
        return wf.iterate(lambda x: (x, (fixed, wf.random.uniform(4))), x, 50, has_records=True)[1]

    fixed, fresh = draws(torch.zeros(1, device=device))
    assert len(fixed.unique()) == 4
    assert len(fresh.unique()) == 200


@on(*EVERYWHERE)
def test_gradients_of_the_state_and_records(device):
    def step(xp, c):
        return lambda u: (xp.tanh(u * c + xp.roll(u, 1, 0)), xp.sum(u * c))

    def reference(u, c):
        sums = []
        for _ in range(6):
            u, total = step(torch, c)(u)
            sums.append(total)
        return u, torch.stack(sums)

    ours = wf.jit(lambda u, c: wf.iterate(step(wf, c), u, 6, has_records=True))
    assert_same_gradients(ours, reference, variables(device, 10, 10))


@on(*KERNELS)
def test_profile_and_stats_count_every_run(device):
    solve = wf.jit(lambda x: wf.iterate(lambda u: stored(wf.cos(u)), x, 50))
    x = torch.zeros(8, device=device)
    report = solve.profile(x)
    assert report.seconds == pytest.approx(sum(step.seconds * step.runs for step in report.steps))
    before = wf.stats().launches
    solve(x)
    assert wf.stats().launches - before == sum(step.runs for step in report.steps) == 50


@pytest.mark.gpu
def test_a_captured_loop_replays():
    x = torch.zeros(1000, device="cuda")
    solve = wf.jit(lambda x: wf.iterate(lambda u: stored(u + 1), x, 333))
    solve(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = solve(x)
    x.fill_(2)
    graph.replay()
    assert y.eq(335).all()


def test_empty_arrays_and_plain_numbers():
    def step(state):
        return (state[0] * 2, state[1] + 1, 0.5), state[0]

    (empty, total, half), records = wf.iterate(
        step, (torch.ones(0, 2), 0, 0.0), 3, has_records=True
    )
    assert (empty.shape, records.shape, total, half) == ((0, 2), (3, 0, 2), 3, 0.5)


@pytest.mark.parametrize(
    ("step", "count", "message"),
    [
        (lambda u: u[1:], 2, r"from float32\[4\] into float32\[3\]"),
        (lambda u: u.astype(wf.float64), 2, r"into float64\[4\]"),
        (lambda u: None, 2, "must return an array"),
        (lambda u: (u, u), 2, "must return an array"),
        (lambda u: u, -1, "negative"),
        (3, 1, "must be a function"),
    ],
)
def test_bad_steps(step, count, message):
    with pytest.raises(wf.Error, match=message):
        wf.iterate(step, torch.ones(4), count)


@on(*EVERYWHERE)
def test_a_seeded_walk_takes_new_steps(device):
    walk = wf.jit(lambda x: wf.iterate(lambda u: u + wf.random.normal(2000, seed=1), x, 100))
    x = torch.zeros(2000, device=device)
    assert 90 < walk(x).var() < 110
    assert torch.equal(walk(x), walk(x))


def records_of(draw, count=6):
    return wf.iterate(lambda u, n: (u, draw(n)), 0, count, with_number=True, has_records=True)[1]


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: wf.random.uniform(64, seed=0),
        lambda x: wf.nn.dropout(x[0, 0, 0], 0.5, seed=3),
        lambda x: wf.attention(x, x, x, dropout=0.5, seed=3)[0, 0, :, 0],
    ],
)
def test_seeded_draws_differ_in_every_step_of_nested_loops(draw):
    draws = wf.jit(lambda x: records_of(lambda _: records_of(lambda _: draw(x))))
    x = torch.ones(1, 1, 64, 64)
    assert len(draws(x).flatten(0, 1).unique(dim=0)) == 36
    assert torch.equal(draws(x), draws(x))


def test_a_counter_or_a_seed_from_the_number_is_used_as_it_is():
    @wf.jit
    def draws(x):
        before = wf.random.uniform(4, seed=2)
        return x + before, *(
            records_of(draw)[2]
            for draw in (
                lambda n: before,
                lambda n: wf.random.uniform(4, seed=2, counter=0),
                lambda n: wf.random.uniform(4, seed=2, counter=n - 2),
                lambda n: wf.random.uniform(4, seed=n),
            )
        )

    assert len(torch.stack(draws(torch.zeros(4))).unique(dim=0)) == 1


def test_a_gradient_sees_each_steps_own_mask():
    def thinned(x):
        return wf.iterate(lambda u: wf.nn.dropout(u, 0.5, seed=1), x, 3)

    x = torch.ones(4000)
    y = wf.jit(thinned)(x)
    assert torch.equal(wf.grad(lambda x: wf.sum(thinned(x)))(x), y)
    assert 400 < y.count_nonzero() < 600


def nested(step, depth, count):
    return step if depth == 0 else lambda s: wf.iterate(nested(step, depth - 1, count), s, count)


@pytest.mark.parametrize(("depth", "count"), [(10, 4), (30, 2), (30, 1)])
def test_a_plan_grows_as_the_depth_of_nested_loops(depth, count):
    loops = nested(lambda s: (s[1], stored(wf.sin(s[0]))), depth, count)
    steps = steps_of(loops, (wf.spec(8),) * 2)
    assert len(steps) < 400
    assert count**depth <= sum(step.runs for step in steps) <= 4 * count**depth + 100


@on(*EVERYWHERE)
@BOTH_WAYS
def test_deeply_nested_loops_take_every_step(device, kept):
    def step(state):
        return state[1], kept((state[0] + state[1]) % 1009)

    def outer(state):
        after = nested(step, 5, 3)(state)
        return after, after[0]

    state = tuple(torch.randint(9, (2, 6), device=device))
    last, records = wf.iterate(outer, state, 3, has_records=True)
    expected = [looped(step, state, 3**5 * n) for n in (1, 2, 3)]
    torch.testing.assert_close(last, expected[-1])
    assert torch.equal(records, torch.stack([first for first, _ in expected]))
