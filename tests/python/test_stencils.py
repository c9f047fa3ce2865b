"""Stencils against NumPy, alone and several steps in one pass."""

import numpy as np
import pytest
import torch

import warpfuse as wf
from gradient_checks import KERNELS, assert_same_gradients, on, variables
from lattices import lattice_step, star

MODES = ["constant", "wrap", "reflect", "symmetric", "edge"]


def padded_star(xp, mode, reach=1):
    fill = {"constant_values": 0.5} if mode == "constant" else {}
    return lambda u: star(xp.pad(u, reach, mode=mode, **fill), reach)


def assigned_star(u):
    u = 1 * u
    u[(slice(1, -1),) * u.ndim] = star(u)
    return u


def rolled_box(xp):
    def step(u):
        shifts = [(1, 1), (-1, 2), (0, -1), (-1, 0)]
        return sum(xp.roll(u, shift, (0, -1)) / (5 + i) for i, shift in enumerate(shifts)) + u / 4

    return step


def only_step(function, *arguments):
    (step,) = wf.jit(function).explain(*arguments, target="h100").steps
    return step


def is_stencil(step):
    return "taps(" in step.source


def check(device, make, *shapes, count=None, time_steps=1, dtype=torch.float32, tiled=True):
    """`make(xp, *other arrays)` gives the step. Iterated, it must not change by a bit."""
    u, *others = (torch.randn(shape).to(device, dtype) for shape in shapes)
    once = wf.jit(lambda u, *others: make(wf, *others)(u))
    assert is_stencil(only_step(once, u, *others)) == tiled
    expected = make(np, *(x.double().cpu().numpy() for x in others))(u.double().cpu().numpy())
    tolerance = 8 * torch.finfo(dtype).eps
    found = once(u, *others)
    np.testing.assert_allclose(found.double().cpu(), expected, rtol=tolerance, atol=tolerance)
    if count is None:
        return
    many = wf.jit(lambda u, *others: wf.iterate(make(wf, *others), u, count))
    assert many.explain(u, *others, target="h100").steps[0].time_steps >= time_steps
    for _ in range(count - 1):
        found = once(found, *others)
    assert torch.equal(many(u, *others), found)


@on(*KERNELS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(3100,), (23, 1030), (9, 35, 70)])
def test_every_edge(device, mode, shape):
    check(device, lambda xp: padded_star(xp, mode), shape, count=9, time_steps=2)


@on(*KERNELS)
@pytest.mark.parametrize("shape", [(28, 70, 392), (2, 3, 9, 40), (5, 2, 33)])
def test_interior_tiles_and_more_axes(device, shape):
    widths = [(0, 0)] * (len(shape) - 2) + [(1, 1)] * 2

    def blur(xp):
        def step(u):
            p = xp.pad(u, widths, mode="wrap")
            return (p[..., :-2, 1:-1] + p[..., 2:, 2:] - u) / 3

        return step

    check(device, blur, shape, count=3)


@on(*KERNELS)
@pytest.mark.parametrize(
    ("mode", "shape", "reach"),
    [("edge", (40, 64), 2), ("reflect", (30, 50), 3), ("constant", (11, 20, 64), 4)],
)
def test_longer_reaches(device, mode, shape, reach):
    check(device, lambda xp: padded_star(xp, mode, reach), shape, count=3)


@on(*KERNELS)
@pytest.mark.parametrize("shape", [(100,), (40, 67), (12, 31, 132)])
def test_fixed_edges_and_no_edges(device, shape):
    check(device, lambda xp: assigned_star, shape, count=7, time_steps=2)
    check(device, lambda xp: star, shape)


@on(*KERNELS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(19, 77), (7, 9, 64)])
def test_corners_and_other_types(device, dtype, shape):
    check(device, rolled_box, shape, count=4, time_steps=2, dtype=dtype)


@on(*KERNELS)
@pytest.mark.parametrize(
    ("mode", "width", "time_steps"),
    [("constant", 50, 2), ("wrap", 52, 2), ("wrap", 50, 1), ("reflect", 52, 1)],
)
def test_coefficients_that_vary_past_the_edges(device, mode, width, time_steps):
    def make(xp, field, column):
        return lambda u: padded_star(xp, mode)(u) * field / 3 + column

    check(device, make, (20, width), (20, width), (20, 1), count=5, time_steps=time_steps)


@on(*KERNELS)
def test_two_fields_with_other_edges_and_fluxes(device):
    def make(xp, k):
        def step(u):
            p, c = xp.pad(u, 1, mode="edge"), xp.pad(k, 1, mode="wrap")
            flux = (c[1:, 1:-1] + c[:-1, 1:-1]) * (p[1:, 1:-1] - p[:-1, 1:-1]) / 8
            return u + flux[1:] - flux[:-1] + xp.roll(u, 1, 1) / 2

        return step

    check(device, make, (17, 45), (17, 45), count=2)


@on(*KERNELS)
@pytest.mark.parametrize("mode", MODES)
def test_rows_too_short_for_tiles(device, mode):
    check(device, lambda xp: padded_star(xp, mode, 2), (6, 3, 5), tiled=False)


@on(*KERNELS)
def test_views_several_results_and_writing_in_place(device):
    step = padded_star(wf, "reflect")
    x = torch.randn(3, 30, 50, device=device)
    both = wf.jit(lambda x: (step(x[1]), x[1] * x[2]))
    assert is_stencil(only_step(both, x[..., 1:]))
    for view in x[..., 1:], x[:, ::2], x.mT:
        expected = padded_star(np, "reflect")(view[1].cpu().numpy())
        np.testing.assert_allclose(both(view)[0].cpu(), expected, atol=1e-6)
    u = x[0]
    expected = wf.jit(step)(u)
    assert torch.equal(wf.jit(step)(u, out=u), expected)


@on(*KERNELS)
def test_gradients(device):
    assert_same_gradients(wf.jit(assigned_star), assigned_star, variables(device, (12, 40)))


@pytest.mark.parametrize("step", [assigned_star, *(padded_star(wf, mode) for mode in MODES[:3])])
def test_a_large_grid_is_read_once_for_several_steps(step):
    u = wf.spec((512, 512, 512))
    steps = wf.jit(lambda u: wf.iterate(step, u, 25)).explain(u, target="h100").steps
    assert sum(each.runs * each.time_steps for each in steps) == 25
    assert sum(each.runs for each in steps) < 10
    assert all(each.bytes == 8 * 512**3 and each.spill_bytes == 0 for each in steps)


@on(*KERNELS)
def test_a_lattice_is_one_kernel(device):
    f, solid = 1 + torch.rand(19, 5, 6, 34) / 9, torch.rand(5, 6, 34) < 0.2
    step = only_step(lambda *x: lattice_step(wf, *x), f, solid)
    assert step.bytes == 8 * f.numel() + solid.numel()
    assert step.spill_bytes == 0
    expected = lattice_step(torch, f.double(), solid).float()
    f, ours = f.to(device), wf.jit(lambda *x: lattice_step(wf, *x))
    torch.testing.assert_close(ours(f, solid.to(device)).cpu(), expected)
    torch.testing.assert_close(ours(f, solid.to(device), out=f).cpu(), expected)


@pytest.mark.gpu
def test_a_grid_past_2_to_the_31():
    u = torch.randn(2100, 1024, 1024, device="cuda", dtype=torch.bfloat16)
    twice = wf.jit(lambda u: wf.iterate(padded_star(wf, "constant"), u, 2))
    assert torch.equal(twice(u)[-4:], twice(u[-8:])[-4:])


@on(*KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_fill_that_is_known_only_at_run_time(device, dtype, in_memory):
    def step(u, fill):
        return star(wf.pad(u, 1, constant_values=fill))

    u = torch.randn(20, 64).to(device, dtype)
    fill = torch.tensor(0.3).to(u) if in_memory else 0.3
    many = wf.jit(lambda u, fill: wf.iterate(lambda u: step(u, fill), u, 2))
    assert only_step(many, u, fill).time_steps == 2
    once = wf.jit(step)(u, fill)
    torch.testing.assert_close(
        once,
        star(torch.nn.functional.pad(u.double(), [1] * 4, value=0.3)).to(u),
        atol=0.01,
        rtol=0.01,
    )
    assert torch.equal(many(u, fill), wf.jit(step)(once, fill))


@on(*KERNELS)
def test_fused_steps_inside_another_loop(device):
    def eight(u):
        return wf.iterate(lambda u: (wf.roll(u, 1, 0) + u) / 2 + 1, u, 8)

    assert wf.iterate(eight, torch.zeros(40, 64, device=device), 10).eq(80).all()


@pytest.mark.parametrize("count", range(2, 8))
def test_the_last_pass_takes_all_the_steps_that_are_left(count):
    def step(u):
        p = wf.pad(u, [(3, 3), (1, 1), (0, 0)], mode="wrap")
        return u + p[:-6, :-2] + p[6:, 2:]

    solve = wf.jit(lambda u: wf.iterate(step, u, count))
    steps = solve.explain(wf.spec((128, 128, 128)), target="a100").steps
    assert sum(each.runs * each.time_steps for each in steps) == count


@on(*KERNELS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 28, 28), torch.bfloat16), ((2, 70, 24), torch.float32)]
)
def test_small_images_leave_few_threads_idle(device, shape, dtype):
    def blur(xp):
        def step(u):
            p = xp.pad(u, [(0, 0), (1, 1), (1, 1)])
            return (p[:, :-2, 1:-1] + p[:, 2:, 2:] + p[:, 1:-1, :-2]) / 4

        return step

    check(device, blur, shape, dtype=dtype)
    step = only_step(blur(wf), torch.empty(shape, dtype=dtype))
    assert step.blocks * step.threads * 16 * 4 < 4 * np.prod(shape) * dtype.itemsize


@on(*KERNELS)
@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        ((3, 28, 28), "constant"),
        ((2, 57, 57), "reflect"),
        ((2, 19, 22), "wrap"),
        ((9, 131), "edge"),
    ],
)
def test_ragged_rows_of_narrow_floats_take_shorter_packs(device, shape, mode):
    def blur(xp):
        def step(u):
            p = xp.pad(u, [(0, 0)] * (u.ndim - 2) + [(1, 1), (1, 1)], mode=mode)
            return (p[..., :-2, 1:-1] + p[..., 2:, 2:] + p[..., 1:-1, :-2]) / 4

        return step

    check(device, blur, shape, dtype=torch.bfloat16)
    source = only_step(blur(wf), torch.empty(shape, dtype=torch.bfloat16)).source
    assert ("pack_size = 4" in source) == (len(shape) > 2)
    assert ("aligned = true" in source) == (shape[-1] == 28)
