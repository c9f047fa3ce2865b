"""A loop that launches each step spends no launch on its counter or its records."""

import pytest
import torch

import warpfuse as wf
from gradient_checks import KERNELS, assert_near, on, steps_of
from test_linear_loops import plain_loop


def recurrent(xp, w):
    def step(h, x):
        h = xp.tanh(h @ w + x[0])
        return h, h

    return step


def read_twice(xp, w):
    def step(h, x):
        y = xp.tanh(h @ w + x[0])
        return xp.tanh(y @ w), y

    return step


def sliced(xp, w):
    def step(h, x):
        h = xp.tanh(h / 2 + x[0] @ w)
        return h, h

    return step


def normalized(xp, w):
    def step(h, x):
        h = h + x[0]
        peak = xp.sum(h * h, -1)
        return h / xp.sqrt(peak)[:, None], peak

    return step


def earlier_state(xp, w):
    return lambda h, x: (xp.roll(h, 1, 0) / 2 + xp.roll(h, -1, 1) / 4 + x[0], h)


def probed(xp, w):
    def step(h, x):
        h = xp.roll(h, 1, 0) / 2 + xp.roll(h, -1, 1) / 4 + x[0]
        return h, 2 * h[3, 1::5]

    return step


def probed_product(xp, w):
    def step(h, x):
        h = xp.tanh(h @ w + x[0])
        return h, h[:, 7]

    return step


def scattered(xp, w):
    def step(h, x):
        places = xp.arange(8) ** 2 // 2
        if xp is wf:
            h = h.at[2, places].add(x[0][0, :8])
        else:
            h = h.index_put((torch.tensor(2), places), x[0][0, :8], accumulate=True)
        return xp.roll(h, 1, 0) / 2 + h / 4, h[2, 3:9]

    return step


# The launches of each one's own work.
STEPS = {
    recurrent: 1,
    read_twice: 2,
    sliced: 1,
    normalized: 1,
    earlier_state: 1,
    probed: 1,
    probed_product: 1,
    scattered: 2,
}


def scanning(make, axis=0, reverse=False):
    return wf.jit(lambda h, w, xs: wf.scan(make(wf, w), h, (xs,), axis, reverse))


@pytest.mark.parametrize("target", ["h200", "a100"])
@pytest.mark.parametrize("make", STEPS)
def test_a_step_launches_only_its_own_work(make, target):
    dtype = wf.bfloat16 if make is not scattered else wf.float32
    specs = (wf.spec(shape, dtype) for shape in [(256, 1024), (1024, 1024), (1000, 256, 1024)])
    steps = scanning(make).explain(*specs, target=target).steps
    own = STEPS[make]
    if target == "a100":  # cuBLASLt may take a product, whose epilogue is then a launch
        own += sum(step.runs for step in steps if step.family == "library") // 1000
    assert sum(step.runs for step in steps) <= 1000 * own + 5
    assert not any(step.spill_bytes for step in steps)


@on(*KERNELS)
@pytest.mark.parametrize(("count", "axis", "reverse"), [(2, 0, False), (3, 1, True), (23, 0, True)])
@pytest.mark.parametrize("make", STEPS)
def test_counters_and_records_that_ride_are_right(device, make, count, axis, reverse):
    has_product = make in (recurrent, read_twice, sliced, probed_product)
    dtype = torch.float16 if has_product else torch.float32
    h, w, xs = torch.randn(136, 192), torch.randn(192, 192) / 32, torch.randn(count, 136, 192)
    arrays = [x.to(device, dtype) for x in (h, w, xs.movedim(0, axis))]
    kept = [x.clone() for x in arrays]
    found = scanning(make, axis, reverse)(*arrays)
    h, w, xs = (x.cpu().double() for x in arrays)
    for ours, theirs in zip(
        found, plain_loop(make(torch, w), h, (xs,), axis, reverse), strict=True
    ):
        assert_near(ours.cpu(), theirs, 8 * torch.finfo(dtype).eps)
    assert all(map(torch.equal, arrays, kept))


def counting(table, places):
    return wf.scan(lambda table, at: (table.at[at].add(1), None), table, places)[0]


@on(*KERNELS)
def test_a_state_is_scattered_into_where_it_lies(device):
    table, places = torch.randn(500, device=device), torch.randint(500, (20, 64), device=device)
    expected = table + torch.bincount(places.flatten(), minlength=500)
    assert_near(wf.jit(counting)(table, places), expected, 1e-6)
    steps = steps_of(counting, wf.spec(1 << 24), wf.spec((1000, 64), wf.int64))
    assert sum(step.runs * step.bytes for step in steps) < 2.1 * (4 << 24)


@on(*KERNELS)
def test_a_stencil_of_a_row_that_is_out_of_range_is_reported(device):
    @wf.jit
    def smoothed(rows, at):
        return wf.roll(rows[at], 1, 0) + wf.roll(rows[at], -1, 1) + rows[at]

    rows = torch.randn(5, 40, 66, device=device)
    (kernel,) = steps_of(smoothed, rows, torch.tensor(0, device=device))
    assert "run_patch" in kernel.source
    for at in 3, -1:
        expected = rows[at].roll(1, 0) + rows[at].roll(-1, 1) + rows[at]
        assert_near(smoothed(rows, torch.tensor(at, device=device)), expected, 1e-6)
    with pytest.raises(wf.Error, match="out of range"):
        smoothed(rows, torch.tensor(5, device=device))
        wf.synchronize()
