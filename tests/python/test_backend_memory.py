"""What compiled graphs hold and copy, mostly seen on meta tensors, where nothing runs."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import warpfuse as wf
import warpfuse.torch
from backend_checks import assert_agrees, compiled, fresh, leaves, with_gradients  # noqa: F401
from emulator import emulated, uncompiled
from warpfuse.torch._liveness import take_donated

pytestmark = pytest.mark.usefixtures("fresh")


def steps_of(recording):
    return [[(s.family, s.bytes, s.source) for s in plan.steps] for plan in recording.plans]


def moved_bytes(recording):
    return sum(step.bytes for plan in recording.plans for step in plan.steps)


def test_meta_tensors_give_the_plans_of_real_ones():
    def loss(x, w, labels):
        nothing = torch.tensor([], device=x.device)
        return F.cross_entropy(torch.cat([nothing, x.T.sin()]) @ w, labels)

    found = []
    for device in ("cpu", "meta"):
        x, w = leaves((16, 8), (16, 32), device=device)
        with wf.torch.record("h100") as recording:
            compiled(loss)(x, w, torch.zeros(8, dtype=torch.long, device=device)).backward()
        assert not recording.left_to_pytorch and w.grad.device.type == device
        found.append(steps_of(recording))
    assert len(found[0]) == 2 and found[0] == found[1]


def test_a_jitted_call_is_recorded_and_takes_meta_tensors():
    function = wf.jit(lambda x, y: wf.exp(x) * y)
    x, y = leaves((2**20, 2**16), (2**16,), device="meta")
    with wf.torch.record("a100") as recording:
        function(x, y.detach()).sum().backward()
    assert x.grad.is_meta and x.grad.shape == x.shape
    assert [plan.architecture for plan in recording.plans] == ["sm_80"] * 2
    with pytest.raises(wf.Error, match="both meta and cpu"):
        function(x, torch.ones(2**16))
    with pytest.raises(wf.Error, match="h1000"), wf.torch.record("h1000"):
        pass


def layers(x, *weights):
    for w in weights:
        x = (x @ w).relu()
    return x.sum()


def peak_of_layers(device, width, count):
    """Over the size of a layer's weights, which is also that of its activations."""
    x, *weights = leaves(*[(width, width)] * (count + 1), device=device, dtype=torch.bfloat16)
    function = compiled(layers)
    if device == "meta":
        with wf.torch.record("h100") as recording:
            function(x, *weights).backward()
        return recording.peak_bytes / x.nbytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(x, *weights).backward()
    return (torch.cuda.max_memory_allocated() - before) / x.nbytes + count + 1


@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_take_the_memory_of_what_was_kept(where):
    # With the weights, each layer has either its activations or its gradient, and not both.
    assert 2 * 12 < peak_of_layers(where, 8192, 12) < 2 * 12 + 4


def classify(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w, b).flatten(0, 1).float(), labels)


@pytest.mark.parametrize("classes", [32000, 50257])
@pytest.mark.parametrize("where", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gradient_of_logits_takes_their_memory(where, classes):
    x, w, b = leaves((4, 2048, 64), (classes, 64), (classes,), device=where, dtype=torch.bfloat16)
    labels = torch.randint(classes, (8192,), device=where)
    if where == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with wf.torch.record("h100") as recording:
        compiled(classify)(x, w, b, labels).backward()
    peak = torch.cuda.max_memory_allocated() - before if where == "cuda" else recording.peak_bytes
    assert 1 < peak / (8192 * classes * 2) < 1.25


@pytest.mark.parametrize("where", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_was_saved_is_overwritten_unless_the_graph_is_retained(where):
    device = "cuda" if where == "cuda" else "cpu"
    x, w, b = leaves((2, 16, 64), (301, 64), (301,), device=device, dtype=torch.bfloat16)
    labels = torch.randint(301, (32,), device=device)
    with emulated() if where == "emulator" else contextlib.nullcontext():
        loss = compiled(classify)(x, w, b, labels)
        (logits,) = [y for y in loss.grad_fn.saved_tensors if y.numel() == 32 * 301]
        before = logits.clone()
        first = torch.autograd.grad(loss, (x, w, b), retain_graph=True)
        assert logits.stride(-2) == 320 and torch.equal(logits, before)
        second = torch.autograd.grad(loss, (x, w, b))
    assert not torch.equal(logits, before)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    expected = torch.autograd.grad(classify(x, w, b, labels), (x, w, b))
    torch.testing.assert_close(second, expected, rtol=0.02, atol=2e-3)


def test_an_activation_is_kept_once():
    def function(x, w, v):
        return F.linear(F.dropout(F.linear(x, w).relu(), 0.0), v).sum()

    x, w, v = leaves((4, 512, 64), (1024, 64), (64, 1024), device="meta", dtype=torch.bfloat16)
    total = compiled(function)(x, w, v)
    kept = total.grad_fn.saved_tensors
    assert sum(y.nbytes for y in kept) == x.nbytes + w.nbytes + v.nbytes + 4 * 512 * 1024 * 2


def test_a_copy_stays_apart_from_what_the_caller_may_update(device):
    def function(x):
        y, z = x.sin(), x.cos()
        return y, z.clone(), z.clone(), y.clone() @ x

    (x,) = leaves((8, 8), device=device)
    found = []
    for f in (compiled(function), function):
        y, first, second, product = f(x)
        y.detach().zero_()
        first.detach().zero_()
        found.append((second, torch.autograd.grad(product.sum(), x)))
    torch.testing.assert_close(*found)


def test_a_copy_that_resolves_a_conjugate_stays(device):
    def function(x, y):
        return torch.view_as_real(torch.complex(x, y).conj().clone()) * 2

    x, y = torch.randn(2, 8, device=device)
    torch.testing.assert_close(compiled(function)(x, y), function(x, y))


def test_only_equal_nodes_are_merged(device):
    def function(x):
        draws = torch.rand_like(x) - torch.rand_like(x)
        return x.sin(), x.sin(), 1 / (x * 0.0) > 1 / (x * -0.0), draws

    x = torch.ones(64, device=device, requires_grad=True)
    first, second, is_greater, draws = compiled(function)(x)
    assert first.data_ptr() != second.data_ptr() and is_greater.all() and draws.any()


def test_attention_reads_the_queries_that_are_kept():
    def function(q, k, v, angles):
        q, k = (x.transpose(1, 2) * angles.cos() for x in (q, k))
        return F.scaled_dot_product_attention(q, k, v.transpose(1, 2))

    q, k, v = leaves(*[(4, 1024, 8, 64)] * 3, device="meta", dtype=torch.bfloat16)
    with wf.torch.record("h100") as recording:
        compiled(function)(q, k, v, q.new_empty(1024, 64))
    assert moved_bytes(recording) < 8.5 * q.nbytes


def test_the_halves_of_a_gradient_wait_in_their_own_type():
    def function(x, v):
        gate, up = (x * 2).chunk(2, -1)
        return (F.silu(gate) * up @ v).float().square().sum()

    x, v = leaves((8192, 4096), (2048, 1024), device="meta", dtype=torch.bfloat16)
    with wf.torch.record("h100") as recording:
        compiled(function)(x, v).backward()
    assert moved_bytes(recording) < 11 * x.nbytes and recording.peak_bytes < 5 * x.nbytes


def test_a_saved_view_of_a_result_is_not_donated(monkeypatch):
    def function(x, keys, w):
        y = torch.zeros_like(x).index_put((keys.argsort(),), x)  # a rewrite replaces this node
        return y, y.view(-1, 8) @ w

    def watched(graph):
        donated.extend(take_donated(graph))
        return donated

    donated = []
    monkeypatch.setattr("warpfuse.torch._backend.take_donated", watched)
    x, w = leaves((6, 4, 8), (8, 8), device="meta")
    compiled(function)(x, torch.arange(6, device="meta"), w)
    assert [node.meta["val"].dtype for node in donated] == [torch.int64]  # only the order


@pytest.mark.parametrize(
    "read",
    [
        lambda x, state: (x * state.exp()).sin(),
        lambda x, state: (x[..., :2] * state[..., ::2].exp()).sin(),
        lambda x, state: F.conv2d(state.contiguous(), x),
    ],
    ids=["recomputed", "sliced", "convolved"],
)
def test_the_backward_pass_sees_an_input_as_it_was_before_its_update(device, read):
    def function(x, state):
        y = read(x, state)
        state.add_(1)
        return y

    (x,) = leaves((2, 3, 4, 4), device=device)
    state = torch.randn(2, 4, 4, 3, device=device).permute(0, 3, 1, 2)
    with uncompiled():
        found, expected = (
            with_gradients(f, x, state.clone()) for f in (compiled(function), function)
        )
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.01)  # TF32


def test_a_result_takes_the_memory_of_a_dead_one_of_pytorchs(device):
    def once(x):
        return (torch.special.i0(x) * 2).T

    def twice(x):
        y = torch.special.i0(x)
        return torch.special.i0(y * 0.5) + y[0]

    def aliased(x):
        y = torch.special.i0(x)
        z = y * 2
        return z, z.sum() * torch.view_as_complex(y.view(8, 8, 2)).imag

    x = torch.rand(8, 16, device=device)
    with emulated() if device == "cpu" else contextlib.nullcontext():
        for function in (once, twice, aliased):
            torch.testing.assert_close(compiled(function)(x), function(x), check_stride=True)
    with wf.torch.record("h100") as recording:
        compiled(once)(x.to("meta"))
    assert recording.peak_bytes == 2 * x.nbytes


def test_kernels_touch_only_what_is_still_held():
    """The emulator refuses an access to an array that is not yet made, or already freed."""

    def function(x, w, v):
        y = (x @ w).tanh().cumsum(0)
        return (y - y.mean(0)).softmax(-1) @ v

    with emulated():
        assert_agrees(function, *leaves((24, 16), (16, 40), (40, 8)), tolerance=1e-4)


def test_a_constant_is_not_stored_for_a_later_segment(device):
    def function(x):
        ramp = torch.arange(x.numel(), device=x.device).view(x.shape)
        return torch.special.i0(x * ramp.cos()) + ramp

    x = torch.rand(64, 64, device=device)
    with wf.torch.record("h100") as recording:
        torch.testing.assert_close(compiled(function)(x), function(x))
    assert moved_bytes(recording) == 4 * x.nbytes


@wf.jit
def append_row(x, position, cache):
    return cache.at[position].set(x)


@wf.jit
def first_rows(cache, x):
    return cache[:2] * x


def read_by_pytorch(cache, position, x):
    cache.index_copy_(0, position, x * 2)
    return torch.special.i0(cache[4:7]) + 1


def updated_twice(cache, position, x):
    cache[position] = x
    first = torch.special.i0(cache[4:7])
    cache[position + 1] = first[1:2]
    return torch.special.i0(cache[4:7])


def updated_through_a_view(cache, position, x):
    cache.view(-1, 4, 16)[position] = x.view(1, 4, 16)
    return torch.special.i0(cache[4:7])


def read_by_a_jitted_call(cache, position, x):
    cache[position - 4] = x
    return first_rows(cache, x) + 1


def updated_by_a_jitted_call(cache, position, x):
    append_row(x, position, cache, out=cache)
    return torch.special.i0(cache[4:7])


def old_value_read_later(cache, position, x):
    new = cache.index_copy(0, position, x)
    y = torch.special.i0(new[4:7]) + cache[4:7]
    cache.copy_(new)
    return y


def new_value_returned(cache, position, x):
    new = cache.index_copy(0, position, x)
    cache.copy_(new)
    cache[position] += torch.special.i0(new[5])
    return new


IN_PLACE = [
    read_by_pytorch,
    updated_twice,
    updated_through_a_view,
    read_by_a_jitted_call,
    updated_by_a_jitted_call,
]


@pytest.mark.parametrize("function", [*IN_PLACE, old_value_read_later, new_value_returned])
def test_an_update_is_in_place_whoever_reads_it(device, function):
    arguments = torch.tensor([5], device=device), torch.rand(1, 64, device=device)
    ours = torch.rand(1000, 64, device=device)
    theirs = ours.clone()
    with wf.torch.record("h100") as recording, uncompiled():
        found = compiled(function)(ours, *arguments)
        moved = moved_bytes(recording)
        torch.testing.assert_close((found, ours), (function(theirs, *arguments), theirs))
    assert (moved < ours.nbytes / 20) == (function in IN_PLACE)


def test_an_update_with_symbolic_sizes_finds_its_target(device):
    def function(x, total, other):
        total += x * x.shape[0]
        return other + 1

    for length in (3, 5):
        x, total, other = (torch.ones(length, device=device) for _ in range(3))
        compiled(function, dynamic=True)(x, total, other)
        assert [y.tolist() for y in (x, total, other)] == [[n] * length for n in (1, 1 + length, 1)]


def test_a_jitted_call_joins_the_plan_in_both_passes(device):
    @wf.jit
    def decayed(x, unused, rate):
        return wf.tanh(x * rate) * 0.5

    def function(x, y, rate):
        return decayed(x.sin(), y, rate).cos() * y

    joined = compiled(function)
    for length, rate in ((8, 0.5), (12, 0.25), (20, 2.0)):  # both become symbolic
        x, y = leaves((length, 4), (length, 4), device=device)
        with wf.torch.record("h100") as recording:
            found = joined(x, y, rate)
            found = found, torch.autograd.grad(found.sum(), (x, y))
        expected = (x.sin() * rate).tanh().mul(0.5).cos() * y
        torch.testing.assert_close(found, (expected, torch.autograd.grad(expected.sum(), (x, y))))
        assert len(recording.plans) == 2


def test_joined_calls_keep_their_loops_rules_and_draws(device):
    @wf.jit
    def mixed(x, rate):
        y = wf.iterate(lambda y: y * rate + x, x, 3)
        return wf.attention(y, x, x, score=lambda s, b, h, i, j: s + rate * (j - i))

    noisy = wf.jit(lambda x: x * wf.random.uniform(x.shape))
    with uncompiled():
        assert_agrees(lambda x: mixed(mixed(x, 0.5), 0.25), *leaves((1, 2, 8, 16), device=device))
        x = torch.ones(1000, device=device, requires_grad=True)
        first, second = compiled(lambda x: (noisy(x), noisy(x)))(x)
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_a_call_with_options_of_its_own_keeps_its_plan(device):
    def function(x):
        with wf.options(deterministic=True):
            return wf.exp(x) + 1

    x = torch.randn(8, device=device)
    with wf.torch.record("h100") as recording:
        torch.testing.assert_close(compiled(function)(x), x.exp() + 1)
    assert len(recording.plans) == 2
    assert "options of its own" in recording.left_to_pytorch["warpfuse.call.default"]
