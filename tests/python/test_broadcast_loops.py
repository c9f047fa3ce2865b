"""Loops whose steps read much that is the same for a row of blocks, as selective scans do."""

import pytest
import torch

import warpfuse as wf
from gradient_checks import KERNELS, assert_near, on, steps_of
from test_long_loops import skeletons
from test_scan import plain_scan


def selective(xp, a, h, row):
    x, dt, b, c = row
    h = xp.exp(dt[..., None] * a) * h + (dt * x)[..., None] * b[:, None]
    return h, xp.sum(h * c[:, None], -1)


def matrix_state(xp, bonus, s, row):
    """RWKV-6's, with a state of [batch, values, keys]."""
    v, w, k, r = row
    new = v[..., None] * k[:, None]
    return s * xp.exp(w)[:, None] + new, xp.sum((s + bonus * new) * r[:, None], -1)


def scanner(step, dtype, reverse=False):
    def program(a, h, *xs):
        def recording(h, row):
            h, y = step(wf, a, h, [wf.astype(x, wf.float32) for x in row])
            return h, wf.astype(y, dtype)

        return wf.scan(recording, h, xs, 1, reverse)

    return wf.jit(program)


def shapes_of(step, batch, count, channels, size):
    wide, narrow = (batch, count, channels), (batch, count, size)
    second = wide if step is selective else narrow
    return [(channels, size), (batch, channels, size)], [wide, second, narrow, narrow]


def check(device, step, sizes, dtype, reverse):
    fixed, streams = shapes_of(step, *sizes)
    a, h = -torch.rand(fixed[0]), torch.randn(fixed[1])
    xs = [torch.randn(shape).to(dtype) for shape in streams]
    xs[1] = xs[1].abs() * (1 if step is selective else -1)
    ours = scanner(step, getattr(wf, str(dtype).removeprefix("torch.")), reverse)
    arguments = [x.to(device) for x in (a, h, *xs)]
    assert skeletons(ours, *arguments) == ["run_broadcast"]
    last, ys = ours(*arguments)

    def plain(*to):
        rates, first, *rows = (x.to(*to) for x in (a, h, *xs))
        return plain_scan(lambda h, row: step(torch, rates, h, row), first, rows, 1, reverse)

    right_last, right = plain(torch.float64)
    # A GPU's exponential is biased, which adds up over a slow decay in any float32 loop.
    usual = (
        plain(device, torch.float32)[0].cpu() - right_last
    ).abs().max() / right_last.abs().max()
    assert_near(last.cpu(), right_last, max(2e-6, 1.5 * usual.item()))
    assert_near(ys.cpu(), right, max(torch.finfo(dtype).eps, 2e-6))


@on(*KERNELS)
@pytest.mark.parametrize(
    ("step", "sizes", "dtype", "reverse"),
    [
        (selective, (48, 141, 256, 16), torch.bfloat16, False),
        (selective, (110, 64, 150, 8), torch.float16, True),
        (selective, (9, 3, 60, 5), torch.float32, False),
        (matrix_state, (2, 70, 64, 48), torch.bfloat16, True),
    ],
)
def test_against_the_plain_loop(device, step, sizes, dtype, reverse):
    check(device, step, sizes, dtype, reverse)


@on(*KERNELS)
@pytest.mark.parametrize(("count", "reverse"), [(256, False), (263, True), (514, False)])
def test_with_few_blocks_two_warps_take_turns(device, count, reverse):
    sizes = (2, count, 256, 16)
    (kernel,) = steps_of(scanner(selective, wf.bfloat16), *specs_of(selective, *sizes))
    assert "legs = 2" in kernel.source
    check(device, selective, sizes, torch.bfloat16, reverse)


@on(*KERNELS)
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_a_step_gathers_by_an_index_that_a_row_has_in_common(device, index_type):
    def program(xp, scan, table, a, h, *xs):
        def step(h, row):
            token, *others = row
            return selective(xp, a, h, [table[token], *others])

        return scan(step, h, xs, 1)

    fixed, streams = shapes_of(selective, 9, 21, 60, 8)
    arrays = [torch.randn(7, 60), -torch.rand(fixed[0]), torch.randn(fixed[1])]
    arrays += [torch.randint(7, (9, 21), dtype=index_type), *map(torch.rand, streams[1:])]
    ours = wf.jit(lambda *xs: program(wf, wf.scan, *xs))
    arguments = [x.to(device) for x in arrays]
    assert skeletons(ours, *arguments) == ["run_broadcast"]
    wide = [x.double() if x.is_floating_point() else x for x in arrays]
    for found, right in zip(ours(*arguments), program(torch, plain_scan, *wide), strict=True):
        assert_near(found.cpu(), right, 2e-6)


def specs_of(step, *sizes, dtype=wf.bfloat16):
    fixed, streams = shapes_of(step, *sizes)
    return [*map(wf.spec, fixed), *(wf.spec(shape, dtype) for shape in streams)]


@pytest.mark.parametrize("target", ["a100", "h200", "rtx5090"])
@pytest.mark.parametrize(
    ("step", "sizes"), [(selective, (4, 4096, 4096, 16)), (matrix_state, (256, 4096, 64, 48))]
)
def test_it_is_one_kernel_that_does_not_spill(target, step, sizes):
    report = scanner(step, wf.bfloat16).explain(*specs_of(step, *sizes), target=target)
    (kernel,) = report.steps
    assert "run_broadcast" in kernel.source
    assert (kernel.spill_bytes, report.workspace_bytes) == (0, 0)


@pytest.mark.parametrize(("dtype", "is_fast"), [(wf.bfloat16, True), (wf.float32, False)])
def test_only_narrow_records_allow_the_fast_decay(dtype, is_fast):
    (kernel,) = steps_of(scanner(selective, dtype), *specs_of(selective, 4, 512, 4096, 16))
    assert ("fast_decay" in kernel.source) == is_fast


@on(*KERNELS)
def test_a_fast_decay_takes_any_rate(device):
    rates = torch.tensor([0, torch.finfo().min, -torch.inf, torch.nan, -80, 1], device=device)
    times = torch.tensor([0, 1, 0.5], device=device).diag()

    def program(xp, scan, rates, times):
        def step(h, row):
            h = xp.exp(row[0][:, None] * rates) * h
            return h, wf.astype(h, wf.bfloat16) if xp is wf else h.bfloat16()

        return scan(step, xp.ones_like(times[0][:, None] * rates), (times,))[1]

    found = wf.jit(lambda *arrays: program(wf, wf.scan, *arrays))(rates, times)
    torch.testing.assert_close(
        found, program(torch, plain_scan, rates, times), atol=0, rtol=2**-7, equal_nan=True
    )
