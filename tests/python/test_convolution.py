"""nn.conv2d against PyTorch in float64, and its plans."""

import random
import re
from functools import partial

import pytest
import torch
from torch.nn import functional

import warpfuse as wf
from emulator import uncompiled
from gradient_checks import EVERYWHERE, KERNELS, assert_near, assert_same_gradients, on, variables

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
CHUNK_BYTES = 256 << 20


@pytest.fixture
def no_compiling():
    with uncompiled():
        yield


def laid_out(shape, last, rank=2):
    return (*shape[: -rank - 1], *shape[-rank:], shape[-rank - 1]) if last else shape


def name_of(rank, options):
    return f"conv{'_transpose' * ('output_padding' in options)}{rank}d"


def reference(x, weight, *bias, channels_last=False, chunk_size=None, **options):
    axis = 1 - weight.ndim
    conv = getattr(functional, name_of(weight.ndim - 2, options))
    y = conv(x.movedim(-1, axis) if channels_last else x, weight, *bias, **options)
    return y.movedim(axis, -1) if channels_last else y


def check(device, dtype, last, x, weight, tolerance=None, **options):
    """With an `output_padding`, it is a transposed convolution."""
    rank = len(weight) - 2
    outputs = weight[1] * options.get("groups", 1) if "output_padding" in options else weight[0]
    inputs = variables(device, laid_out(x, last, rank), weight, (outputs,), dtype=dtype)
    conv = getattr(wf.nn, name_of(rank, options))
    ours, theirs = (partial(f, channels_last=last, **options) for f in (conv, reference))
    assert_same_gradients(ours, theirs, inputs, tolerance)


def random_layer(draw, channels):
    rank, groups = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2, 3])
    inputs, outputs = draw.choice(channels), draw.choice(channels)

    def each(least, most):
        return [draw.randint(least, most) for _ in range(rank)]

    most = 3 if rank == 3 else 4
    taps, stride, dilation = each(1, most), each(1, most), each(1, 3)
    padding = draw.choice(["same", "valid", 1, each(0, 6)])
    spans = [(k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)]
    size = [span + draw.randint(0, 6) for span in spans]
    layer = {"weight": (groups * outputs, inputs, *taps)}
    if draw.random() < 0.3:
        size, padding = each(1, 5), [draw.randint(0, (span - 1) // 2) for span in spans]
        more = [draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
        layer = {"weight": (groups * inputs, outputs, *taps), "output_padding": more}
    return layer | {
        "x": (*draw.choice([(), (1,), (3,)]), groups * inputs, *size),
        "stride": 1 if padding == "same" else stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "chunk_size": draw.choice([None, 3 * rank**2, 20 * rank, 100]),
    }


@both_layouts
def test_random_layers(last, no_compiling):
    torch.manual_seed(0)
    for seed in range(50):
        layer = random_layer(random.Random(seed), [1, 2, 8])
        print(layer)
        check("cpu", torch.float64, last, tolerance=1e-13, **layer)


LAYERS = {
    "3x3": ((2, 16, 6, 8), (24, 16, 3, 3), {"padding": 1}),
    "1x1": ((2, 16, 8, 8), (16, 16, 1, 1), {}),
    "stem": ((2, 3, 13, 16), (8, 3, 5, 5), {"stride": 2, "padding": 2}),
    "depthwise": ((2, 8, 9, 16), (8, 1, 3, 3), {"padding": 1, "stride": (2, 1), "groups": 8}),
    "chunks": ((1, 16, 8, 8), (16, 8, 2, 3), {"dilation": 2, "groups": 2, "chunk_size": 12}),
}


@both_layouts
@pytest.mark.parametrize("layer", LAYERS)
@on(*KERNELS)
def test_kernels(device, layer, last):
    x, weight, options = LAYERS[layer]
    check(device, torch.bfloat16, last, x, weight, **options)


@both_layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@on("cuda")
def test_a_layer_of_several_default_chunks(device, dtype, last):
    check(device, dtype, last, (1, 32, 701, 699), (16, 32, 3, 3), padding=1)


@pytest.mark.parametrize("options", [{"chunk_size": 5}, {"groups": 2}], ids=str)
def test_second_derivatives(options, no_compiling):
    torch.manual_seed(0)
    weight = (2, 2 // options.get("groups", 1), 3, 2)
    inputs = variables("cpu", (1, 2, 5, 4), weight, (2,), dtype=torch.float64)
    conv = partial(wf.nn.conv2d, stride=(2, 1), padding=1, **options)
    assert torch.autograd.gradgradcheck(conv, inputs, fast_mode=True)


@on(*EVERYWHERE)
def test_two_layers_inside_grad(device):
    def loss(conv, x, first, second):
        return (conv(conv(x, first, padding="same") ** 2, second, stride=2) ** 2).sum()

    inputs = variables(device, (2, 8, 6, 6), (8, 8, 2, 2), (4, 8, 1, 1))
    ours = wf.jit(wf.grad(partial(loss, wf.nn.conv2d), argnums=(0, 1, 2)))
    wide = [x.double() for x in inputs]
    expected = torch.autograd.grad(loss(functional.conv2d, *wide), wide)
    for found, right in zip(ours(*(x.detach() for x in inputs)), expected, strict=True):
        assert_near(found, right, 2e-5)


def test_autocast(no_compiling):
    torch.manual_seed(0)
    inputs = variables("cpu", (2, 4, 5, 5), (3, 4, 3, 3), (3,))
    with torch.autocast("cpu", torch.bfloat16):
        assert wf.nn.conv2d(*inputs).dtype == torch.bfloat16
        assert_same_gradients(wf.nn.conv2d, functional.conv2d, inputs, 2**-6)


def test_an_empty_batch_has_zero_gradients(no_compiling):
    inputs = variables("cpu", (0, 4, 5, 5), (3, 4, 3, 3), (3,))
    y = wf.nn.conv2d(*inputs)
    assert y.shape == (0, 3, 3, 3)
    assert not any(g.any() for g in torch.autograd.grad(y.sum(), inputs))


def plan(function, last, x, weight):
    specs = (wf.spec(shape, wf.bfloat16) for shape in (laid_out(x, last), weight, weight[:1]))
    report = wf.jit(function).explain(*specs, target="h100")
    assert not any(step.spill_bytes for step in report.steps)
    return report


@pytest.mark.parametrize(
    ("weight", "last", "families"),
    [
        ((128, 64, 3, 3), True, ["map", "map", "matmul"]),  # the patches and the weights
        ((128, 64, 3, 3), False, ["map", "map", "map", "matmul"]),  # and the input, transposed
        ((128, 64, 1, 1), True, ["matmul"]),
        ((128, 64, 1, 1), False, ["matmul"]),
        ((64, 1, 7, 7), True, ["map", "reduce"]),  # the weights
        ((64, 1, 7, 7), False, ["reduce"]),
    ],
)
def test_the_bias_and_activation_take_no_step(weight, last, families):
    def layer(*operands):
        options = {"padding": "same", "groups": 64 // weight[1], "channels_last": last}
        return wf.nn.silu(wf.nn.conv2d(*operands, **options))

    report = plan(layer, last, (32, 64, 32, 32), weight)
    assert [step.family for step in report.steps] == families
    if "matmul" not in families or weight[2] == 1:
        assert report.workspace_bytes < 8192


def test_depthwise_lanes_follow_the_rows_of_channels_first_images():
    report = plan(partial(wf.nn.conv2d, groups=64), False, (8, 64, 34, 34), (64, 1, 3, 3))
    assert re.search(r"store_pack\(.*Aligned", report.steps[0].source)


@both_layouts
@pytest.mark.parametrize("x", [(256, 64, 56, 56), (1, 64, 1024, 1024), (1, 64, 3, 300_000)])
def test_no_pass_holds_all_the_patches(x, last):
    """They would take 0.9 GiB or more."""
    conv = partial(wf.nn.conv2d, padding=1, channels_last=last)

    def both_passes(*operands):
        y, pull_back = wf.vjp(conv, *operands)
        return y, pull_back(y)

    forward, both = (plan(f, last, x, (64, 64, 3, 3)) for f in (conv, both_passes))
    assert max(forward.workspace_bytes, both.workspace_bytes) < 1.3 * CHUNK_BYTES
    assert len(forward.steps) <= 2 + 4 * 6


def test_the_backward_pass_keeps_only_the_operands():
    inputs = variables("cpu", (2, 16, 8, 8), (16, 16, 3, 3))
    kept = wf.nn.conv2d.explain(*inputs, target="h100").kept
    assert [value.name for value in sorted(kept, key=lambda x: x.name)] == ["input 0", "input 1"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(4, 5)}, "3 or 4 axes"),
        ({"weight": torch.ones(6, 4, 0, 3)}, "at least one tap"),
        ({"weight": torch.ones(6, 3, 3, 3)}, "cannot take the 4 channels"),
        ({"bias": torch.ones(1)}, "does not match 6 output channels"),
        ({"groups": 4}, "6 output channels cannot be split into 4 groups"),
        ({"groups": 0}, "into 0 groups"),
        ({"stride": (1, 0)}, r"the stride \(1, 0\)"),
        ({"stride": (1, 1, 1)}, "one integer or two"),
        ({"padding": -1}, r"the padding \(-1, -1\)"),
        ({"padding": "full"}, "neither 'same' nor 'valid'"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"dilation": (1, 3)}, "spans 7 pixels, but the input's width is only 5"),
        ({"dilation": 2**62}, "the dilation"),
        ({"chunk_size": 0}, "not positive"),
        ({"input": torch.ones(4, 5, 5).int(), "weight": torch.ones(6, 4, 1, 1).int()}, "int32"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"input": torch.ones(2, 4, 5, 5), "weight": torch.ones(6, 4, 3, 3)} | change
    with pytest.raises(wf.Error, match=f"conv2d: .*{message}"):
        wf.nn.conv2d(**arguments)
