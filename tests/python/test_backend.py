"""`torch.compile(..., backend="warpfuse")` on small functions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import warpfuse as wf
import warpfuse.torch
from backend_checks import assert_agrees, compiled, fresh, leaves, with_gradients  # noqa: F401
from emulator import uncompiled
from warpfuse.torch._segment import Segment

pytestmark = pytest.mark.usefixtures("fresh")


def test_what_warpfuse_lacks_runs_in_pytorch_and_is_listed(device):
    def function(x, w):
        return torch.lgamma((x @ w).exp()).tanh() * x.to(torch.int16)

    inputs = leaves((5, 8), (8, 8), device=device)
    left = [
        "aten._to_copy.default",
        "aten.digamma.default",
        "aten.lgamma.default",
        "aten.mul.Tensor",
    ]
    assert_agrees(function, *inputs, left=left)
    with wf.torch.record() as recording:
        compiled(function)(*inputs)
    assert "aten.lgamma.default: Warpfuse has no such operation" in str(recording)
    assert "int16 is not supported" in str(recording)


def test_a_convolutional_network_trains_and_updates_its_statistics(device):
    def network():
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()
        return torch.nn.Sequential(*layers).to(
            device, torch.float64, memory_format=torch.channels_last
        )

    ours, theirs = network(), network()
    inputs = leaves((2, 3, 6, 6), device=device, dtype=torch.float64)
    left = ["aten.convolution.default", "aten.convolution_backward.default"]
    assert_agrees(ours, *inputs, reference=theirs, left=left)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    found, expected = (
        torch.autograd.grad(f(*inputs).sin().sum(), list(f.parameters()))
        for f in (compiled(ours), theirs)
    )
    torch.testing.assert_close(found, expected)


def test_results_have_eager_strides_and_share_memory_as_eagerly(device):
    def function(x):
        y = x.permute(2, 0, 1) + 1
        return y, y[1:], x[0], (y * 2).as_strided((3, 2), (4, 1), 1)

    x = torch.randn(2, 3, 4, device=device)
    found, expected = compiled(function)(x), function(x)
    torch.testing.assert_close(found, expected, check_stride=True)
    assert found[1].data_ptr() == found[0][1].data_ptr()
    assert found[2].data_ptr() == x.data_ptr()


def test_a_result_may_be_changed_in_place(device):
    (x,) = leaves((3, 4), device=device)
    compiled(lambda x: x.T + 1)(x).mul_(2).sum().backward()
    assert x.grad.tolist() == [[2] * 4] * 3


def test_a_cache_is_updated_in_place(device):
    def append(cache, position, x):
        before = cache.sum(1)
        cache[position] = x
        return before, cache.sum(1)

    arguments = torch.tensor([5], device=device), torch.randn(1, 64, device=device)
    ours = torch.randn(1000, 64, device=device)
    theirs = ours.clone()
    torch.testing.assert_close(compiled(append)(ours, *arguments), append(theirs, *arguments))
    assert torch.equal(ours, theirs)
    with wf.torch.record("h100") as recording:
        compiled(lambda cache, i, x: cache.index_copy_(0, i, x))(ours, *arguments)
    assert sum(step.bytes for step in recording.plans[0].steps) < 1000


def test_what_follows_an_update_in_place_has_eager_strides(device):
    def function(x):
        y = x * 2
        first = y.tril_() * 3
        y.cumsum_(0)
        second = -y
        y.masked_fill_(x > 0, 1)
        return first, second, y + 1

    x = leaves((5, 4), device=device)[0].T
    assert_agrees(function, x)
    assert [y.stride() for y in compiled(function)(x)] == [(1, 4)] * 3
    cache, rows = torch.zeros(64, 1000, device=device).T, torch.tensor([5], device=device)
    with wf.torch.record("h100") as recording:
        compiled(lambda cache, x: cache.index_copy_(0, rows, x))(cache, cache[:1] + 1)
    assert cache.sum() == 64
    assert sum(step.bytes for step in recording.plans[0].steps) < 1000


def test_an_index_out_of_range_raises(device):
    lookup = compiled(F.embedding)
    for index in (-1, 4):
        with pytest.raises(wf.Error, match="range"):
            lookup(torch.tensor([index], device=device), torch.ones(4, 2, device=device))
            wf.synchronize()


def test_new_sizes_plan_again_and_stop_compiling():
    def block(x, w):
        y = F.layer_norm(x @ w, (64,))
        return y.flatten(0, 1)[1:] / math.sqrt(x.shape[1]) + torch.arange(64)

    function, (w,) = compiled(block, dynamic=True), leaves((64, 64))
    sources = []
    for size in range(2, 24):
        (x,) = leaves((size, size + 3, 64))
        with wf.torch.record("h100") as recording, uncompiled():
            found = with_gradients(function, x, w)
        torch.testing.assert_close(found, with_gradients(block, x, w), rtol=1e-4, atol=1e-4)
        sources.append({step.source for plan in recording.plans for step in plan.steps})
    assert set().union(*sources[12:]) <= set().union(*sources[:12])


def test_floats_and_cpu_scalars_stay_live(device):
    function = compiled(lambda x, rate, scalar: x * rate + scalar, dynamic=True)
    x = torch.randn(4, device=device)
    for rate in (0.5, 0.25, 3.0):
        torch.testing.assert_close(function(x, rate, torch.tensor(rate)), x * rate + rate)


def test_autocast(device):
    def function(x, w):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(x, w).softmax(-1) @ w

    assert_agrees(function, *leaves((8, 16), (16, 16), device=device), tolerance=0.06)


def test_dropout_follows_the_generator_and_replays_under_checkpointing(device):
    (x,) = leaves((10_000,), device=device)
    plain = compiled(lambda x: F.dropout(x, 0.25))
    inner = compiled(lambda x: checkpoint(F.dropout, x, 0.25, use_reentrant=False))
    for function in (plain, inner, lambda x: checkpoint(plain, x, use_reentrant=False)):
        torch.manual_seed(1)
        first, second = function(x), function(x)
        assert abs((first == 0).float().mean() - 0.25) < 0.02
        assert not torch.equal(first, second)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], (first != 0) / 0.75)
        torch.manual_seed(1)
        assert torch.equal(function(x), first)


def test_a_small_dropout_in_bfloat16(device):
    x = torch.ones(1_000_000, device=device, dtype=torch.bfloat16)
    assert 850 < (compiled(lambda x: F.dropout(x, 0.001))(x) == 0).sum() < 1150


def test_a_scalar_is_rounded_before_it_is_compared(device):
    x = torch.tensor([0.1, 0.2], device=device, dtype=torch.bfloat16)
    equal = compiled(lambda x, number: (x == number, x == torch.tensor(0.1)))
    for number in (0.1, 0.2, 0.1):
        torch.testing.assert_close(equal(x, number), (x == number, x == 0.1))


def test_a_recomputed_value_still_equals_its_maximum(device):
    def function(a, b, w):
        y = a * b
        return y.float().amax(-1), y @ w

    inputs = leaves((64, 32), (64, 32), (32, 8), device=device, dtype=torch.bfloat16)
    assert_agrees(function, *inputs, tolerance=0.04)


def test_lists_with_scalars_and_types(device):
    def function(x, y):
        norms = torch._foreach_norm([x, y], 2, dtype=torch.float64)
        return *norms, *torch._foreach_maximum([x, y], 0.5), torch.fmax(x, y)

    assert_agrees(function, *leaves((5,), (5,), device=device))


def test_a_target_that_overlaps_itself(device):
    x = torch.ones(8, device=device)
    compiled(lambda x: x.zero_())(x.unfold(0, 3, 2))
    assert x.tolist() == [0] * 7 + [1]


def test_an_optimiser_over_lists(device):
    weights = [leaves((5, 3), (7,), device=device) for _ in range(2)]
    ours, theirs = (torch.optim.AdamW(w, foreach=True) for w in weights)
    step = torch.compile(ours.step, backend="warpfuse")
    with torch.no_grad(), wf.torch.record() as recording:
        torch._foreach_copy_(*weights)
        for _ in range(2):
            for a, b in zip(*weights, strict=True):
                a.grad = b.grad = torch.randn_like(a)
            step(), theirs.step()
    torch.testing.assert_close(*weights)
    assert not recording.left_to_pytorch


def test_precompiling_from_traced_values_leaves_nothing_to_compile(monkeypatch):
    made = []
    start = Segment.__init__
    monkeypatch.setattr(Segment, "__init__", lambda *args: (start(*args), made.append(args[0]))[0])
    x, w = leaves((24, 40), (56, 40), dtype=torch.bfloat16)
    function = compiled(lambda x, w: (x[:, ::2] @ w.T[:20]).cos().cumsum(0))
    with uncompiled():
        with_gradients(function, x, w)
        for segment in made:
            segment.compile_ahead("h100")
        before = wf.stats()
        with wf.torch.record("h100"):
            with_gradients(function, x, w)
    assert len(made) == 2
    assert (wf.stats().compiles, wf.stats().disk_hits) == (before.compiles, before.disk_hits)


def test_normal_numbers(device):
    x = compiled(torch.randn_like)(torch.empty(100, 1000, device=device).T)
    assert abs(x.mean()) < 0.02 and abs(x.std() - 1) < 0.02


def test_what_pytorchs_samples_leave_out(device):
    def function(x):
        return x << 2, x >> x % 3, torch.empty_strided((2, 3), (1, 2), device=device).copy_(x)

    x = torch.arange(-3, 3, device=device).view(2, 3) * 7
    with wf.torch.record() as recording:
        torch.testing.assert_close(compiled(function)(x), function(x), check_stride=True)
    assert not recording.left_to_pytorch


def test_long_running_sums(device):
    x = torch.randint(-9, 9, (2, 2500), device=device)
    assert torch.equal(compiled(torch.cumsum)(x, 1), x.cumsum(1))


def test_a_loss_keeps_no_wide_copy_of_the_logits():
    (logits,) = leaves((64, 1000), dtype=torch.bfloat16)
    loss = compiled(lambda x, t: F.cross_entropy(x.float(), t))(logits, torch.arange(64))
    assert sum(x.nbytes for x in loss.grad_fn.saved_tensors) < 1.1 * logits.nbytes


def test_strides_from_channels_last(device):
    def function(x, y):
        padded, larger = F.pad(x, (1, 1, 1, 1), "reflect"), F.interpolate(x, scale_factor=2)
        return x.masked_fill(y > 0, 1), x.roll(1, 0), x.roll(1), x.logaddexp(y), padded, larger

    x, y = torch.randn(2, 2, 3, 4, 5, device=device)
    x = x.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(compiled(function)(x, y), function(x, y), check_stride=True)


def test_the_backward_pass_does_not_inherit_autocast(device):
    def function(x, w):
        with torch.autocast(device, enabled=False):
            return x.float() @ w

    def gradients(function):
        with torch.autocast(device, torch.float16):
            loss = function(x, w).sum() * 4096
        return torch.autograd.grad(loss, (x, w))

    x, w = torch.ones(32, 8, device=device, requires_grad=True), *leaves((8, 64), device=device)
    found = gradients(compiled(function))
    assert (found[1] == 32 * 4096).all()
    torch.testing.assert_close(found, gradients(function), rtol=1e-5, atol=0.1)


NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "channels": lambda x: F.dropout1d(x, 0.5),
    "rand": lambda x: x * torch.rand(x.shape, device=x.device),
    "randint": lambda x: x * torch.randint_like(x, 9),
    "two": lambda x: x * torch.randn_like(x) * torch.empty_like(x).exponential_(),
}


@pytest.mark.parametrize("name", NOISES)
@pytest.mark.parametrize(
    "setting",
    [
        ("activation_memory_budget", 0),
        ("activation_memory_budget", 0.1),
        ("aggressive_recomputation", True),
    ],
    ids=str,
)
def test_saving_memory_draws_no_other_numbers(device, name, setting):
    x = torch.ones(64, 16, device=device, requires_grad=True)
    with torch._functorch.config.patch(*setting), uncompiled():
        y = compiled(NOISES[name])(x)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("draw", [torch.randn_like, lambda x: torch.randint_like(x, 1000)])
def test_two_draws_are_not_merged(device, draw):
    (x,) = leaves((100,), device=device)
    assert (compiled(lambda x: x * (draw(x) - draw(x)))(x) != 0).sum() > 90


LAYOUTS = {
    "index_fill": lambda x, y, rows: x.index_fill(1, rows, -1.0),
    "index_fill_": lambda x, y, rows: (x * 2).index_fill_(0, rows, y[0, 0].detach()),
    "copysign": lambda x, y, rows: torch.copysign(x, y),
    "floor_divide": lambda x, y, rows: x.div(y.detach(), rounding_mode="floor"),
    "xlogy": lambda x, y, rows: torch.xlogy(x, y.exp()),
    "repeat": lambda x, y, rows: x.repeat(1, 1),
    "in place": lambda x, y, rows: (x * 2).masked_fill_(y > 0, 1).tril_(),
    "length one": lambda x, y, rows: x.T[:, None, :, None].permute(0, 2, 3, 1).transpose(0, 1) + 1,
    "fft": lambda x, y, rows: torch.fft.rfft(x).reshape(-1).real * 2,
    "gaps": lambda x, y, rows: torch.empty_strided((4, 3), (8, 1), device=x.device).copy_(x),
    "view of gaps": lambda x, y, rows: x.new_empty_strided((4, 3), (2, 9)).copy_(x + y)[1:],
    "filled gaps": lambda x, y, rows: x.new_empty_strided((4, 3), (8, 2)).fill_(2).add_(x),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_strides_from_a_transposed_input(device, name):
    x, y = leaves((3, 4), (4, 3), device=device)
    inputs = x.detach().T.requires_grad_(), y, torch.tensor([0, -1], device=device)
    found, expected = (f(*inputs) for f in (compiled(LAYOUTS[name]), LAYOUTS[name]))
    torch.testing.assert_close(found, expected, check_stride=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(z.sin().sum(), inputs[0]) for z in (found, expected))
    )
