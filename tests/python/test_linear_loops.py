"""A `scan` that spells linear attention, against the same steps in PyTorch in float64."""

import random
import types

import pytest
import torch
from torch.nn import functional

import warpfuse as wf
from emulator import uncompiled
from gradient_checks import KERNELS, assert_near, assert_same_gradients, on, steps_of

LONG = 256
OURS = types.SimpleNamespace(
    **{name: getattr(wf, name) for name in ("einsum", "exp", "sqrt", "stack", "tanh", "where")},
    sigmoid=wf.nn.sigmoid,
    softplus=wf.nn.softplus,
    wide=lambda x: x.astype(wf.result_type(x.dtype, wf.float32)),
    like=lambda x, other: x.astype(other.dtype),
    scan=wf.scan,
)


def plain_loop(step, state, xs, axis=0, reverse=False):
    rows, ys = list(zip(*(x.unbind(axis) for x in xs), strict=True)), []
    for row in reversed(rows) if reverse else rows:
        state, y = step(state, row)
        ys.append(y)
    return state, torch.stack(ys[::-1] if reverse else ys, axis)


THEIRS = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in ("einsum", "exp", "sqrt", "stack", "tanh", "where")},
    sigmoid=torch.sigmoid,
    softplus=functional.softplus,
    wide=lambda x: x,
    like=lambda x, _: x,
    scan=plain_loop,
)


@pytest.fixture(autouse=True)
def quick():
    torch.manual_seed(0)
    with uncompiled():
        yield


def spelled_step(m, seed):
    """Each call of the step draws the same choices."""

    def step(state, token):
        pick = random.Random(seed).choice
        flipped, decay, delta = pick([0, 1]), pick([None, "head", "channel"]), pick([0, 1])
        matrix = "...vk" if flipped else "...kv"
        q, k, v, g, beta = map(m.wide, token)

        def times(a, b):
            return pick([lambda: a * b, lambda: b * a])()

        def along(x, keys):
            return x[..., None] if keys != flipped else x[..., None, :]

        def read(s, x):
            return pick([
                lambda: m.einsum(f"{matrix},...k->...v", s, x),
                lambda: m.einsum(f"...k,{matrix}->...v", x, s),
                lambda: (x[..., None, :] @ (s.mT if flipped else s))[..., 0, :],
                lambda: ((s if flipped else s.mT) @ x[..., None])[..., 0],
                lambda: times(s, along(x, True)).sum(-1 if flipped else -2),
            ])()  # fmt: skip

        def outer(key, value):
            column, row = (value, key) if flipped else (key, value)
            return pick([
                lambda: m.einsum(f"...k,...v->{matrix}", key, value),
                lambda: times(along(key, True), along(value, False)),
                lambda: column[..., None] @ row[..., None, :],
                lambda: (row[..., None] * column[..., None, :]).mT,
            ])()  # fmt: skip

        k = pick([lambda: k / m.sqrt((k * k).sum(-1)[..., None]), lambda: m.tanh(k) / 6])()
        v = pick([lambda: v, lambda: v * m.sigmoid(v), lambda: -v])()
        if decay:
            g = g[..., :1] if decay == "head" else g
            kept = pick([
                lambda: m.exp(-m.softplus(g) / 8),
                lambda: m.exp(-0.1 * m.exp(g)),
                lambda: m.sigmoid(g + 3),
                lambda: 0.8 + 0.125 * m.sigmoid(g),
                lambda: 0.9 * m.exp(-(g * g) / 16) if decay == "head" else m.exp(-abs(g) / 8),
            ])()  # fmt: skip
            state = times(state, along(kept, True))
        beta = m.sigmoid(beta)
        if not delta:
            update = pick([lambda: outer(k, v), lambda: outer(k, times(beta, v))])()
            state = pick([lambda: state + update, lambda: update + state])()
        else:
            state = pick([
                lambda: state + outer(k, times(beta, v - read(state, k))),
                lambda: outer(times(beta, k), v - read(state, k)) + state,
                lambda: state - times(beta[..., None], outer(k, read(state, k) - v)),
                lambda: state - outer(k, read(state, beta * k)) + outer(k, beta * v),
                lambda: state + outer(k, 0.5 * (v - read(state, k))),
            ])()  # fmt: skip
        y = pick([
            lambda: read(state, q),
            lambda: times(0.3, read(state, q)),
            lambda: read(state, q / 4),
            lambda: read(state, m.tanh(q)) * beta + v,
        ])()  # fmt: skip
        return state, m.like(y, token[0])

    return step


def spelled(seed, dtype, device="cpu", keys=32, length=20):
    """The function, its twin in PyTorch, and their arguments."""
    draw = random.Random(-seed)
    batch = draw.choice([(), (2,), (2, 3), (1, 2), (2, 1, 2)])
    axis, reverse = draw.randrange(len(batch) + 1), draw.random() < 0.3
    values = draw.choice([keys, 8])
    flipped = random.Random(seed).choice([0, 1])
    wide = torch.promote_types(dtype, torch.float32)
    arrays = [
        torch.randn(*batch, length, n).movedim(-2, axis) for n in (keys, keys, values, keys, 1)
    ]
    arrays = [x.to(device, dtype if i < 3 else wide) for i, x in enumerate(arrays)]
    arrays.append(torch.randn(*batch, *(keys, values)[:: 1 - 2 * flipped]).to(device, wide))

    def function(m):
        def run(*xs):
            last, ys = m.scan(spelled_step(m, seed), xs[5], xs[:5], axis, reverse)
            return last, ys, xs[3].sum() + xs[4].sum()  # the step may not use these

        return run

    return function(OURS), function(THEIRS), [x.requires_grad_() for x in arrays]


def is_rewritten(function, *arguments):
    """With `LONG` tokens. The loop is one kernel with no products, or has a launch for each."""
    steps = steps_of(function, *arguments)
    has_products = any(step.family in ("linear attention", "matmul", "library") for step in steps)
    return has_products and sum(step.runs for step in steps) < LONG


def lengthened(arrays, length):
    return [wf.spec([LONG if n == length else n for n in x.shape], x.dtype) for x in arrays]


@pytest.mark.parametrize("seed", range(40))
def test_every_spelling_becomes_linear_attention(seed):
    ours, theirs, arrays = spelled(seed, torch.float64)
    assert is_rewritten(ours, *lengthened(arrays, 20))
    assert_same_gradients(wf.jit(ours), theirs, arrays, 1e-12)


@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrower_tokens_keep_their_accuracy(dtype, seed):
    ours, theirs, arrays = spelled(seed, dtype, length=150)
    assert is_rewritten(ours, *lengthened(arrays, 150))
    assert_same_gradients(wf.jit(ours), theirs, arrays)


@on(*KERNELS)
@pytest.mark.parametrize("seed", [2, 5])
def test_the_kernels_agree(device, seed):
    ours, theirs, arrays = spelled(seed, torch.bfloat16, device, keys=64, length=40)
    assert_same_gradients(wf.jit(ours), theirs, arrays)


def delta_rule(decay=wf.exp, record=None, state_type=wf.float32):
    def function(q, k, v, g, beta):
        def step(state, token):
            q, k, v, g, beta = (x.astype(state_type) for x in token)
            state = state * decay(g if g.ndim == 3 else g[..., None])[..., None]
            error = v - wf.einsum("bhkv,bhk->bhv", state, k)
            state = state + wf.einsum("bhk,bhv->bhkv", k, beta[..., None] * error)
            y = wf.einsum("bhkv,bhk->bhv", state, q) * 0.125
            return state, y.astype(record or token[2].dtype)

        first = wf.zeros((*k.shape[:2], k.shape[3], v.shape[3]), state_type)
        return wf.scan(step, first, (q, k, v, g, beta), axis=2)[1]

    return function


def token_specs(dtype=wf.bfloat16, keys=128, length=LONG, by_channel=False):
    tokens, gates = wf.spec((4, 16, length, keys), dtype), wf.spec((4, 16, length))
    return tokens, tokens, tokens, wf.spec(tokens.shape) if by_channel else gates, gates


def costs(function, *arguments):
    steps = steps_of(function, *arguments)
    return sum(step.runs for step in steps), sum(step.runs * step.bytes for step in steps)


@pytest.mark.parametrize("by_channel", [False, True])
def test_the_loop_costs_what_the_function_does_in_both_passes(by_channel):
    def direct(q, k, v, g, beta):
        return wf.linear_attention(q, k, v, g, beta, scale=0.125)

    def gradient(function):
        return wf.grad(lambda *xs: wf.sum(function(*xs[:5]) * xs[5]), argnums=(0, 1, 2, 3, 4))

    specs = token_specs(length=1024, by_channel=by_channel)
    for change, arguments in (lambda f: f, specs), (gradient, (*specs, specs[0])):
        ours, theirs = (costs(change(f), *arguments) for f in (delta_rule(), direct))
        assert ours[0] <= theirs[0] + 4
        assert ours[1] <= 1.02 * theirs[1]


@pytest.mark.parametrize(
    ("dtype", "record"), [(wf.float32, wf.bfloat16), (wf.bfloat16, wf.float32), (wf.float16, None)]
)
def test_products_round_nothing_unless_tokens_and_records_are_bfloat16(dtype, record):
    function, specs = delta_rule(record=record), token_specs(dtype, keys=32)
    assert is_rewritten(function, *specs)
    precisions = {step.precision for step in steps_of(function, *specs) if step.precision}
    assert precisions == {"native float32"}


@pytest.mark.parametrize(
    "decay",
    [
        lambda g: g,
        wf.tanh,
        lambda g: 2 * wf.nn.sigmoid(g),
        lambda g: -wf.nn.sigmoid(g),
        lambda g: 1 / wf.nn.sigmoid(g),
        lambda g: 1 - wf.where(g * -1 > 0, g, 0),
        lambda g: wf.clip(g, 0, 1),  # it has a slope at 0
    ],
)
def test_a_decay_that_may_be_negative_or_large_stays_a_loop(decay):
    assert not is_rewritten(delta_rule(decay), *token_specs(keys=32))


def test_a_state_that_is_rounded_in_each_step_stays_a_loop():
    assert not is_rewritten(delta_rule(state_type=wf.bfloat16), *token_specs(keys=32))


@pytest.mark.parametrize(("keys", "by_channel"), [(16, False), (31, False), (31, True)])
def test_a_small_state_stays_one_kernel(keys, by_channel):
    (kernel,) = steps_of(delta_rule(), *token_specs(keys=keys, by_channel=by_channel))
    assert kernel.family == "recurrence"
    assert is_rewritten(delta_rule(), *token_specs(keys=32, by_channel=by_channel))


def recall(m, state, x):
    return m.einsum("hkv,hk->hv", state, x)


def write(key, value):
    return key[:, :, None] * value[:, None]


def updated(m, update, record=None):
    def step(state, token):
        q, k, v, g = token
        after = update(m, state, k / 8, v, m.sigmoid(g))
        return after, record(m, state, after, q) if record else recall(m, after, q)

    return lambda state, *xs: m.scan(step, state, xs)


def plain_update(m, s, k, v, a):
    return s + write(k, v)


NEAR_MISSES = {
    "reads the earlier state": (plain_update, lambda m, s, after, q: recall(m, s, q)),
    "reads the other axis": (
        lambda m, s, k, v, a: s + write(k, v - recall(m, s, k)),
        lambda m, s, after, q: recall(m, after.mT, q),
    ),
    "records the state too": (plain_update, lambda m, s, after, q: recall(m, after, q) + s[:, 0]),
    "decays the values": (lambda m, s, k, v, a: s * a[:, None] + write(k, v), None),
    "transposes": (lambda m, s, k, v, a: s.mT + write(k, v), None),
    "erases another key": (lambda m, s, k, v, a: s + write(k, v - recall(m, s, k * a)), None),
    "erases before the decay": (
        lambda m, s, k, v, a: s * a[:, :, None] + write(k, v - recall(m, s, k)),
        None,
    ),
    "erases across": (lambda m, s, k, v, a: s + write(k, v) - write(recall(m, s, k), k), None),
    "gates each value": (lambda m, s, k, v, a: s + write(k, a * (v - recall(m, s, k))), None),
    "is not linear": (lambda m, s, k, v, a: s + write(k, v - m.tanh(recall(m, s, k))), None),
    "writes twice": (lambda m, s, k, v, a: s + write(k, v) + write(a, k), None),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_step_that_is_nearly_the_recurrence_keeps_its_meaning(name):
    arrays = [torch.randn(2, 32, 32).double(), *torch.randn(4, 20, 2, 32).double()]
    ours, theirs = (updated(m, *NEAR_MISSES[name]) for m in (OURS, THEIRS))
    for pair in zip(wf.jit(ours)(*arrays), theirs(*arrays), strict=True):
        assert_near(*pair, 1e-12)


def mamba2(m):
    def function(state, x, b, c, dt, a_log, skip):
        def step(state, token):
            x, b, c, dt, kept = token
            state = state * kept[..., None, None] + m.einsum("bh,bhp,bn->bhpn", dt, x, b)
            return state, m.einsum("bhpn,bn->bhp", state, c) + skip[:, None] * x

        dt = m.softplus(dt)
        return m.scan(step, state, (x, b, c, dt, m.exp(dt * -m.exp(a_log))), 1)

    return function, [
        (2, 3, 8, 32),
        (2, 20, 3, 8),
        (2, 20, 32),
        (2, 20, 32),
        (2, 20, 3),
        (3,),
        (3,),
    ]


def grouped_queries(m):
    def function(state, q, k, v, scale):
        def step(state, token):
            state = 0.9 * state + write(*token[1:])
            return state, (token[0] @ state * scale).reshape(-1)

        return m.scan(step, state, (q, k, v))

    return function, [(2, 32, 8), (20, 2, 3, 32), (20, 2, 32), (20, 2, 8), ()]


def projections_and_resets(m):
    def function(state, x, w, marks):
        def step(state, token):
            qkv = (token[0] @ w).reshape(2, 3, 32)
            state = state * token[1][:, None, None] + write(qkv[:, 1], qkv[:, 2])
            return state, m.stack([recall(m, state, qkv[:, 0]), qkv[:, 2]])

        return m.scan(step, state, (x, marks > -1))

    return function, [(2, 32, 32), (20, 8), (8, 192), (20, 2)]


@pytest.mark.parametrize("layer", [mamba2, grouped_queries, projections_and_resets])
def test_layers(layer):
    (ours, shapes), (theirs, _) = layer(OURS), layer(THEIRS)
    arrays = [torch.randn(shape).double() for shape in shapes]
    assert is_rewritten(ours, *lengthened(arrays, 20))
    for x in arrays[: 3 if layer is projections_and_resets else None]:
        x.requires_grad_()
    assert_same_gradients(wf.jit(ours), theirs, arrays, 1e-12)


def test_one_chunk_in_an_outer_loop_may_start_from_a_state_that_never_changes():
    def function(m):
        def run(first, q, k, v, rates):
            def layer(v, rate):
                def step(state, token):
                    q, k, v = token
                    state = m.sigmoid(rate[0]) * state + k[:, None] * v
                    return state, (state * q[:, None]).sum(0)

                return (m.scan(step, first, (q, k, v))[1] / 16,) * 2

            return m.scan(layer, v, (rates,))

        return run

    shapes = [(32, 8), (16, 32), (16, 32), (16, 8), (3,)]
    arrays = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert_same_gradients(wf.jit(function(OURS)), function(THEIRS), arrays, 1e-12)
