"""`linear_attention`, against its definition as a loop over the tokens in float64."""

import itertools
import math
import re

import pytest
import torch
from torch.nn import functional

import warpfuse as wf
from emulator import uncompiled
from gradient_checks import EVERYWHERE, KERNELS, assert_near, assert_same_gradients, on, steps_of

DECAYS = [None, "head", "channel"]
FORMS = list(itertools.product(DECAYS, [False, True]))


@pytest.fixture(autouse=True)
def quick():
    torch.manual_seed(0)
    with uncompiled():
        yield


def token_loop(q, k, v, state, log_decay=None, beta=None, scale=None):
    heads = max(q.shape[1], v.shape[1])
    q, k = (x.repeat_interleave(n // x.shape[1], 1) for x, n in [(q, heads), (k, v.shape[1])])
    rows = [q.new_zeros(*q.shape[:2], 0, v.shape[3])]
    for t in range(v.shape[2]):
        key, value = k[:, :, t, None], v[:, :, t, None]
        if log_decay is not None:
            state = log_decay[:, :, t].exp().reshape(*v.shape[:2], -1, 1) * state
        if beta is not None:
            value = beta[:, :, t, None, None] * (value - key @ state)
        state = state + key.mT @ value
        rows.append(q[:, :, t, None] @ state.repeat_interleave(heads // v.shape[1], 1))
    return torch.cat(rows, 2) * (scale or q.shape[3] ** -0.5), state


def drawn(length, decay, delta, heads=(1, 1, 1), sizes=(8, 4), batch=1, sequences=None):
    """Its decay is so slow that a state outlasts several chunks."""
    q, k = (torch.randn(batch, count, length, sizes[0]) for count in heads[:2])
    gates = batch, heads[2], length
    arrays = {"q": q, "k": functional.normalize(k, dim=-1), "v": torch.randn(*gates, sizes[1])}
    arrays["state"] = torch.randn(sequences or batch, heads[2], *sizes)
    if decay:
        arrays["log_decay"] = -0.02 * torch.rand(gates if decay == "head" else (*gates, sizes[0]))
    if delta:
        arrays["beta"] = torch.rand(gates) ** 4
    return arrays


def check(arrays, device, dtype=torch.float32, tolerance=None, reference=token_loop, **options):
    """Both results, and the gradient of every array."""
    wide = torch.promote_types(dtype, torch.float32)
    inputs = [x.to(device, dtype if name in "qkv" else wide) for name, x in arrays.items()]

    def ours(*xs):
        named = dict(zip(arrays, xs, strict=True))
        values, state = wf.linear_attention(**named, **options, return_state=True)
        assert (values.dtype, state.dtype) == (dtype, wide)
        return values, state

    def theirs(*xs):
        return reference(**dict(zip(arrays, xs, strict=True)), **options)

    tolerance = tolerance or {torch.float64: 1e-12}.get(dtype)
    found = assert_same_gradients(ours, theirs, [x.requires_grad_() for x in inputs], tolerance)
    return dict(zip(arrays, found, strict=True))


@pytest.mark.parametrize("length", [1, 5, 270])
@pytest.mark.parametrize(("decay", "delta"), FORMS)
def test_every_form_follows_the_token_loop(device, decay, delta, length):
    check(drawn(length, decay, delta, batch=2), device, torch.float64, scale=0.7)


@pytest.mark.parametrize(("dtype", "decay"), [(torch.bfloat16, "head"), (torch.float16, "channel")])
@pytest.mark.parametrize("delta", [False, True])
def test_16_bit_tokens_have_a_float32_state(device, dtype, decay, delta):
    check(drawn(200, decay, delta, sizes=(32, 16)), device, dtype)


def test_a_state_passes_through_several_steps_of_the_loop(device):
    arrays = drawn(1100, "head", True, sizes=(4, 4))
    check(arrays | {name: arrays[name] / 20 for name in ("log_decay", "beta")}, device)


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize("heads", [(2, 2, 4), (4, 2, 2), (8, 2, 4), (2, 4, 8)])
def test_heads_come_in_groups(device, heads, length):
    check(drawn(length, "channel" if heads[0] == 8 else "head", True, heads), device)


@pytest.mark.parametrize("decay", DECAYS[1:])
@pytest.mark.parametrize("hazard", ["steep", "steep, then none", "resets"])
def test_decay_may_be_steep_or_a_reset(device, decay, hazard):
    arrays = drawn(140, decay, True)
    log_decay = arrays["log_decay"]
    if hazard == "resets":
        log_decay[:, :, [3, 4, 64, 127, 128]] = -math.inf
    else:
        # The gradient of the decay is tiny in the first case, and must still have its digits.
        log_decay[:, :, : 140 if hazard == "steep" else 100] -= 20
        log_decay[:, :, 1:50] *= 40
    gradients = check(arrays, device)
    assert not gradients["log_decay"][log_decay == -math.inf].any()


@pytest.mark.parametrize("beta", [0.9, 1.0, 2.0])
@on(*EVERYWHERE)
def test_all_keys_may_be_the_same(device, beta):
    arrays = drawn(130, None, True, sizes=(4, 4))
    arrays |= {"k": torch.full_like(arrays["k"], 0.5), "beta": torch.full((1, 1, 130), beta)}
    check(arrays, device)
    q, k, v = (arrays[name].detach().to(device, torch.float16) for name in "qkv")
    values = wf.linear_attention(q, k, v, beta=arrays["beta"].detach().to(device))
    expected, _ = token_loop(
        q.double(),
        k.double(),
        v.double(),
        q.new_zeros(1, 1, 4, 4).double(),
        beta=arrays["beta"].to(device).double(),
    )
    assert_near(values, expected, 0.01)


def each_sequence(q, ends, state, **arrays):
    parts = [
        token_loop(
            **{name: x[:, :, start:end] for name, x in (arrays | {"q": q}).items()},
            state=state[i, None],
        )
        for i, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()]))
    ]
    values, states = zip(*parts, strict=True)
    return functional.pad(torch.cat(values, 2), (0, 0, 0, q.shape[2] - ends[-1])), torch.cat(states)


@pytest.mark.parametrize(("decay", "delta"), [("head", True), ("channel", False)])
def test_packed_sequences_have_their_own_states(device, decay, delta):
    arrays = drawn(100, decay, delta, (1, 1, 2), sequences=5)
    for ends in [0, 1, 64, 64, 93], [16, 32, 33, 100, 100], [0, 0, 0, 0, 100]:
        check(arrays, device, reference=each_sequence, ends=torch.tensor(ends, device=device))


def test_a_nan_stays_in_its_sequence(device):
    arrays = {name: x.to(device) for name, x in drawn(40, "head", True, sequences=2).items()}
    ends = torch.tensor([7, 35], device=device)
    clean = wf.linear_attention(**arrays, ends=ends)
    arrays["k"][:, :, [3, 38]] = math.nan
    spoilt = wf.linear_attention(**arrays, ends=ends)
    assert spoilt[:, :, 3:7].isnan().all()
    assert torch.equal(spoilt[:, :, 7:], clean[:, :, 7:])


@on(*EVERYWHERE)
def test_nans_after_the_last_sequence_reach_no_gradient(device):
    arrays = drawn(100, "head", True) | {"scale": torch.tensor(0.3)}
    cotangent = torch.randn(1, 1, 100, 4)
    for x in [cotangent, *(arrays[name] for name in ("q", "k", "v", "log_decay", "beta"))]:
        x[:, :, 70:] = math.nan
    arrays = {name: x.to(device, torch.bfloat16).requires_grad_() for name, x in arrays.items()}
    values = wf.linear_attention(**arrays, ends=torch.tensor([70], device=device))
    found = torch.autograd.grad(values, list(arrays.values()), cotangent.to(values))
    assert all(x.isfinite().all() for x in found)


def test_no_tokens_leave_the_state_alone():
    arrays = drawn(0, "head", True)
    values, state = wf.linear_attention(**arrays, return_state=True)
    assert values.shape == (1, 1, 0, 4)
    assert torch.equal(state, arrays["state"])


def test_gates_broadcast_and_the_scale_has_a_gradient(device):
    arrays = drawn(20, None, False, (2, 2, 2))
    arrays |= {"log_decay": -torch.rand(1, 2, 1), "scale": torch.tensor(0.3)}

    def reference(log_decay, **others):
        return token_loop(log_decay=log_decay.expand(1, 2, 20), **others)

    check(arrays, device, reference=reference)


def test_second_derivatives():
    arrays = drawn(130, "head", True, sizes=(2, 2))
    inputs = [x.double().requires_grad_() for x in arrays.values()]
    named = dict(zip(arrays, inputs, strict=True))

    def curvatures(values):
        slopes = torch.autograd.grad(values.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in slopes), inputs)

    ours, theirs = curvatures(wf.linear_attention(**named)), curvatures(token_loop(**named)[0])
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair, 1e-11)


def test_autocast_narrows_the_tokens_but_not_the_state():
    arrays = drawn(20, "head", True)
    with torch.autocast("cpu", torch.bfloat16):
        ours = wf.linear_attention(**arrays, return_state=True)
    narrow = arrays | {name: arrays[name].bfloat16() for name in "qkv"}
    torch.testing.assert_close(ours, wf.linear_attention(**narrow, return_state=True))


@pytest.mark.both_paths
@pytest.mark.emulate_as("rtx3090", delta=True)
@pytest.mark.parametrize(("decay", "delta"), FORMS)
@on(*KERNELS)
def test_the_kernels_agree(device, decay, delta):
    arrays = drawn(140, decay, delta, sizes=(72, 80))
    if decay:
        arrays["log_decay"][:, :, 30] = -math.inf
    check(arrays, device, torch.bfloat16)


@pytest.mark.both_paths
@pytest.mark.parametrize(
    ("heads", "sizes", "dtype"),
    [
        ((1, 2, 4), (20, 6), torch.bfloat16),
        ((4, 1, 2), (16, 136), torch.float16),
        ((1, 1, 1), (256, 8), torch.bfloat16),
    ],
    ids=["key groups", "query groups", "wide keys"],
)
@on(*KERNELS)
def test_the_kernels_take_any_heads(device, heads, sizes, dtype):
    check(drawn(70, "head", True, heads, sizes, batch=2), device, dtype)


@on(*KERNELS)
def test_the_kernels_take_a_scale_from_memory(device):
    arrays = {name: x.to(device, torch.bfloat16) for name, x in drawn(70, "head", True).items()}
    scale = torch.tensor(0.3, device=device, requires_grad=True)
    energy = wf.linear_attention(**arrays, scale=scale).double().square().sum()
    expected = token_loop(**{name: x.double() for name, x in arrays.items()}, scale=0.3)[0]
    assert_near(energy, expected.square().sum(), 2**-7)
    assert_near(torch.autograd.grad(energy, scale)[0], 2 * energy / 0.3, 2**-7)


@pytest.mark.both_paths
@pytest.mark.parametrize(("decay", "delta"), [("head", True), ("channel", False)])
@on(*KERNELS)
def test_the_kernels_take_packed_sequences(device, decay, delta):
    arrays = drawn(200, decay, delta, (1, 1, 2), (8, 8), sequences=4)
    for ends in [0, 1, 129, 170], [64, 64, 127, 200]:
        ends = torch.tensor(ends, device=device)
        check(arrays, device, torch.bfloat16, reference=each_sequence, ends=ends)


@pytest.mark.both_paths
@pytest.mark.parametrize("decay", DECAYS[1:])
@on(*KERNELS)
def test_the_kernels_take_steep_decay_and_resets(device, decay):
    arrays = drawn(200, decay, True, sizes=(16, 8))
    arrays["log_decay"][:, :, :40] -= 20
    arrays["log_decay"][:, :, 10:30] *= 40
    arrays["log_decay"][:, :, [63, 64, 70]] = -math.inf
    gradients = check(arrays, device, torch.bfloat16)
    assert not gradients["log_decay"][arrays["log_decay"] == -math.inf].any()


@pytest.mark.parametrize("decay", DECAYS[1:])
@on(*EVERYWHERE)
def test_the_state_may_grow_as_well_as_decay(device, decay):
    """Channels that grow apart would make the delta rule itself amplify any rounding."""
    arrays = drawn(150, decay, decay == "head", sizes=(16, 8))
    arrays["log_decay"] = torch.randn_like(arrays["log_decay"])
    arrays["log_decay"][:, :, 70] = 30
    arrays["log_decay"][:, :, 71] = -30
    inputs = [x.to(device, torch.bfloat16 if n in "qkv" else None) for n, x in arrays.items()]
    named = dict(zip(arrays, inputs, strict=True))
    expected, _ = token_loop(**{name: x.double() for name, x in named.items()})
    errors = (wf.linear_attention(**named) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.isfinite().all() and errors.quantile(0.9) < 2**-6


@pytest.mark.both_paths
@on(*KERNELS)
def test_a_long_sequence_is_swept_in_pieces(device):
    arrays = drawn(12000, "head", True, sizes=(8, 8))
    arrays |= {name: arrays[name] / 200 for name in ("log_decay", "beta")}
    check(arrays, device, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.both_paths
@pytest.mark.parametrize("heads", [2, 72])
@pytest.mark.parametrize(("decay", "delta"), FORMS[2:])
def test_heads_of_128_over_many_chunks(decay, delta, heads):
    check(drawn(330, decay, delta, (1, 1, heads), (128, 128)), "cuda", torch.bfloat16)


def layer(length, decay="head", delta=True):
    tokens, gate = wf.spec((4, 16, length, 128), wf.bfloat16), wf.spec((4, 16, length))
    log_decay = gate if decay == "head" else wf.spec(tokens.shape)
    return [tokens, tokens, tokens, log_decay, *[gate] * delta]


def gradients(*arrays):
    return wf.vjp(wf.linear_attention, *arrays)[1](arrays[2])


@pytest.mark.parametrize("target", ["h200", "a100", "rtx3090"])
@pytest.mark.parametrize(
    ("function", "decay", "delta", "launches", "passes"),
    [
        (wf.linear_attention, "head", False, 2, 7.5),
        (wf.linear_attention, "head", True, 2, 8.5),
        (wf.linear_attention, "channel", True, 2, 14.5),
        (gradients, "head", True, 5, 27),
    ],
    ids=["no beta", "delta rule", "by channel", "gradients"],
)
def test_a_layer_takes_few_launches_and_passes(function, decay, delta, launches, passes, target):
    steps = wf.jit(function).explain(*layer(4096, decay, delta), target=target).steps
    assert len(steps) <= launches
    assert sum(step.bytes for step in steps) <= passes * 4 * 16 * 4096 * 128 * 2
    assert not any(step.spill_bytes for step in steps)


def test_few_heads_of_a_long_sequence_fill_the_gpu():
    tokens, gate = wf.spec((1, 8, 32768, 128), wf.bfloat16), wf.spec((1, 8, 32768))
    steps = steps_of(wf.linear_attention, *[tokens] * 3, gate, gate)
    assert all(step.blocks >= 120 for step in steps if step.family == "linear attention")


@pytest.mark.parametrize("function", [wf.linear_attention, gradients], ids=["values", "gradients"])
def test_the_workspace_grows_as_the_length_does(function):
    short, long = (
        wf.jit(function).explain(*layer(length), target="h200").workspace_bytes
        for length in (4096, 16384)
    )
    assert long <= 4.2 * short


def test_the_backward_pass_keeps_no_state():
    x = torch.randn(1, 2, 100, 16, dtype=torch.bfloat16, requires_grad=True)
    report = wf.jit(lambda x: wf.linear_attention(x, x, x) ** 2).explain(x, target="h200")
    assert sorted(kept.name for kept in report.kept) == ["input 0", "linear_attention"]


def test_a_cotangent_that_was_only_widened_is_not_copied():
    def backward(x, skip):
        def block(q):
            return (wf.linear_attention(q, x, x) + skip).astype(x.dtype)

        return wf.vjp(block, x)[1](x)

    x = wf.spec((4, 16, 4096, 128), wf.bfloat16)
    assert {step.family for step in steps_of(backward, x, wf.spec(x.shape))} == {"linear attention"}


def test_one_token_is_one_kernel():
    def decode(*arrays):
        return wf.linear_attention(*arrays, return_state=True)

    assert len(steps_of(decode, *layer(1, "channel"), wf.spec((4, 16, 128, 128)))) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": (2, 8, 4)}, "q [2, 8, 4], k [1, 2, 8, 4] and v [1, 4, 8, 6] must have 4 axes"),
        ({"k": (1, 2, 9, 4)}, "differ in length"),
        ({"k": (2, 2, 8, 4)}, "differ in batch size"),
        ({"k": (1, 2, 8, 5)}, "differ in head size"),
        ({"k": (1, 8, 8, 4)}, "value heads for each key head"),
        ({"q": (1, 6, 8, 4)}, "number of query heads"),
        ({"q": wf.spec((1, 2, 8, 4), wf.float16)}, "not float16, float32 and float32"),
        ({"beta": (1, 8, 4)}, "beta has shape [1, 8, 4], not [1, 4, 8]"),
        ({"log_decay": (4, 8)}, "log_decay has shape [4, 8], not [1, 4, 8]"),
        ({"log_decay": (1, 4, 8, 6)}, "log_decay has shape [1, 4, 8, 6], not [1, 4, 8, 4]"),
        ({"state": (1, 4, 6, 4)}, "the state has shape [1, 4, 6, 4], not [1, 4, 4, 6]"),
        ({"state": wf.spec((1, 4, 4, 6), wf.int32)}, "the state is int32, not a float"),
        ({"ends": (2,)}, "the ends must have an integer type"),
        ({"ends": wf.spec((1, 2), wf.int32)}, "the ends [1, 2] and v [1, 4, 8, 6] must be"),
        ({"scale": (2,)}, "the scale must be a scalar, not of shape [2]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    given = {"q": (1, 2, 8, 4), "k": (1, 2, 8, 4), "v": (1, 4, 8, 6)} | changes
    specs = {name: wf.spec(x) if isinstance(x, tuple) else x for name, x in given.items()}
    with pytest.raises(wf.Error, match=f"linear_attention: .*{re.escape(message)}"):
        wf.linear_attention.explain(**specs, target="h200")


@pytest.mark.parametrize("ends", [[5, 3], [-1, 8], [3, 9]])
def test_bad_ends_raise(device, ends):
    x = torch.ones(1, 1, 8, 4, device=device)
    with pytest.raises(wf.Error, match=r"ends are out of range.* 0\.\.8"):
        wf.linear_attention(x, x, x, ends=torch.tensor(ends, device=device))
        wf.synchronize()
