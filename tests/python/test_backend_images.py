"""Convolutions' layouts, norms, pooling and upsampling, through the `torch.compile` back end."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import warpfuse as wf
import warpfuse.torch
from backend_checks import assert_agrees, compiled, fresh, leaves, with_gradients  # noqa: F401
from emulator import emulated, uncompiled

pytestmark = pytest.mark.usefixtures("fresh")
CONVOLUTIONS = ["aten.convolution.default", "aten.convolution_backward.default"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.middle = nn.Sequential(nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, padding=1, groups=8))
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.ConvTranspose2d(16, 4, 3))

    def forward(self, x):
        x = self.down(x)
        y = self.up(torch.cat([x, self.middle(x) + x], 1))
        return y, y[:, 1:], x.view(len(x), -1).cumsum(1), x.permute(0, 2, 3, 1).tanh()


NETWORKS = {
    "2-D": (Block, (2, 3, 8, 6)),
    "1-D": (
        lambda: nn.Sequential(nn.Conv1d(4, 6, 3), nn.GELU(), nn.Conv1d(6, 5, 3, 2)),
        (2, 4, 12),
    ),
    "3-D": (
        lambda: nn.Sequential(nn.Conv3d(2, 4, 2), nn.AvgPool3d(2), nn.Conv3d(4, 3, (1, 1, 2))),
        (2, 2, 5, 5, 7),
    ),
}


def step(function, network, x):
    results = function(x)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(y.float().sin().mean() for y in results)
    return [*results, *torch.autograd.grad(loss, [x, *network.parameters()])]


@pytest.fixture
def operands(monkeypatch):
    """What the compiled code hands to PyTorch's convolutions."""
    seen, call = [], torch._ops.OpOverload.__call__

    def watched(op, /, *args, **kwargs):
        if str(op) in CONVOLUTIONS:
            seen.extend(x for x in args if type(x) in (torch.Tensor, nn.Parameter))
        return call(op, *args, **kwargs)

    monkeypatch.setattr(torch._ops.OpOverload, "__call__", watched)
    return seen


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in NETWORKS), ("1-D", True)]
)
def test_convolutions_get_channels_last_and_no_bias(device, name, dynamic, operands):
    make, shape = NETWORKS[name]
    ours, (x,) = make().to(device), leaves(shape, device=device)
    theirs = copy.deepcopy(ours)
    with wf.torch.record() as recording, uncompiled():
        found = step(compiled(ours, dynamic=dynamic), ours, x)
    assert operands and all(y.ndim > 3 and y.movedim(1, -1).is_contiguous() for y in operands)
    assert sorted(recording.left_to_pytorch) == CONVOLUTIONS
    tolerance = dict.fromkeys(["rtol", "atol"], 1e-4 if device == "cpu" else 1e-2)  # TF32
    torch.testing.assert_close(found, step(theirs, theirs, x), check_stride=True, **tolerance)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)
    if name == "2-D":
        assert found[1].data_ptr() == found[0][:, 1:].data_ptr()


@pytest.mark.parametrize(("dtype", "groups"), [(torch.float64, 1), (torch.half, 2)])
def test_convolutions_that_would_lose_keep_their_layout(dtype, groups, operands):
    x, weight = torch.randn(2, 6, 5, 5, dtype=dtype), torch.randn(6, 6 // groups, 3, 3, dtype=dtype)
    compiled(lambda x: F.conv2d(x.relu(), weight, groups=groups))(x)
    assert operands and all(y.is_contiguous() for y in operands)


def test_a_result_with_restored_strides_may_be_changed_in_place(device):
    def function(x, weight):
        return F.conv2d(x, weight).permute(0, 2, 3, 1) * 2

    inputs = leaves((2, 3, 5, 6), (4, 3, 2, 2), device=device)
    found, expected = (f(*inputs).add_(1) for f in (compiled(function), function))
    torch.testing.assert_close(found, expected, check_stride=True, rtol=0.02, atol=0.02)


OURS = {
    "patches": (lambda: nn.Conv2d(3, 8, 4, 4), (2, 3, 9, 14), False),
    "patches, channels last": (lambda: nn.Conv2d(3, 5, (2, 3), (2, 3)), (2, 3, 4, 9), True),
    "tubes": (lambda: nn.Conv3d(3, 8, 2, 2), (1, 3, 4, 4, 6), False),
    "one by one": (lambda: nn.Conv2d(8, 16, 1), (2, 8, 3, 5), False),
    "squeezed": (lambda: nn.Conv2d(6, 3, 1), (2, 6, 1, 1), False),
    "one": (lambda: nn.Conv1d(8, 16, 1), (2, 8, 5), True),
    "filter": (lambda: nn.Conv1d(6, 6, 4, padding=3, groups=6), (2, 6, 11), True),
    "filter, dilated": (lambda: nn.Conv1d(6, 6, 3, 1, 5, 2, groups=6), (2, 6, 11), False),
}


@pytest.mark.parametrize("name", OURS)
def test_convolutions_that_are_products_or_shifts_cut_no_plan(device, name):
    make, shape, is_last = OURS[name]
    network = nn.Sequential(nn.Tanh(), make(), nn.SiLU()).to(device)
    x = torch.randn(shape, device=device)
    x = (x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x).requires_grad_()
    with wf.torch.record() as recording, uncompiled():
        found = step(compiled(network), network, x)
    assert not recording.left_to_pytorch
    tolerance = dict.fromkeys(["rtol", "atol"], 1e-5 if device == "cpu" else 1e-2)  # TF32
    torch.testing.assert_close(found, step(network, network, x), **tolerance)
    assert found[0].stride() == network(x).stride()


NORMS = {
    "batch": lambda: nn.BatchNorm2d(8),
    "batch, frozen": lambda: nn.BatchNorm2d(8).eval(),
    "batch, plain": lambda: nn.BatchNorm2d(8, affine=False),
    "group": lambda: nn.GroupNorm(2, 8),
}


@pytest.mark.parametrize("name", NORMS)
def test_folded_norms_are_right_to_the_last_digits(device, name):
    ours = NORMS[name]().to(device, torch.float16)
    for parameter in ours.parameters():
        nn.init.normal_(parameter)
    exact = copy.deepcopy(ours).double()
    x = (torch.randn(4, 8, 5, 3, device=device) + 20).half().requires_grad_()
    with uncompiled():
        found = with_gradients(compiled(ours), x)
    expected = with_gradients(exact, x.detach().double().requires_grad_())
    for y, z in zip([*found, *ours.buffers()], [*expected, *exact.buffers()], strict=True):
        assert (y - z).abs().max() <= 4e-3 * z.abs().max()


RESAMPLINGS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max, dilated": lambda x: F.max_pool2d(x, (2, 3), (1, 3), (1, 0), 2, ceil_mode=True),
    "max, stencil": lambda x: F.max_pool2d(x, 3, 1, 1),
    "max, adaptive": lambda x: F.adaptive_max_pool2d(x, (1, 2)),
    "max, 1-D": lambda x: F.max_pool1d(x.flatten(2), 4, 3),
    "mean": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "mean, large": lambda x: F.avg_pool2d(x, 7),
    "mean, large, padded": lambda x: F.avg_pool2d(x, 7, 3, 2),
    "mean, adaptive": lambda x: F.adaptive_avg_pool2d(x, (7, 5)),
    "reflect": lambda x: F.pad(x, (2, 1, -1, 3), "reflect"),
    "replicate": lambda x: F.pad(x, (0, 3, 1, -2), "replicate"),
    "every third": lambda x: x[..., 4:11:3] * 2,
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest, uneven": lambda x: F.interpolate(x, (13, 7), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear, far": lambda x: F.interpolate(x, (41, 5), mode="bilinear", align_corners=True),
}


@pytest.mark.parametrize("name", RESAMPLINGS)
def test_resampling_has_no_atomics_and_keeps_little(device, name):
    function = RESAMPLINGS[name]
    x = leaves((2, 10, 12, 8), device=device)[0].permute(0, 3, 1, 2)
    with wf.torch.record("h100") as recording:
        # PyTorch 2.11's own gradient of a padded mean is wrong on a GPU, in channels last.
        assert_agrees(function, x, reference=lambda x: function(x.cpu()).to(device))
    assert not any("scatter" in step.operations for plan in recording.plans for step in plan.steps)
    y = compiled(function)(x)
    kept = sum(z.nbytes for z in y.grad_fn.saved_tensors)
    assert kept == (y.numel() if name.startswith("max") else 0)


@pytest.mark.parametrize(
    ("mode", "factor"), [("nearest", 1.05), ("bilinear", 1.05), ("nearest", 2.05)]
)
def test_a_factor_that_rounds_to_a_simple_ratio(device, mode, factor):
    def resize(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    x = torch.randn(1, 2, 10, 10, device=device)
    torch.testing.assert_close(compiled(resize)(x), resize(x))


def test_pooling_kernels_with_ties_and_nan():
    def function(x):
        return F.max_pool2d(x, 3, 2, 1, return_indices=True)

    x = torch.randint(3, (2, 8, 7, 6)).float()
    x[0, 0], x[1, :, 2:4, 3] = -torch.inf, torch.nan
    x.requires_grad_()
    with emulated():
        found = with_gradients(compiled(function), x)
    torch.testing.assert_close(found, with_gradients(function, x), equal_nan=True)


def test_resampling_with_changing_sizes(device):
    def function(x):
        y = F.interpolate(F.max_pool2d(x, 3, 2, 1), scale_factor=2, mode="bilinear")
        return F.avg_pool2d(y, 2)

    symbolic = compiled(function, dynamic=True)
    for size in (9, 12):
        (x,) = leaves((2, 3, size, size + 5), device=device)
        with uncompiled():
            torch.testing.assert_close(with_gradients(symbolic, x), with_gradients(function, x))


def test_a_residual_block_writes_each_image_once():
    def block(x):
        x = F.max_pool2d(x, 2)
        y = F.conv2d(norm(F.conv2d(x, weights[0])).relu(), weights[1]) + x
        return y.contiguous(memory_format=torch.channels_last)

    with torch.device("meta"):
        x = torch.empty(64, 32, 32, 64, dtype=torch.bfloat16).permute(0, 3, 1, 2).requires_grad_()
        weights = torch.empty(2, 64, 64, 1, 1, dtype=torch.bfloat16, requires_grad=True)
        norm = nn.BatchNorm2d(64)
    with wf.torch.record("h100") as recording:
        compiled(block)(x)
    (plan,) = recording.plans
    written = [y for step in plan.steps for y in step.writes if y.dtype == wf.bfloat16]
    assert sum(math.prod(y.shape) == x.numel() // 4 for y in written) == 4


def test_pooling_and_a_change_of_layout_are_separate_kernels(device):
    def function(x):
        last = F.avg_pool2d(x, 3, 1, 1).contiguous(memory_format=torch.channels_last)
        return last * 2

    (x,) = leaves((4, 16, 128, 128), device=device)
    with wf.torch.record("h100") as recording:
        assert_agrees(function, x)
    steps = [step for plan in recording.plans for step in plan.steps]
    transposes = [step for step in steps if "transpose.cuh" in step.source]
    assert transposes and not any("pad" in step.operations for step in transposes)


def test_no_wide_image_passes_between_plans():
    class Branches(nn.ModuleList):
        def forward(self, x):
            return (self[0](x) + self[1](x)).relu()

    with torch.device("meta"):
        branches = [nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)) for _ in range(2)]
        network, x = Branches(branches).bfloat16(), torch.empty(4, 8, 9, 9, dtype=torch.bfloat16)
    with wf.torch.record("h100") as recording:
        compiled(lambda x: network(x).mean())(x).backward()
    written = [array for plan in recording.plans for step in plan.steps for array in step.writes]
    images = [array for array in written if math.prod(array.shape) == 4 * 8 * 7 * 7]
    assert images and all(array.dtype != wf.float32 for array in images)


def steps_for(network, x):
    with torch.no_grad(), wf.torch.record("h200") as recording:
        compiled(network)(x)
    return [step for plan in recording.plans for step in plan.steps]


@pytest.mark.parametrize(
    ("settings", "dtype", "width"),
    [
        ((3, 2, 1), torch.bfloat16, 32),
        ((3, 2, 1), torch.float32, 16),
        ((4, 2, 1), torch.float16, 24),
    ],
)
def test_overlapping_windows_come_in_vectors_and_are_not_rounded(settings, dtype, width):
    def pool(x):
        return F.max_pool2d(x, *settings)

    x = (torch.randn(2, 3, 6, width) - 2).to(dtype)
    x[0, 0], x[1, 1, 2, 15] = -torch.inf, torch.nan
    (step,) = steps_for(pool, x)
    assert "MaskedEveryOther<-1>" in step.source and "round_to" not in step.source
    with emulated():
        torch.testing.assert_close(compiled(pool)(x), pool(x), rtol=0, atol=0, equal_nan=True)


def test_an_image_changes_its_layout_before_it_is_enlarged(monkeypatch):
    monkeypatch.setattr("warpfuse.torch._crossings.LARGE", 1)
    network = nn.Sequential(nn.MaxPool2d(3, 2, 1), nn.Upsample(None, 2), nn.InstanceNorm2d(16))
    x = torch.randn(2, 32, 32, 16).permute(0, 3, 1, 2)
    # The large image is written once, and the small one moves five times.
    assert sum(step.bytes for step in steps_for(network, x)) <= 3.26 * x.nbytes
    with emulated():
        torch.testing.assert_close(compiled(network)(x), network(x), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("counts", [(7, 6), (5, 4), (20, 11)])
def test_an_adaptive_window_ignores_what_lies_beside_it(counts):
    def pool(x):
        return F.adaptive_avg_pool2d(x.tanh() / x, counts)

    x = torch.randn(2, 3, 16, 9)
    x[0, :, 4, 3] = x[1, :, -1, -1] = 0
    with emulated():
        torch.testing.assert_close(compiled(pool)(x), pool(x), equal_nan=True)


@pytest.mark.parametrize("size", [2, 7])
def test_the_last_of_several_nans_is_a_windows_maximum(device, size):
    def pool(x):
        return F.max_pool2d(x, size, return_indices=True)

    x = torch.randn(2, 3, 14, 14, device=device)
    x[0, 0, 0, 1] = x[0, 0, 1, 0] = x[0, 0, 5, 4] = torch.nan
    torch.testing.assert_close(compiled(pool)(x), pool(x), rtol=0, atol=0, equal_nan=True)
