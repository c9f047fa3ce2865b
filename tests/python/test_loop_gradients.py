"""The gradients of long loops and of `checkpoint`: their values, and what they keep."""

from functools import partial

import pytest
import torch

import warpfuse as wf
from gradient_checks import EVERYWHERE, assert_near, assert_same_gradients, on, variables
from test_iterate import nested, wave
from test_scan import both, gated


def report_of(function, *shapes, dtype=wf.float32):
    return wf.jit(function).explain(*(wf.spec(shape, dtype) for shape in shapes), target="h200")


def traffic(report):
    return sum(step.bytes * step.runs for step in report.steps)


def damped(mixes, reverse):
    """Its state is too large to keep for each step, and its streams are small."""

    def program(xp, scan, u, rate, kicks):
        def step(u, row):
            near = xp.roll(u, 1, 0) if mixes else u
            return 0.9 * u + xp.sin(near * rate + row[0]) / 10, u[0] if mixes else row[0] * 2

        return scan(step, u, (kicks,), 0, reverse)

    return program


@on(*EVERYWHERE)
@pytest.mark.parametrize(
    ("count", "mixes", "reverse"),
    [(36, False, False), (37, False, True), (47, True, False), (40, True, True), (41, True, True)],
)
def test_steps_are_made_again_from_checkpoints(device, count, mixes, reverse):
    inputs = variables(device, 4000, 4000, count, dtype=torch.float64)
    assert_same_gradients(*both(damped(mixes, reverse)), inputs, 1e-10)


def test_a_second_derivative_passes_through_checkpoints():
    inputs = variables("cpu", 4000, 4000, 37, dtype=torch.float64)

    def curvature(function):
        flows = torch.autograd.grad(function(*inputs)[0].square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(flow.square().sum() for flow in flows), inputs)

    for pair in zip(*map(curvature, both(damped(True, False))), strict=True):
        assert_near(*pair, 1e-10)


def misfit(count):
    def loss(speed, wavelet, source):
        still, step = wf.zeros_like(speed), wave(wf, speed, wavelet, source, slice(0, 64))
        _, records = wf.iterate(step, (still, still), count, with_number=True, has_records=True)
        return wf.sum(records["trace"] ** 2)

    return loss


def test_a_wave_s_gradient_moves_under_four_times_the_forward_bytes():
    shapes, count = [(1024, 1024), (10_000,), (1024, 1024)], 10_000
    forward = report_of(waves(count), *shapes)
    whole = report_of(wf.value_and_grad(waves(count)), *shapes)
    assert traffic(whole) < 4 * traffic(forward)
    assert whole.workspace_bytes < 1.4e9
    assert sum(step.runs for step in whole.steps) < 4.2 * count
    heavy = [step for step in whole.steps if step.runs * step.bytes > traffic(forward) / 20]
    assert all("run_patch" in step.source and not step.spill_bytes for step in heavy)


def waves(count, xp=wf, iterate=wf.iterate):
    def loss(speed, wavelet, source):
        def step(state, number):
            before, u = state
            near = sum(xp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
            after = 2 * u - before + speed * (near - 4 * u) + source * wavelet[number]
            return (u, after), after[0, xp.arange(8) ** 2 // 2]

        still = xp.zeros_like(speed)
        traces = iterate(step, (still, still), count, with_number=True, has_records=True)[1]
        return xp.sum(traces**2)

    return loss


@on(*EVERYWHERE)
@pytest.mark.parametrize("count", [49, 53])
def test_the_forward_pass_writes_a_wave_s_checkpoints(device, count):
    def iterate(step, state, count, **_):
        records = []
        for number in range(count):
            state, record = step(state, number)
            records.append(record)
        return state, torch.stack(records)

    inputs = [torch.rand(shape).double() / 4 for shape in [(48, 64), count, (48, 64)]]
    value, found = wf.value_and_grad(waves(count), (0, 1))(*(x.to(device) for x in inputs))
    expected = waves(count, torch, iterate)(*(x.requires_grad_() for x in inputs))
    assert_near(value.cpu(), expected, 1e-12)
    for ours, theirs in zip(found, torch.autograd.grad(expected, inputs[:2]), strict=True):
        assert_near(ours.cpu(), theirs, 1e-12)


@pytest.mark.parametrize(("count", "reverse"), [(36, False), (37, True), (47, False), (47, True)])
def test_loops_that_write_their_checkpoints_give_the_same_values(count, reverse):
    def twice(function):
        def loss(u, rate, kicks):
            u, first = function(u, rate, kicks)
            u, second = function(u, rate, first)
            return (u * u).sum() + (second * second).sum(), (u, first)

        return loss

    inputs = variables("cpu", 4000, 4000, count, dtype=torch.float64)
    ours, theirs = map(twice, both(damped(True, reverse)))
    differentiated = wf.value_and_grad(ours, (0, 1, 2), has_aux=True)
    (value, aux), found = differentiated(*(x.detach() for x in inputs))
    right, right_aux = theirs(*inputs)
    expected = right, *right_aux, *torch.autograd.grad(right, inputs)
    for pair in zip((value, *aux, *found), expected, strict=True):
        assert_near(*pair, 1e-10)


def test_memory_grows_as_the_root_of_the_count():
    def workspace(count):
        shapes = (1024, 1024), (count,), (1024, 1024)
        return report_of(wf.grad(misfit(count), (0, 1)), *shapes).workspace_bytes

    assert workspace(10_000) < 1.4e9
    assert workspace(40_009) < 2.1 * workspace(10_000)


def test_a_linear_step_keeps_no_states():
    def heat(u):
        return wf.sum(wf.iterate(lambda u: (wf.roll(u, 1) + wf.roll(u, -1)) / 2, u, 10**5))

    assert report_of(wf.grad(heat), (1 << 20,)).workspace_bytes <= 3 * 4 << 20


def gated_in_float32(axis, reverse=False):
    def program(xp, scan, h, g, x):
        def step(h, row):
            h = xp.exp(-xp.abs(row[0] + xp.zeros_like(h))) * h + row[1]
            return h, wf.astype(h, x.dtype) if xp is wf else h

        return scan(step, h, (g, x), axis, reverse)

    return program


@on(*EVERYWHERE)
@pytest.mark.parametrize(
    ("count", "axis", "reverse"), [(80, 1, False), (70, 0, True), (64, 2, True), (67, 1, False)]
)
def test_an_elementwise_step_is_made_again_in_registers(device, count, axis, reverse):
    shape = [2, 4100]
    shape.insert(axis, count)
    inputs = [*variables(device, (2, 4100)), *variables(device, shape, shape, dtype=torch.bfloat16)]
    assert_same_gradients(*both(gated_in_float32(axis, reverse)), inputs, 2**-7)


@on(*EVERYWHERE)
def test_such_a_step_may_have_parameters_and_masks(device):
    resets = (torch.rand(40, 3, 1) < 0.1).to(device)

    def program(xp, scan, h, rate, x):
        def step(h, row):
            h = xp.tanh(xp.where(row[1], 0, h) * rate + row[0])
            return h, h * h

        return scan(step, h, (x, resets))

    inputs = variables(device, (3, 3000), (3000,), (40, 3, 3000), dtype=torch.float64)
    assert_same_gradients(*both(program), inputs, 1e-10)


@pytest.mark.parametrize(
    ("shape", "axis"), [((8, 4096, 2560), 1), ((4096, 8, 2560), 0), ((8, 2560, 4096), 2)]
)
def test_and_its_states_are_not_stored(shape, axis):
    def backward(h, g, x, cotangent):
        forward = partial(gated_in_float32(axis), wf, wf.scan, h)
        return wf.vjp(lambda g, x: forward(g, x)[1], g, x)[1](cotangent)

    specs = wf.spec((8, 2560)), *[wf.spec(shape, wf.bfloat16)] * 3
    report = wf.jit(backward).explain(*specs, target="h200")
    assert [(step.family, step.spill_bytes) for step in report.steps] == [("recurrence", 0)] * 2
    array_bytes = 2 * 8 * 4096 * 2560
    assert traffic(report) < 7.51 * array_bytes
    assert report.workspace_bytes < 0.26 * array_bytes


def test_a_recorded_state_is_not_made_again():
    def both_passes(h, g, x, cotangent):
        ys, pullback = wf.vjp(lambda g, x: gated(1)(wf, wf.scan, h, g, x)[1], g, x)
        return ys, pullback(cotangent)

    report = report_of(both_passes, (8, 2560), *[(8, 4096, 2560)] * 3, dtype=wf.bfloat16)
    assert [step.family for step in report.steps] == ["recurrence"] * 2
    assert traffic(report) < 8.01 * 2 * 8 * 4096 * 2560


@pytest.mark.parametrize(
    "row",
    [
        lambda x, n, own: x[n],
        lambda x, n, own: x[-1 - n],
        lambda x, n, own: x[2 * n + 1] - x[2 * n],
        lambda x, n, own: x[own],
    ],
)
def test_the_gradient_of_a_row_that_moves_with_the_steps_is_written_once(row):
    def total(count, x):
        def step(state, n):
            return wf.sin(state[0]) + row(x, n, state[1]), state[1] + 1

        return wf.sum(wf.iterate(step, (wf.zeros_like(x[0]), 3), count, with_number=True)[0])

    report = report_of(wf.grad(lambda x: total(2000, x)), (4000, 256))
    assert traffic(report) < 16 * 4 * 4000 * 256

    (x,) = variables("cpu", (12, 5))
    u = torch.zeros(5)
    for n in range(6):
        u = u.sin() + row(x, n, n + 3)
    assert_near(wf.grad(lambda x: total(6, x))(x), torch.autograd.grad(u.sum(), x)[0], 1e-5)


def test_pairs_are_not_carried():
    def pull(x, mass):
        return wf.sum(wf.iterate(lambda x: x + wf.sum(wf.sin(x[:, None] - x) * mass, 1), x, 4))

    assert report_of(wf.grad(pull, 1), (8192,), (8192,)).workspace_bytes < 8192**2


def test_a_state_with_no_cotangent_may_have_no_slope():
    def first(x):
        return wf.sum(wf.iterate(lambda s: (2 * s[0], wf.sqrt(s[1])), (x, x), 3)[0])

    assert wf.grad(first)(torch.zeros(2)).tolist() == [8, 8]


@on(*EVERYWHERE)
@pytest.mark.parametrize("count", [1, 2, 3, 41])
@pytest.mark.parametrize(
    "step",
    [
        lambda xp, a, b, x: ((xp.sqrt(a * a + x), b), a * b),
        lambda xp, a, b, x: ((xp.sin(b), xp.sqrt(b * b + x)), a),
    ],
    ids=["the last", "the last two"],
)
def test_values_that_nothing_uses_may_be_nan(device, step, count):
    def program(xp, scan, a, b, x):
        return scan(lambda s, row: step(xp, *s, row[0]), (a, b), (x,))[1] + a * b * x[0]

    a, b = variables(device, 4000, 4000, dtype=torch.float64)
    x = torch.full((count,), 0.01, dtype=torch.float64, device=device)
    x[-1] = -1e4
    assert_same_gradients(*both(program), [a, b, x.requires_grad_()], 1e-10)


def test_a_cotangent_that_changes_places_meets_no_nan():
    def first(x):
        return wf.iterate(lambda s: (wf.sqrt(s[1]), 2 * s[0]), (x[0], x[1]), 4)[0]

    assert_near(wf.grad(first)(torch.tensor([2.0, -1.0])), torch.tensor([0.25, 0]), 1e-6)


def test_nested_loops_have_a_gradient():
    gradient = wf.grad(lambda x: wf.sum(nested(wf.sin, 4, 3)(x)))
    (x,) = variables("cpu", 5)
    y = x
    for _ in range(3**4):
        y = y.sin()
    assert_near(gradient(x), torch.autograd.grad(y.sum(), x)[0], 1e-5)
    deep = wf.grad(lambda x: wf.sum(nested(wf.sin, 8, 4)(x)))
    assert len(report_of(deep, (8,)).steps) < 2000


def layers(xp, wrap):
    def layer(x, up, down):
        return x + xp.tanh(x @ up) @ down / 8

    def model(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = wrap(layer)(x, up, down=down)
        return x

    return model


@on(*EVERYWHERE)
def test_checkpoints_change_no_gradient(device):
    inputs = variables(device, (9, 16), *[(16, 40), (40, 16)] * 2)
    assert_same_gradients(wf.jit(layers(wf, wf.checkpoint)), layers(torch, lambda f: f), inputs)


def test_a_checkpoint_keeps_only_its_arguments():
    shapes = (16384, 256), *[(256, 4096), (4096, 256)] * 8

    def workspace(wrap):
        gradient = wf.grad(lambda *a: wf.sum(layers(wf, wrap)(*a) ** 2), range(len(shapes)))
        return report_of(gradient, *shapes, dtype=wf.bfloat16).workspace_bytes

    hidden = 2 * 16384 * 4096
    assert workspace(lambda f: f) > 8 * hidden
    assert workspace(wf.checkpoint) < 4 * hidden


@on(*EVERYWHERE)
def test_a_checkpoint_sees_its_own_mask_and_what_it_closes_over(device):
    @wf.jit
    def thinned(x, scale):
        return wf.checkpoint(lambda x, share: {"y": wf.nn.dropout(x * scale, share)})(x, 0.5)["y"]

    x, scale = (torch.ones(2000, device=device, requires_grad=True) for _ in range(2))
    y = thinned(x, scale)
    assert 900 < y.count_nonzero() < 1100
    assert all(torch.equal(flow, y) for flow in torch.autograd.grad(y.sum(), (x, scale)))


def written_out(q, k, v, mask):
    return wf.nn.softmax(wf.where(mask, q @ k.mT / 8, -wf.inf)) @ v


def one_step(function):
    return lambda q, *rest: wf.iterate(lambda q: function(q, *rest), q, 1)


def mask_in_the_state(function):
    def attend(q, k, v, mask):
        def step(state):
            return state[0], function(q, k, v, state[0])

        return wf.iterate(step, (mask, q), 2)[1]

    return attend


@pytest.mark.parametrize("wrap", [wf.checkpoint, one_step, mask_in_the_state])
@pytest.mark.parametrize("attend", [written_out, lambda *a: wf.attention(*a[:3], mask=a[3])])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_keeps_its_mask(wrap, attend, is_causal):
    def ours(q, k, v):
        return wrap(attend)(
            q, k, v, wf.arange(128)[:, None] >= wf.arange(128) if is_causal else mask
        )

    torch.manual_seed(0)
    mask = torch.ones(128, 128).tril().bool() if is_causal else torch.rand(128, 128) > 0.5
    inputs = variables("cpu", *[(1, 2, 128, 64)] * 3, dtype=torch.bfloat16)
    reference = partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=mask)
    assert_same_gradients(wf.jit(ours), reference, inputs)


def test_a_checkpoint_stores_no_scores_and_no_mask():
    @wf.checkpoint
    def layer(q):
        return written_out(q, q, q, wf.arange(8192)[:, None] >= wf.arange(8192))

    gradient = wf.grad(lambda q: wf.sum(layer(layer(q)) ** 2))
    assert report_of(gradient, (1, 2, 8192, 64), dtype=wf.bfloat16).workspace_bytes < 8192**2 / 2


@pytest.mark.parametrize("wrap", [wf.checkpoint, one_step])
def test_a_value_that_leaves_by_a_side_door_is_refused(wrap):
    def total(x):
        seen = []
        wrap(lambda x: seen.append(wf.sum(x * x)) or x)(x)
        return seen[0]

    with pytest.raises(wf.Error, match="from inside a loop's step or a checkpoint"):
        wf.jit(total)(torch.ones(3))


@pytest.mark.parametrize(
    "cubed",
    [lambda p: wf.iterate(lambda s: s * 1.1, p, 3), lambda p: wf.checkpoint(lambda: p * 1.1**3)()],
)
def test_a_plain_gradient_has_every_digit_beside_a_float64(cubed):
    slopes = wf.jit(lambda one: wf.grad(lambda p: wf.sum(cubed(p)))(wf.arange(4) / 3) * one)
    assert slopes(torch.ones((), dtype=torch.float64)).tolist() == pytest.approx([1.331] * 4, 1e-14)
