"""`torch.compile(..., backend="warpfuse")` on small functions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import warpfuse as wf
import warpfuse.torch
from emulator import emulated, uncompiled
from warpfuse.torch._segments import Segment


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **settings):
    return torch.compile(function, backend="warpfuse", fullgraph=True, **settings)


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def with_gradients(function, *inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(
        (y.float() * torch.arange(y.numel()).view(y.shape).sin().to(y.device)).sum()
        for y in results
    )
    return [*results, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])]


def assert_agrees(function, *inputs, reference=None, left=(), tolerance=2e-5):
    with wf.torch.record() as recording:
        found = with_gradients(compiled(function), *inputs)
    expected = with_gradients(reference or function, *inputs)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert sorted(recording.left_to_pytorch) == list(left), recording


def families(function, *inputs):
    """Those of each part's steps, in the forward pass and then in the backward."""
    with wf.torch.record("h100") as recording, uncompiled():
        with_gradients(compiled(function), *inputs)
    return [[step.family for step in plan.steps] for plan in recording.plans]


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
            segment.precompile([node.meta["val"] for node in segment.inputs], "h100")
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


def test_modes_are_refused():
    with pytest.raises(Exception, match="takes no mode or options"):
        compiled(torch.sin, mode="max-autotune")(torch.ones(2))


# Attention


def heads(device, dtype=torch.float32, length=24, keys=40, size=16):
    return leaves((2, 4, length, size), *[(2, 2, keys, size)] * 2, device=device, dtype=dtype)


def sdpa(q, k, v, mask=None, **settings):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **settings)


def test_attention_with_each_kind_of_mask(device):
    visible = torch.rand(2, 1, 24, 40, device=device) < 0.5
    visible[0, 0, 3] = False
    bias = torch.randn(4, 24, 40, device=device).masked_fill(~visible[0], -math.inf)

    def function(q, k, v, bias):
        causal = sdpa(q, k, v, is_causal=True, scale=0.3)
        return causal, sdpa(q, k, v, visible), sdpa(q, k, v, bias)

    assert_agrees(function, *heads(device), bias.requires_grad_())


def test_attention_with_other_numbers_of_axes(device):
    def function(q, k, v):
        plain = F.scaled_dot_product_attention
        return plain(q[0, 0], k[0, 0], v[0, 0]), plain(
            q.view(2, 2, 2, 24, 16), k[:, :, None], v[:1, :, None]
        )

    assert_agrees(function, *heads(device))


def test_attention_draws_the_same_dropout_going_back(device):
    q, k, _ = heads(device, keys=16)
    v = torch.eye(16, device=device).expand(2, 2, 16, 16).clone().requires_grad_()
    weights = compiled(lambda q, k, v: sdpa(q, k, v, dropout_p=0.5))(q, k, v)
    assert abs((weights == 0).float().mean() - 0.5) < 0.05
    expected = weights.sum(2).view(2, 2, 2, 16).sum(2)[..., None].expand_as(v)
    torch.testing.assert_close(torch.autograd.grad(weights.sum(), v)[0], expected)


def test_attention_is_one_kernel_each_way_inside_a_module():
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, dtype=torch.bfloat16)
    (x,) = leaves((2, 32, 128), dtype=torch.bfloat16)
    plans = families(lambda x: layer(x, x, x, need_weights=False)[0], x)
    assert [plan.count("attention") for plan in plans] == [1, 1]


def test_a_computed_mask_is_never_stored():
    def function(q, k, v, documents):
        positions = torch.arange(256)
        together = documents[:, None, :, None] == documents[:, None, None, :]
        return sdpa(q, k, v, together & (positions[:, None] >= positions))

    inputs = *heads("cpu", torch.bfloat16, 256, 256), torch.arange(512).view(2, 256) // 100
    with emulated():
        assert_agrees(function, *inputs, tolerance=0.04)
        out = compiled(function)(*inputs)
    assert torch.bool not in [x.dtype for x in out.grad_fn.saved_tensors]


@pytest.fixture
def flex_on_any_device(monkeypatch):
    """PyTorch refuses gradients on the CPU, for which it has no kernel."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def by_definition(q, k, v, change, visible):
    k, v = (x.float().repeat_interleave(2, 1) for x in (k, v))
    scores = change(q.float() @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~visible, -math.inf)
    return (scores.softmax(-1) @ v).to(q.dtype), scores.logsumexp(-1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
def test_flex_attention(device, dtype, tolerance, flex_on_any_device):
    documents = torch.arange(200, device=device) // 70
    i, j = torch.arange(200, device=device)[:, None], torch.arange(200, device=device)

    def mask(b, h, i, j):
        return (i >= j) & (documents[i] == documents[j])

    blocks = flex.create_block_mask(mask, None, None, 200, 200, device)

    def function(q, k, v, slopes):
        def score(s, b, h, i, j):
            return 5 * torch.tanh(s / 5) + slopes[h] * (j - i) / 64

        asked = flex.AuxRequest(lse=True)
        out, more = flex.flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=asked)
        return out, more.lse

    def reference(q, k, v, slopes):
        def change(s):
            return 5 * torch.tanh(s / 5) + slopes[:, None, None] * (j - i) / 64

        return by_definition(q, k, v, change, mask(0, 0, i, j))

    inputs = *heads(device, dtype, 200, 200), *leaves((4,), device=device)
    with emulated() if dtype == torch.bfloat16 else uncompiled():
        assert_agrees(function, *inputs, reference=reference, tolerance=tolerance)


def test_flex_attention_skips_the_blocks_that_are_not_listed(device, flex_on_any_device):
    listed = torch.tensor([[[[0, 1, 2], [1, 0, 2], [2, 0, 1]]]], dtype=torch.int32, device=device)
    counts = torch.tensor([[[1, 1, 2]]], dtype=torch.int32, device=device)
    blocks = flex.BlockMask.from_kv_blocks(counts, listed, mask_mod=lambda b, h, i, j: i >= j)
    shown = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 1]], device=device)
    visible = shown.kron(torch.ones(128, 128, device=device)).tril() > 0

    def function(q, k, v):
        return flex.flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)

    inputs = heads(device, torch.bfloat16, 384, 384)
    with emulated():
        assert_agrees(
            function,
            *inputs,
            reference=lambda *x: by_definition(*x, lambda s: s, visible)[0],
            tolerance=0.04,
        )


def test_flex_attention_with_changing_lengths(device, flex_on_any_device):
    def function(q, k, v):
        def score(s, b, h, i, j):
            return s + torch.exp2(-1.0 - h) * (j - i - (k.shape[2] - q.shape[2]))

        return flex.flex_attention(q, k, v, score, enable_gqa=True)

    attend = compiled(function, dynamic=True)
    for length, keys in (24, 40), (9, 33):
        q, k, v = (x.detach() for x in heads(device, length=length, keys=keys))
        i, j, h = (torch.arange(n, device=device) for n in (length, keys, 4))
        bias = 0.5 ** (1.0 + h[:, None, None]) * (j - i[:, None] - (keys - length))
        with wf.torch.record() as recording:
            torch.testing.assert_close(attend(q, k, v), sdpa(q, k, v, bias))
        assert "flex" not in str(recording)
