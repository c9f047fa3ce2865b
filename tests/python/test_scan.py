"""`scan`, and the loops that run as one kernel, against the same steps in a Python loop."""

import random

import pytest
import torch

import warpfuse as wf
from emulator import uncompiled
from gradient_checks import (
    EVERYWHERE,
    KERNELS,
    assert_same_gradients,
    on,
    steps_of,
    variables,
)


def plain_scan(step, state, xs, axis=0, reverse=False):
    """For a tuple of xs and one y."""
    rows = list(zip(*(x.unbind(axis) for x in xs), strict=True))
    ys = []
    for row in rows[::-1] if reverse else rows:
        state, y = step(state, row)
        ys.append(y)
    return state, torch.stack(ys[::-1] if reverse else ys, axis)


def both(program):
    """`program(xp, scan, *arrays)` as ours, and as its reference."""
    return (
        wf.jit(lambda *arrays: program(wf, wf.scan, *arrays)),
        lambda *arrays: program(torch, plain_scan, *arrays),
    )


def families(function, *arguments):
    return [step.family for step in steps_of(function, *arguments)]


def gated(axis=0, reverse=False):
    def program(xp, scan, h, g, x):
        def step(h, row):
            h = xp.exp(-xp.abs(row[0])) * h + row[1]
            return h, h

        return scan(step, h, (g, x), axis, reverse)

    return program


def selective(xp, scan, a, x, dt, b, c):
    """Mamba-1, on [batch, length, channels] with a state of [batch, channels, n]."""

    def step(h, row):
        x, dt, b, c = row
        h = xp.exp(-xp.abs(dt[..., None] * a)) * h + (dt * x)[..., None] * b[:, None]
        return h, xp.sum(h * c[:, None], -1)

    return scan(step, xp.zeros_like(x[:, 0, :, None] * a), (x, dt, b, c), 1)


def lorenz(xp, scan, start, dts):
    def step(u, row):
        x, y, z = u[:, 0], u[:, 1], u[:, 2]
        slope = xp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], 1)
        return u + row[0] / 200 * slope, x

    return scan(step, start, (dts,))


def kalman(xp, scan, f, start, zs):
    def step(u, row):
        predicted = u @ (f / 3)
        return predicted + (row[0] - predicted) / 4, xp.sqrt(xp.sum(predicted * predicted, -1))

    return scan(step, start, (zs,))


def clocked(xp, scan, u, x):
    def step(state, row):
        clock, u = state
        return (clock + 0.125, u * xp.cos(clock) + row[0]), clock

    (_, last), clocks = scan(step, (xp.zeros_like(u[0, 0]), u), (x,))
    return last, clocks + 0 * last[0, 0]


def mixed_rows(xp, scan, u, x):
    def step(u, row):
        u = xp.roll(u, 1, 0) * 0.5 + xp.flip(u, (0,)) * row[0] / 4
        return u, u[0] - u[-1]

    return scan(step, u, (x,))


def coupled(xp, scan, w, u, x):
    """No blocks: each element needs all the others."""

    def step(u, row):
        u = xp.tanh(u @ w / 12 + row[0])
        return u, xp.sum(u)

    return scan(step, u, (x,))


IN_BLOCKS = {
    "selective": (selective, [(24, 4), (2, 9, 24), (2, 9, 24), (2, 9, 4), (2, 9, 4)]),
    "lorenz": (lorenz, [(150, 3), (40,)]),
    "kalman": (kalman, [(4, 4), (130, 4), (11, 130, 4)]),
    "clocked": (clocked, [(9, 30), (35, 9, 30)]),
    "mixed rows": (mixed_rows, [(5, 140), (12, 140)]),
}


@on(*EVERYWHERE)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("axis", "count"), [(0, 1), (0, 2), (1, 33), (1, 64), (-1, 70)])
def test_any_axis_count_and_direction(device, axis, count, reverse):
    shape = [3, 10]
    shape.insert(axis % 3, count)
    assert_same_gradients(*both(gated(axis, reverse)), variables(device, (3, 10), shape, shape))


@on(*EVERYWHERE)
@pytest.mark.parametrize("name", IN_BLOCKS)
def test_steps_that_mix_a_block(device, name):
    program, shapes = IN_BLOCKS[name]
    assert_same_gradients(*both(program), variables(device, *shapes))


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_such_a_loop_is_one_launch(name):
    program, shapes = IN_BLOCKS[name]
    steps = steps_of(both(program)[0], *map(wf.spec, shapes))
    assert [step.family for step in steps].count("recurrence") == 1
    assert {step.runs for step in steps} == {1}


@on(*EVERYWHERE)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_step_with_no_blocks(device, reverse):
    def program(xp, scan, *arrays):
        return coupled(xp, lambda *given: scan(*given, reverse=reverse), *arrays)

    inputs = variables(device, (144, 144), (2, 144), (7, 2, 144))
    assert "recurrence" not in families(both(program)[0], *inputs)
    assert_same_gradients(*both(program), inputs)


@on(*KERNELS)
def test_launched_steps_record_along_another_axis(device):
    def program(xp, scan, u, x):
        return scan(lambda u, row: (xp.roll(u, 1, 1) + row[0],) * 2, u, (x,), 1)

    assert_same_gradients(*both(program), variables(device, (3, 200), (3, 5, 200)))


def test_a_linear_recurrence_moves_each_array_once():
    h, x = wf.spec((8, 2560), wf.bfloat16), wf.spec((8, 4096, 2560), wf.bfloat16)
    ours = wf.jit(lambda *arrays: gated(1)(wf, wf.scan, *arrays)[1])
    report = ours.explain(h, x, x, target="h200")
    (step,) = report.steps
    assert step.bytes == 2 * 8 * 2560 * (3 * 4096 + 1)
    assert report.workspace_bytes == 0


@pytest.mark.parametrize("target", ["a100", "h200", "rtx5090"])
@pytest.mark.parametrize(
    ("program", "shapes"),
    [
        (gated(1), [(8, 2560), (8, 4096, 2560), (8, 4096, 2560)]),
        (gated(1), [(512, 4096), (512, 20, 4096), (512, 20, 4096)]),
        (selective, [(4096, 16), *[(4, 4096, 4096)] * 2, *[(4, 4096, 16)] * 2]),
        (lorenz, [(1 << 20, 3), (500,)]),
        (mixed_rows, [(80, 100_000), (100, 100_000)]),
    ],
)
def test_no_spills(target, program, shapes):
    specs = [wf.spec(shape, wf.bfloat16) for shape in shapes]
    steps = both(program)[0].explain(*specs, target=target).steps
    assert "recurrence" in [step.family for step in steps]
    assert not any(step.spill_bytes for step in steps)


@on(*EVERYWHERE)
def test_a_narrow_state_is_rounded_and_its_gradient_is_not(device):
    x = torch.ones(600, 6, dtype=torch.bfloat16, device=device)

    def total(scale):
        return wf.scan(lambda h, row: (h + scale * row, None), wf.zeros_like(scale), x)[0]

    assert wf.jit(total)(x[0]).tolist() == [256] * 6
    assert wf.grad(lambda scale: wf.sum(total(scale)))(x[0]).tolist() == [600] * 6


@on(*EVERYWHERE)
def test_a_state_looks_up_a_table(device):
    table, symbols = torch.randint(7, (7, 3), device=device), torch.randint(3, (50, 200))

    def step(state, row):
        return table[state, row[0]], state

    start, symbols = torch.zeros(200, dtype=torch.int64, device=device), symbols.to(device)
    ours = wf.jit(lambda table, *rest: wf.scan(lambda s, x: (table[s, x], s), *rest))
    assert families(ours, table, start, symbols) == ["recurrence"]
    torch.testing.assert_close(ours(table, start, symbols), plain_scan(step, start, (symbols,)))


@on(*EVERYWHERE)
def test_a_row_out_of_range_raises(device):
    x = torch.ones(5, 40, device=device)
    with pytest.raises(wf.Error, match="index 5 "):
        wf.jit(lambda x: wf.iterate(lambda u, n: u + x[n], x[0], 6, with_number=True))(x)
        wf.synchronize()


def test_nests_and_no_steps():
    def step(state, row):
        return {"sum": state["sum"] + row["x"]}, [row["x"] * 2, None, state["sum"]]

    last, (doubled, nothing, sums) = wf.scan(step, {"sum": 0}, {"x": torch.arange(4)})
    assert (last, doubled.tolist(), nothing) == ({"sum": 6}, [0, 2, 4, 6], None)
    assert sums.tolist() == [0, 0, 1, 3]
    last, ys = wf.scan(lambda h, x: (h + x, x), torch.ones(3), torch.ones(3, 0), axis=1)
    assert (last.tolist(), ys.shape) == ([1, 1, 1], (3, 0))


@pytest.mark.parametrize(
    ("step", "xs", "axis", "message"),
    [
        (lambda h, x: (h, h), None, 0, "xs has no array"),
        (lambda h, x: (h, h), (torch.ones(3), 2.0), 0, "xs holds a number"),
        (lambda h, x: (h, h), (torch.ones(3), torch.ones(2)), 0, r"\[3\] and \[2\] of xs differ"),
        (lambda h, x: (h, h), torch.ones(3), 1, "scan: axis 1"),
        (lambda h, x: (h, h), torch.ones(3), 2**40, "scan: axis "),
        (lambda h, x: (h, h), torch.ones(3), 0.5, "must be an integer"),
        (lambda h, x: (h, h[0]), torch.ones(3, 2), 1, "cannot be stacked along axis 1"),
        (lambda h, x: h, torch.ones(3), 0, "must return a pair"),
        (lambda h, x: (h[1:], h), torch.ones(3), 0, r"scan: the step turns"),
    ],
)
def test_bad_arguments(step, xs, axis, message):
    with pytest.raises(wf.Error, match=message):
        wf.scan(step, torch.ones(4), xs, axis)


TERMS = [
    *("a", "b", "c", "x", "xp.sin({})", "xp.tanh({})", "{} * {}", "{} + {}", "{} - {} / 2"),
    *("xp.where({} > 0, {}, {})", "xp.flip({}, (AXIS,))", "xp.roll({}, 1, AXIS)"),
    *("{} + xp.mean({}, AXIS, keepdims=True)", "{} * xp.cos(k)", "{} + w[t % 3]"),
    "xp.concat([a[:1], {}[:-1]], 0)",
]


def random_term(draw, depth):
    form = draw.choice(TERMS[4:] if depth > 0 else TERMS[:4])
    form = form.replace("AXIS", str(draw.randrange(2)))
    return f"({form.format(*(random_term(draw, depth - 1) for _ in range(form.count('{}'))))})"


@on(*EVERYWHERE)
@pytest.mark.parametrize("seed", range(6))
def test_random_steps(device, seed):
    draw = random.Random(seed)
    a, b, y = (random_term(draw, depth) for depth in (2, draw.randrange(3), 1))
    source = f"lambda xp, a, b, t, c, w, x, k: ((xp.tanh({a}), {b} / 2, t + 1), {y} + a)"
    print(source)
    step = eval(source)
    shape = draw.choice([(3, 136), (130, 2), (2, 3), (4, 33)])
    count, reverse = draw.choice([2, 5, 9, 34]), draw.random() < 0.5

    def program(xp, scan, a, b, c, w, x, k):
        (last, _, _), ys = scan(
            lambda state, row: step(xp, *state, c, w, *row), (a, b, 0), (x, k), 0, reverse
        )
        return last + xp.sum(b + c + w[0] + x[0] + k[0]), ys  # so that each has a gradient

    shapes = [shape] * 3 + [(3, *shape), (count, *shape), (count,)]
    with uncompiled():
        assert_same_gradients(*both(program), variables(device, *shapes, dtype=torch.float64), 1e-9)
