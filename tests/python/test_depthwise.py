"""Depthwise convolutions against PyTorch in float64, and their plans."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

import warpfuse as wf
from emulator import emulated, uncompiled
from gradient_checks import KERNELS, assert_near, assert_same_gradients, on, steps_of, variables

both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def laid_out(shape, last):
    return (shape[0], *shape[2:], shape[1]) if last else shape


def pair_of(name, last, **options):
    """Our function and PyTorch's, on arrays of the same shapes."""

    def theirs(x, *operands):
        y = getattr(functional, name)(x.movedim(-1, 1) if last else x, *operands, **options)
        return y.movedim(1, -1) if last else y

    return partial(getattr(wf.nn, name), channels_last=last, **options), theirs


def check(device, dtype, last, x, weight, transposed=False, groups=None, **options):
    name = f"conv{'_transpose' * transposed}{len(x) - 2}d"
    inputs = variables(device, laid_out(x, last), weight, dtype=dtype)
    functions = pair_of(name, last, groups=groups or x[1], **options)
    assert_same_gradients(*functions, inputs, 1e-13 if dtype == torch.float64 else None)


def random_layer(draw):
    rank, groups = draw.choice([1, 2, 2, 3]), draw.choice([2, 3, 8, 12])
    multiplier = draw.choice([1, 1, 1, 2, 3, 8])

    def each(*choices):
        return [draw.choice(choices) for _ in range(rank)]

    taps = each(1, 2, 3, 4, 7) if rank > 1 else each(2, 4, 9, 37)
    stride, dilation = each(1, 1, 2, 3, 5), each(1, 1, 1, 2, 3, 16 if rank < 3 else 2)
    spans = [(k - 1) * d for k, d in zip(taps, dilation, strict=True)]
    padding = [draw.choice([0, span // 2, span + 1]) for span in spans]
    layer = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if draw.random() < 0.3:
        x, weight = draw.choice([(1, (groups, multiplier)), (multiplier, (groups * multiplier, 1))])
        layer |= {"transposed": True, "padding": [min(p, 1) for p in padding]}
        layer["output_padding"] = [draw.randrange(s) for s in stride]
        return layer | {"x": (2, groups * x, *each(3, 4, 8)), "weight": (*weight, *taps)}
    size = [draw.choice([span + 1, span + 6, (span + 16) // 8 * 8]) for span in spans]
    x = draw.choice([1, 3]), groups, *size
    return layer | {"x": x, "weight": (groups * multiplier, 1, *taps)}


@both_layouts
def test_the_definition_of_random_layers(last):
    torch.manual_seed(0)
    with uncompiled():
        for seed in range(25):
            check("cpu", torch.float64, last, **random_layer(random.Random(seed)))


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first, count = metafunc.config.option.first_seed, metafunc.config.option.programs
        metafunc.parametrize("seed", range(first, first + max(count // 8, 1)))


@on(*KERNELS)
def test_random_layers(device, seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32, torch.float64])
    check(device, dtype, seed % 2 == 1, **random_layer(draw))


@both_layouts
@on(*KERNELS)
def test_threads_of_large_tiles(device, last):
    check(device, torch.bfloat16, last, (4, 64, 23, 24), (64, 1, 3, 3), padding=1)


def causal(conv, axis, pads, x, weight, bias):
    """As models write it: with zeros before the input, or with the result's end cut off."""
    nn = wf.nn if isinstance(x, wf.Expr) else functional
    if not pads:
        y = conv(x, weight, bias)
        return nn.silu(y[:, :-3] if axis == 1 else y[..., :-3])
    if nn is functional:
        return nn.silu(conv(nn.pad(x, (0, 0, 3, 0) if axis == 1 else (3, 0)), weight, bias))
    return nn.silu(conv(wf.pad(x, [(3 * (i == axis), 0) for i in range(3)]), weight, bias))


def causal_pair(channels, last, pads):
    functions = pair_of("conv1d", last, groups=channels, padding=0 if pads else 3)
    return [partial(causal, f, 1 if last else 2, pads) for f in functions]


@pytest.mark.parametrize(("last", "pads"), [(False, False), (True, True)])
@on(*KERNELS)
def test_a_causal_layer(device, last, pads):
    ours, theirs = causal_pair(8, last, pads)
    inputs = variables(device, laid_out((3, 8, 40), last), (8, 1, 4), (8,))
    assert_same_gradients(wf.jit(ours), theirs, inputs)


@on(*KERNELS)
def test_slices_in_and_a_residual_out(device):
    def layer(conv, x, weight, residual):
        return conv(x[:, 1:, :, 2:10], weight) * 2 + residual

    ours, theirs = (partial(layer, f) for f in pair_of("conv2d", True, groups=8, padding=1))
    inputs = variables(device, (2, 6, 7, 12), (8, 1, 3, 3), (2, 5, 7, 8), dtype=torch.bfloat16)
    with torch.no_grad():
        assert_near(wf.jit(ours)(*inputs), theirs(*(x.double() for x in inputs)), 2**-7)


@both_layouts
@on(*KERNELS)
def test_a_nan_reaches_only_its_own_pixels_and_taps(device, last):
    ours, _ = pair_of("conv2d", last, groups=4, stride=2)
    x, weight = variables(device, (2, 4, 12, 12), (4, 1, 3, 3))
    cotangent = torch.ones(2, 4, 5, 5, device=device)
    with torch.no_grad():
        x[0, 0, -2, -2] = x[0, 1, -1, -1] = cotangent[1, 2, 2, 3] = torch.nan
    moved = [y.movedim(1, -1).contiguous() if last else y for y in (x, cotangent)]
    of_x, of_weight = torch.autograd.grad(ours(moved[0], weight), (x, weight), moved[1])
    reached = torch.zeros_like(x, dtype=torch.bool)
    reached[1, 2, 4:7, 6:9] = True
    assert torch.equal(of_x.isnan(), reached)
    assert of_weight.isnan().sum((1, 2, 3)).tolist() == [1, 0, 9, 0]


def blur(x, weight):
    return wf.nn.conv1d(x, weight, padding=1, groups=x.shape[1])


AROUND = {
    "two layers added": lambda x, w: blur(x, w)[..., 1:9] + blur(x * x, w)[..., 1:9],
    "a result used twice": lambda x, w: (lambda y: y[..., 2:] * y[..., :-2])(blur(x, w)),
    "a reduction": lambda x, w: wf.nn.softmax(blur(x, w)),
    "a reshape": lambda x, w: blur(x, w).reshape(2, 8, 4, 4) * x[0, 0, :4],
    "transposes": lambda x, w: wf.exp(blur(x.mT, wf.concat([w, w])).mT),
    "a product": lambda x, w: wf.tanh(blur(x, w).mT) @ x,
    "constants": lambda x, w: blur(x, wf.ones_like(w)) * blur(wf.ones_like(x), w),
    "a broadcast": lambda x, w: blur(wf.broadcast_to(x[:1, :1], x.shape), w),
    "a loop": lambda x, w: wf.iterate(lambda y: wf.tanh(blur(y, w)), x, 3),
    "records": lambda x, w: wf.scan(lambda y, _: (blur(y, w),) * 2, x, wf.arange(2))[1],
}


@pytest.mark.parametrize("name", AROUND)
def test_the_math_around_a_layer(name):
    """The reference evaluator takes each layer's definition."""

    @wf.jit
    def both_passes(x, weight):
        y, pull_back = wf.vjp(AROUND[name], x, weight)
        return y, *pull_back(y)

    torch.manual_seed(0)
    inputs = torch.randn(2, 8, 16), torch.randn(8, 1, 3)
    with uncompiled():
        expected = both_passes(*(x.double() for x in inputs))
    with emulated():
        for pair in zip(both_passes(*inputs), expected, strict=True):
            assert_near(*pair, 2e-5)


@on(*KERNELS)
def test_a_result_in_the_place_of_its_input(device):
    x, weight = torch.randn(2, 8, 600, device=device), torch.randn(8, 1, 3, device=device)
    expected = functional.conv1d(x.double(), weight.double(), padding=1, groups=8)
    assert_near(wf.jit(blur)(x, weight, out=x), expected, 2e-5)


def test_a_batch_in_chunks():
    def both_passes(x, weight):
        y, pull_back = wf.vjp(lambda x: wf.nn.max_pool1d(blur(x, weight), 3, 2), x)
        return pull_back(y)[0]

    x, weight = torch.randn(64, 8, 100), torch.randn(8, 1, 3)
    with uncompiled():
        found = wf.chunked(both_passes, memory_cap=2**18)(x, weight)
        assert_near(torch.as_tensor(found), wf.jit(both_passes)(x, weight), 1e-6)


def test_second_derivatives_of_a_transposed_layer():
    torch.manual_seed(0)
    inputs = variables("cpu", (2, 2, 4), (2, 2, 3), dtype=torch.float64)
    with uncompiled():
        conv = partial(wf.nn.conv_transpose1d, stride=2, groups=2)
        assert torch.autograd.gradgradcheck(conv, inputs, fast_mode=True)


def plan_of(function, *shapes):
    steps = steps_of(function, *(wf.spec(shape, wf.bfloat16) for shape in shapes))
    assert not any(step.spill_bytes for step in steps)
    return steps


@both_layouts
@pytest.mark.parametrize("stride", [1, 2])
def test_each_pass_moves_each_image_once(last, stride):
    conv, _ = pair_of("conv2d", last, groups=256, padding=1, stride=stride)
    x, y = (laid_out((64, 256, side, side), last) for side in (28, 28 // stride))
    images = 2 * (torch.Size(x).numel() + torch.Size(y).numel())

    def gradient(which):
        return lambda x, weight, flow: wf.vjp(conv, x, weight)[1](flow)[which]

    for function, third, count in [
        (lambda *operands: wf.nn.silu(conv(*operands)), (256,), 1),
        (gradient(0), y, 1),
        (gradient(1), y, 2),  # the second adds up the parts
    ]:
        steps = plan_of(function, x, (256, 1, 3, 3), third)
        assert (steps[0].family, len(steps)) == ("depthwise", count)
        assert images <= sum(step.bytes for step in steps) < 1.07 * images


@both_layouts
@pytest.mark.parametrize("pads", [False, True], ids=["sliced", "padded"])
def test_a_causal_layer_is_one_kernel(last, pads):
    (step,) = plan_of(causal_pair(4096, last, pads)[0], (8, 4096, 4096), (4096, 1, 4), (4096,))
    assert step.bytes < 1.001 * 4 * 8 * 4096 * 4096
    assert "pack_size = 1;" not in step.source


def test_offsets_past_32_bits():
    conv, _ = pair_of("conv1d", True, groups=4096)
    (step,) = plan_of(conv, (8, 1 << 17, 4096), (4096, 1, 2))
    assert "using Index = long long" in step.source
