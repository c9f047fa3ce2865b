"""The convolutions and their transposes against PyTorch in float64, and their plans."""

import math
import random
import re
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing._internal.common_methods_invocations import op_db

import warpfuse as wf
from emulator import uncompiled
from gradient_checks import EVERYWHERE, KERNELS, assert_near, assert_same_gradients, on, variables

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
emulate_as = pytest.mark.emulate_as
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


@pytest.mark.both_paths
@emulate_as("rtx3090", seeds=range(6, 9))
@pytest.mark.parametrize("seeds", [range(6), range(6, 9)], ids=["some", "more"])
@pytest.mark.usefixtures("no_compiling")
@on(*KERNELS)
def test_random_layers_in_16_bits(device, seeds):
    for seed in seeds:
        draw = random.Random(seed)
        layer = random_layer(draw, [3, 8, 20, 64, 72])
        print(layer)
        check(device, draw.choice([torch.bfloat16, torch.float16]), seed % 2 == 0, **layer)


CONVOLUTIONS = [op for op in op_db if re.fullmatch(r"nn.functional.conv(_transpose)?\dd", op.name)]


@pytest.mark.parametrize("op", CONVOLUTIONS, ids=lambda op: op.name)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_pytorchs_samples(op, dtype, device, no_compiling):
    torch.manual_seed(0)
    for sample in op.sample_inputs(device, dtype, requires_grad=True):
        given = [x for x in (sample.input, *sample.args) if x is not None]
        functions = getattr(wf.nn, op.name.rpartition(".")[2]), op.op
        assert_same_gradients(*(partial(f, **sample.kwargs) for f in functions), given)


LAYERS = {
    "3x3": ((2, 72, 6, 8), (24, 72, 3, 3), {"padding": 1}),
    "1x1": ((2, 16, 8, 8), (16, 16, 1, 1), {}),
    "stem": ((2, 3, 13, 16), (8, 3, 5, 5), {"stride": 2, "padding": 2}),
    "depthwise": ((2, 8, 9, 16), (8, 1, 3, 3), {"padding": 1, "stride": (2, 1), "groups": 8}),
    "chunks": ((1, 16, 8, 8), (16, 8, 2, 3), {"dilation": 2, "groups": 2, "chunk_size": 12}),
    "few filters": ((7, 64, 16, 12), (1, 64, 3, 2), {}),
    "many tiles": ((8, 40, 14, 14), (136, 40, 2, 2), {"padding": "same"}),
}


@both_layouts
@pytest.mark.both_paths
@emulate_as("a100", layer="many tiles")
@pytest.mark.parametrize("layer", LAYERS)
@on(*KERNELS)
def test_kernels(device, layer, last):
    x, weight, options = LAYERS[layer]
    check(device, torch.bfloat16, last, x, weight, **options)


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((1, 40, 1, 300), (16, 40, 1, 2), {"dilation": (1, 255), "padding": (0, 128)}),
        ((1, 40, 1, 300), (16, 40, 1, 2), {"dilation": (1, 256), "padding": (0, 129)}),
        ((1, 40, 2, 2, 40), (16, 40, 1, 2, 2), {"dilation": (1, 1, 31), "padding": (0, 15, 16)}),
        ((1, 40, 40), (16, 40, 2), {"stride": 8}),
        ((1, 40, 40), (16, 40, 2), {"stride": 9}),
    ],
)
@pytest.mark.usefixtures("no_compiling")
@on(*KERNELS)
def test_on_either_side_of_a_tensor_maps_limits(device, x, weight, options):
    check(device, torch.bfloat16, True, x, weight, **options)


@pytest.mark.both_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.usefixtures("no_compiling")
@on(*EVERYWHERE)
def test_a_nan_reaches_only_what_it_does_in_pytorch(device, dtype):
    def passes(conv, x, weight, cotangent):
        y = conv(x, weight, stride=(2, 3), padding=1, dilation=(1, 2), groups=2)
        return y, *torch.autograd.grad(y, (x, weight), cotangent)

    x, weight, cotangent = variables(
        device, (2, 80, 9, 13), (48, 40, 3, 2), (2, 48, 5, 5), dtype=dtype
    )
    x.data[1, 40, 0, 1] = cotangent.data[0, 24, 2, 2] = torch.nan
    wide = (t.detach().cpu().double().requires_grad_() for t in (x, weight, cotangent))
    expected = passes(functional.conv2d, *wide)
    for found, right in zip(passes(wf.nn.conv2d, x, weight, cotangent), expected, strict=True):
        assert right.isnan().any()
        assert torch.equal(found.isnan().cpu(), right.isnan())


def block(lib, x, first, second, bias, **options):
    hidden = lib.silu(lib.conv2d(x, first, bias, **options))
    return lib.relu(lib.conv2d(hidden, second, bias, **options) + x)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.usefixtures("no_compiling")
@on(*KERNELS)
def test_a_residual_block_with_channels_first(device, groups):
    weight = (64, 64 // groups, 3, 3)
    x, *weights, bias = variables(device, (3, 64, 6, 6), weight, weight, (64,), dtype=torch.float16)
    inputs = [t.detach() for t in (x, *(w / 16 for w in weights), bias)]
    found = wf.jit(partial(block, wf.nn, padding=1, groups=groups))(*inputs)
    expected = block(functional, *(t.double() for t in inputs), padding=1, groups=groups)
    assert_near(found, expected, 2**-9)


@pytest.mark.parametrize("axis", [-1, (0, 1, 2)], ids=["each pixel", "each channel"])
@pytest.mark.usefixtures("no_compiling")
@on(*KERNELS)
def test_statistics_join_the_product(device, axis):
    @wf.jit
    def squares(x, weight):
        return wf.sum(wf.nn.conv2d(x, weight, padding=1, channels_last=True) ** 2, axis)

    inputs = [
        t.detach() for t in variables(device, (9, 7, 7, 40), (72, 40, 3, 3), dtype=torch.half)
    ]
    inputs[1] /= 16
    y = reference(*(t.double() for t in inputs), padding=1, channels_last=True)
    assert_near(squares(*inputs), (y**2).sum(axis), 2**-9)
    specs = wf.spec((256, 28, 28, 128), wf.bfloat16), wf.spec((128, 128, 3, 3), wf.bfloat16)
    _, product, merge = squares.explain(*specs, target="h200").steps
    assert {"convolution", "sum"} <= set(product.operations)
    assert merge.operations == ["merge partial totals"]
    assert not product.spill_bytes


def normalized(x, weight, bias, channels_last):
    """A batch norm in training."""
    y = wf.nn.conv2d(x, weight, bias, padding=1, channels_last=channels_last)
    axes = (0, 1, 2) if channels_last else (0, 2, 3)
    return (y - wf.mean(y, axes, keepdims=True)) / wf.sqrt(wf.var(y, axes, keepdims=True))


@pytest.mark.usefixtures("no_compiling")
@both_layouts
@pytest.mark.both_paths
@emulate_as("a100", last=True)
@on(*KERNELS)
def test_a_batch_norm_of_the_result(device, last):
    shapes = laid_out((13, 24, 17, 17), last), (72, 24, 1, 3), (72,)
    inputs = [t.detach() for t in variables(device, *shapes, dtype=torch.half)]
    y = reference(*(t.double() for t in inputs), padding=1, channels_last=last)
    axes = (0, 1, 2) if last else (0, 2, 3)
    expected = (y - y.mean(axes, True)) / y.std(axes, correction=0, keepdim=True)
    assert_near(wf.jit(partial(normalized, channels_last=last))(*inputs), expected, 2**-9)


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


@pytest.mark.usefixtures("no_compiling")
@on("cpu", "cuda")
def test_second_derivatives_in_16_bits(device):
    def penalty(conv, x, weight):
        y = conv(x, weight, stride=2, padding=1)
        return torch.autograd.grad((y * y).sum() / 64, (x, weight), create_graph=True)

    inputs = variables(device, (2, 8, 6, 6), (8, 8, 3, 3), dtype=torch.float16)
    ours, theirs = (partial(penalty, conv) for conv in (wf.nn.conv2d, functional.conv2d))
    assert_same_gradients(ours, theirs, inputs, 2**-8)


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


def plan(function, last, x, weight, dtype=wf.bfloat16, target="h100"):
    shapes = laid_out(x, last, len(weight) - 2), weight, weight[:1]
    report = wf.jit(function).explain(*(wf.spec(shape, dtype) for shape in shapes), target=target)
    assert not any(step.spill_bytes for step in report.steps)
    return report


@pytest.mark.parametrize(
    ("weight", "last", "families"),
    [
        ((128, 64, 3, 3), True, ["map", "matmul"]),  # the weights
        ((128, 64, 3, 3), False, ["map", "map", "matmul"]),  # and the input, transposed
        ((128, 32, 3, 3), True, ["map", "map", "matmul"]),  # or its groups, padded
        ((128, 64, 1, 1), True, ["matmul"]),
        ((128, 64, 1, 1), False, ["matmul"]),
        ((64, 1, 7, 7), True, ["map", "depthwise"]),  # the weights
        ((64, 1, 7, 7), False, ["depthwise"]),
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


def both_passes(conv, *operands):
    y, pull_back = wf.vjp(conv, *operands)
    return y, pull_back(y)


@pytest.mark.parametrize(
    ("x", "target"),
    [
        ((256, 128, 28, 28), "h200"),
        ((64, 512, 14, 14), "h200"),
        ((4, 64, 32, 32, 32), "h200"),
        ((16, 256, 3000), "h200"),
        ((256, 128, 28, 28), "a100"),
        ((4, 64, 32, 32, 32), "rtx5090"),
    ],
)
def test_no_pass_stores_patches_in_16_bits(x, target):
    weight = (x[1], x[1], *[3] * (len(x) - 2))
    conv = partial(getattr(wf.nn, name_of(len(x) - 2, {})), padding=1, channels_last=True)
    report = plan(partial(both_passes, conv), True, x, weight, target=target)
    products = [step for step in report.steps if step.family == "matmul"]
    assert len(products) == 3
    assert all(step.flops >= 2 * math.prod(x) * math.prod(weight[1:]) for step in products)
    assert report.workspace_bytes < 20 << 20  # copies of the weights, and split-K's partial sums


def test_weights_with_their_channels_last_are_read_where_they_lie():
    def layer(x, weight):
        return wf.nn.conv2d(x, wf.moveaxis(weight, -1, 1), padding=1, channels_last=True)

    specs = (wf.spec(shape, wf.bfloat16) for shape in ((64, 14, 14, 512), (512, 3, 3, 512)))
    (step,) = wf.jit(layer).explain(*specs, target="h200").steps
    assert step.bytes == 2 * 512 * (2 * 64 * 14 * 14 + 9 * 512)


@pytest.mark.parametrize(("side", "pack"), [(28, 8), (14, 4)])
def test_channels_first_layers_transpose_only_the_first_input(side, pack):
    def layers(x, weight, bias):
        return block(wf.nn, x, weight, weight, bias, padding=1)

    report = plan(layers, False, (256, 128, side, side), (128, 128, 3, 3))
    assert [step.family for step in report.steps] == ["map", "map", "matmul", "matmul"]
    assert f"pack_size = {pack};" in report.steps[-1].source


@both_layouts
@pytest.mark.parametrize("x", [(256, 128, 28, 28), (64, 512, 14, 14)])
def test_a_batch_norms_statistics_take_no_pass(x, last):
    report = plan(partial(normalized, channels_last=last), last, x, (x[1], x[1], 3, 3))
    product, merge, norm = report.steps[-3:]
    assert {"convolution", "sum", "squared_deviations"} <= set(product.operations)
    assert merge.operations == ["merge partial totals"]
    assert norm.family == "map"


@pytest.mark.parametrize(("taps", "products"), [(2, 1), (3, 4), (4, 1)])
def test_phases_with_the_same_taps_share_a_product(taps, products):
    conv = partial(wf.nn.conv_transpose2d, stride=2, channels_last=True)
    report = plan(conv, True, (64, 128, 32, 32), (128, 128, taps, taps))
    assert sum(step.family != "map" for step in report.steps) == products


@both_layouts
@pytest.mark.parametrize(
    "x", [(256, 64, 56, 56), (1, 64, 1024, 1024), (1, 64, 3, 300_000), (1, 64, 3_000_000)]
)
def test_no_pass_holds_all_the_stored_patches(x, last):
    """They would take 0.9 GiB or more. No implicit product takes such narrow groups."""
    rank = len(x) - 2
    conv = partial(getattr(wf.nn, name_of(rank, {})), padding=1, groups=8, channels_last=last)
    weight = (64, 8, *[3] * rank)
    forward, both = (plan(f, last, x, weight) for f in (conv, partial(both_passes, conv)))
    assert max(forward.workspace_bytes, both.workspace_bytes) < 1.3 * CHUNK_BYTES
    assert len(forward.steps) <= 2 + 4 * 6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_backward_pass_keeps_only_the_operands(dtype):
    inputs = variables("cpu", (2, 16, 8, 8), (16, 16, 3, 3), dtype=dtype)
    kept = wf.nn.conv2d.explain(*inputs, target="h100").kept
    assert [value.name for value in sorted(kept, key=lambda x: x.name)] == ["input 0", "input 1"]


@pytest.mark.parametrize(
    "conv", [wf.nn.conv2d, wf.nn.conv_transpose2d], ids=["plain", "transposed"]
)
def test_the_backward_pass_repeats_no_convolution(conv):
    inputs = variables("cpu", (2, 64, 8, 8), (64, 64, 3, 3), (64,), dtype=torch.bfloat16)
    report = wf.jit(lambda *x: wf.nn.silu(conv(*x))).explain(*inputs, target="h100")
    assert [step.family for step in report.backward.steps].count("matmul") == 2


def test_16_bits_in_chunks_of_the_batch(no_compiling):
    torch.manual_seed(0)
    x, weight = (
        t.detach() for t in variables("cpu", (60, 8, 5, 5), (4, 8, 3, 3), dtype=torch.half)
    )
    found = wf.chunked(lambda x, w: wf.nn.conv2d(x, w, padding=1), memory_cap=1 << 16)(x, weight)
    assert_near(found, functional.conv2d(x.double(), weight.double(), padding=1), 2**-9)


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


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(5)}, "2 or 3 axes"),
        ({"weight": torch.ones(6, 4, 3)}, "cannot take the 4 channels"),
        ({"bias": torch.ones(4)}, "does not match 6 output channels"),
        ({"groups": 3}, "4 input channels cannot be split into 3 groups"),
        ({"stride": (1, 1)}, "must be one integer, not"),
        ({"stride": 2, "output_padding": 2}, "less than the stride or the dilation"),
        ({"padding": 4}, "the result's length would be -1"),
    ],
)
def test_bad_arguments_of_a_transpose_are_named(change, message):
    arguments = {"input": torch.ones(2, 4, 5), "weight": torch.ones(4, 6, 3)} | change
    with pytest.raises(wf.Error, match=f"conv_transpose1d: .*{message}"):
        wf.nn.conv_transpose1d(**arguments)


def test_unlike_statistics_of_a_stored_result_compile():
    def layer(x, weight):
        y = wf.nn.conv2d(x, weight, stride=2, channels_last=True)
        return y, wf.var(y, (0, 1, 2)), wf.max(y, (0, 1, 2))

    specs = (wf.spec(shape, wf.float16) for shape in [(8, 7, 7, 96), (192, 96, 2, 2)])
    _, product, *_ = wf.jit(layer).explain(*specs, target="h200").steps
    assert product.family == "matmul" and "max" in product.operations
