"""Attention that is written as plain array math is found, and still means what its formula says."""

import math
import random
from functools import partial

import pytest
import torch

import warpfuse as wf
from emulator import uncompiled
from gradient_checks import (
    EVERYWHERE,
    assert_near,
    assert_same_gradients,
    in_float64,
    on,
    variables,
)

pytestmark = pytest.mark.both_paths
emulate_as = pytest.mark.emulate_as


class Torch:
    """PyTorch under our names, for the formulas' reference in float64."""

    def __init__(self, device):
        self.nn, self.max, self.repeat = self, torch.amax, torch.repeat_interleave
        self.arange, self.ones = (partial(f, device=device) for f in (torch.arange, torch.ones))

    def __getattr__(self, name):
        return getattr(torch, name)

    def astype(self, x, dtype):
        return x


def families(function, *arrays, target="h200"):
    report = wf.jit(partial(function, wf)).explain(*arrays, target=target)
    return [step.family for step in report.steps]


def check(formula, inputs, tolerance=None):
    """Inference goes through the planner's search, and training through the one before it."""
    ours, theirs = wf.jit(partial(formula, wf)), partial(formula, Torch(inputs[0].device))
    assert_same_gradients(ours, theirs, inputs, tolerance)
    with torch.no_grad():
        assert_near(ours(*inputs), theirs(*in_float64(inputs)), tolerance or 2**-6)


def stores_no_scores(formula, *shapes):
    def gradients(*arrays):
        value, pullback = wf.vjp(partial(formula, wf), *arrays)
        return pullback(value)

    specs = [wf.spec(shape, wf.bfloat16) for shape in shapes]
    with uncompiled():
        report = wf.jit(gradients).explain(*specs, target="h200")
    found = [step.family for step in report.steps]
    return found.count("attention") >= 2 and {"matmul", "library"}.isdisjoint(found)


def causal(xp, scores):
    return xp.arange(scores.shape[-2])[:, None] >= xp.arange(scores.shape[-1])


# ---- Any spelling

PRODUCTS = [
    lambda xp, q, k: q @ k.mT,
    lambda xp, q, k: (k @ q.mT).mT,
    lambda xp, q, k: xp.einsum("bhid,bhjd->bhij", q, k),
    lambda xp, q, k: xp.einsum("bhjd,bhid->bhij", k, q),
    lambda xp, q, k: xp.astype(q, wf.float32) @ xp.astype(k, wf.float32).mT,
    lambda xp, q, k: (q.reshape(-1, *q.shape[2:]) @ k.reshape(-1, *k.shape[2:]).mT).reshape(
        *q.shape[:3], -1
    ),
]
SCALES = [
    lambda product, q, k: product(q, k) * 0.25,
    lambda product, q, k: 0.25 * product(q, k),
    lambda product, q, k: product(q, k) / math.sqrt(16),
    lambda product, q, k: product(q * 0.25, k),
    lambda product, q, k: product(q / 2, 0.5 * k),
]
MASKS = [
    lambda xp, s: s,
    lambda xp, s: xp.where(causal(xp, s), s, -math.inf),
    lambda xp, s: xp.where(~causal(xp, s), -math.inf, s),
    lambda xp, s: xp.where(causal(xp, s), s, -1e30),
    lambda xp, s: xp.where(xp.tril(xp.ones(s.shape[-2:])) == 0, -math.inf, s),
    lambda xp, s: s + xp.where(causal(xp, s), 0.0, -math.inf),
    lambda xp, s: xp.where(causal(xp, s), 0.0, -1e9) + s,
]


def terms_of(xp, s):
    return xp.exp(s - xp.max(s, axis=-1, keepdims=True))


def total_of(xp, terms):
    return xp.sum(terms, axis=-1, keepdims=True)


SOFTMAXES = [
    lambda xp, s, mix: mix(xp.nn.softmax(s, -1)),
    lambda xp, s, mix: mix(xp.nn.softmax(s.mT, -2).mT),
    lambda xp, s, mix: mix(xp.nn.softmax(xp.astype(s, wf.float32), -1)),
    lambda xp, s, mix: mix(xp.exp(xp.nn.log_softmax(s, -1))),
    lambda xp, s, mix: mix(xp.exp(s - xp.nn.logsumexp(s, -1, True))),
    lambda xp, s, mix: mix(terms_of(xp, s) / total_of(xp, terms_of(xp, s))),
    lambda xp, s, mix: mix(1 / total_of(xp, xp.exp(s)) * xp.exp(s)),
    lambda xp, s, mix: mix(terms := terms_of(xp, s)) / total_of(xp, terms),
]
MIXES = [
    lambda xp, w, v: w @ v,
    lambda xp, w, v: (v.mT @ w.mT).mT,
    lambda xp, w, v: xp.einsum("bhij,bhjd->bhid", w, v),
    lambda xp, w, v: xp.einsum("bhjd,bhij->bhid", v, w),
]


def spelling(seed):
    choose = random.Random(seed).choice
    product, scale, mask, softmax, mix = map(choose, (PRODUCTS, SCALES, MASKS, SOFTMAXES, MIXES))

    def formula(xp, q, k, v):
        def mixed(weights):
            return mix(xp, xp.astype(weights, v.dtype) if weights.dtype != v.dtype else weights, v)

        result = softmax(xp, mask(xp, scale(partial(product, xp), q, k)), mixed)
        return xp.astype(result, v.dtype) if result.dtype != v.dtype else result

    return formula, mask is not MASKS[0]


@pytest.mark.parametrize("seed", range(60))
def test_any_spelling_has_the_plan_of_attention(seed):
    formula, is_causal = spelling(seed)
    specs = [wf.spec((2, 16, 4096, 16), wf.bfloat16)] * 3
    (step,) = wf.jit(partial(formula, wf)).explain(*specs, target="h200").steps[-1:]
    assert families(formula, *specs) == families(
        lambda xp, *x: wf.attention(*x, wf.masks.causal() if is_causal else None), *specs
    )
    assert step.flops == pytest.approx(4 * 32 * 4096**2 * 16 / (1 + is_causal), rel=0.02)


@emulate_as("l40s", seed=0)
@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize("seed", range(12))
def test_any_spelling_matches_its_definition(device, seed):
    shapes = [(2, 2, 140, 16)] * 3
    check(spelling(seed)[0], variables(device, *shapes, dtype=torch.bfloat16))


# ---- What may lie between the products


def scaled(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def masked(xp, s, fill=-math.inf):
    return xp.where(causal(xp, s), s, fill)


def grouped(xp, q, k, v):
    s = xp.einsum("bihgd,bjhd->bhgij", q, k) / 4
    return xp.einsum("bhgij,bjhd->bihgd", xp.nn.softmax(masked(xp, s), -1), v)


def repeated(xp, q, k, v):
    k, v = (
        xp.broadcast_to(x[:, :, None], (2, 2, 3, *x.shape[2:])).reshape(2, 6, *x.shape[2:])
        for x in (k, v)
    )
    return xp.nn.softmax(masked(xp, scaled(q, k)), -1) @ v


def with_sinks(xp, q, k, v, sinks):
    s = masked(xp, scaled(q, k))
    both = xp.concat([s, xp.broadcast_to(sinks[:, None, None], (*s.shape[:3], 1))], axis=-1)
    both = both - xp.max(both, axis=-1, keepdims=True)
    return xp.nn.softmax(both, -1)[..., :-1] @ v


def alibi(xp, q, k, v):
    distance = xp.arange(k.shape[2]) - xp.arange(q.shape[2])[:, None]
    s = scaled(q, k) + distance / (8 + 8 * xp.arange(q.shape[1])[:, None, None])
    return xp.astype(xp.nn.softmax(masked(xp, s), -1), v.dtype) @ v


def left_padded(xp, q, k, v):
    """Its first rows hide every key, and so weigh them all alike."""
    s = scaled(q, k)
    shown = causal(xp, s) & (xp.arange(k.shape[2]) >= 135 * xp.arange(2)[:, None, None, None])
    return xp.nn.softmax(xp.where(shown, s, -1e30), -1) @ v


def zeroed_again(xp, q, k, v, fill=-1e30):
    s = scaled(q, k)
    shown = xp.arange(q.shape[2])[:, None] > xp.arange(k.shape[2])
    return xp.where(shown, xp.nn.softmax(xp.where(shown, s, fill), -1), 0) @ v


def masked_terms(xp, q, k, v):
    terms = terms_of(xp, s := scaled(q, k)) * causal(xp, s)
    return terms / total_of(xp, terms) @ v


def gaussian(xp, x, y, v):
    squares = [xp.sum(xp.astype(p, wf.float32) ** 2, axis=-1) for p in (x, y)]
    distances = squares[0][..., None] + squares[1][..., None, :] - 2 * x @ y.mT
    return xp.astype(xp.exp(-distances / 32), v.dtype) @ v


QKV = [(2, 2, 140, 16), (2, 2, 200, 16), (2, 2, 200, 24)]
CHAINS = {
    "grouped heads": (grouped, [(2, 140, 2, 3, 16), *[(2, 140, 2, 16)] * 2]),
    "repeated heads": (repeated, [(2, 6, 70, 16), *[(2, 2, 70, 16)] * 2]),
    "no batch": (lambda xp, q, k, v: xp.nn.softmax(scaled(q, k), -1) @ v, [x[2:] for x in QKV]),
    "shared keys": (
        lambda xp, q, k, v: xp.nn.softmax(masked(xp, scaled(q, k)), -1) @ v,
        [QKV[0], (200, 16), (200, 24)],
    ),
    "one query, split keys": (
        lambda xp, q, k, v: xp.nn.softmax(scaled(q, k), -1) @ v,
        [(1, 2, 1, 16), *[(1, 2, 1100, 16)] * 2],
    ),
    "soft cap": (
        lambda xp, q, k, v: xp.nn.softmax(masked(xp, 2 * xp.tanh(scaled(q, k) / 2)), -1) @ v,
        QKV,
    ),
    "learned bias": (
        lambda xp, q, k, v, bias: xp.nn.softmax(scaled(q, k) + bias, -1) @ v,
        [*QKV, (2, 140, 200)],
    ),
    "head weights": (
        lambda xp, q, k, v: (xp.nn.softmax(scaled(q, k), -1) * xp.arange(1, 3)[:, None, None]) @ v,
        QKV,
    ),
    "ALiBi": (alibi, QKV),
    "sinks": (with_sinks, [*QKV, (2,)]),
    "left padded": (left_padded, QKV),
    "zeroed again": (zeroed_again, QKV),
    "masked terms": (masked_terms, QKV),
    "sigmoid": (lambda xp, q, k, v: xp.nn.sigmoid(masked(xp, scaled(q, k) - 2)) @ v, QKV),
    "squared ReLU": (lambda xp, q, k, v: masked(xp, xp.nn.relu(scaled(q, k)) ** 2, 0) @ v, QKV),
    "linear": (lambda xp, q, k, v: xp.tril(q @ k.mT) @ v, QKV),
    "Gaussian": (gaussian, QKV),
    "two layers": (
        lambda xp, x, a, b, bias: xp.tanh(x @ a.mT / 8 + bias) @ b,
        [(3, 50, 64), (250, 64), (250, 64), (250,)],
    ),
    "two layers, split": (
        lambda xp, x, a, b: xp.nn.relu(x @ a.mT) @ b,
        [(100, 32), (1100, 32), (1100, 32)],
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains_store_no_scores(name):
    formula, shapes = CHAINS[name]
    assert stores_no_scores(formula, *shapes)


@emulate_as("l40s", name="squared ReLU")
@emulate_as("a100", name="two layers")
@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize("name", CHAINS)
def test_chains_match_their_definitions(device, name):
    formula, shapes = CHAINS[name]
    check(formula, variables(device, *shapes, dtype=torch.bfloat16))


@emulate_as("a100", keys=200)
@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize("keys", [200, 1100])
def test_a_row_that_sees_no_key_is_nan(device, keys):
    def formula(q, k, v):
        s = q @ k.mT
        return wf.nn.softmax(wf.where(wf.arange(5)[:, None] > wf.arange(keys), s, -math.inf)) @ v

    q, k, v = (torch.randn(n, 16, device=device).bfloat16() for n in (5, keys, keys))
    assert "attention" in families(lambda xp, *x: formula(*x), q, k, v)
    out = wf.jit(formula)(q, k, v)
    assert out[0].isnan().all() and torch.equal(out[1], v[0]) and out[1:].isfinite().all()


@uncompiled()
@on(*EVERYWHERE)
def test_empty_rows_that_are_zeroed_stay_zero(device):
    inputs = variables(device, *QKV, dtype=torch.bfloat16)
    out = wf.jit(partial(zeroed_again, wf, fill=-math.inf))(*inputs)
    assert not out[:, :, 0].any() and out.isfinite().all()


@uncompiled()
@on(*EVERYWHERE)
def test_a_finite_fill_counts_where_a_bias_is_lower(device):
    def formula(xp, q, k, v, padding):
        return xp.nn.softmax(xp.where(causal(xp, s := scaled(q, k)), s, -1e9) + padding, -1) @ v

    padding = torch.zeros(200, device=device, dtype=torch.bfloat16)
    padding[:3] = -math.inf
    check(formula, [*variables(device, *QKV, dtype=torch.bfloat16), padding])


@uncompiled()
@on("emulator", "cuda")
def test_a_score_equals_its_stored_copy(device):
    def best_value(q, k, v, best):
        return wf.nn.softmax(wf.where((s := q @ k.mT) == best, s, -math.inf)) @ v

    q, k, v = (torch.randint(-40, 40, (n, 16), device=device).bfloat16() for n in (70, 90, 90))
    best = (q.double() @ k.double().mT).amax(-1, keepdim=True).bfloat16()
    assert "attention" in families(lambda xp, *x: best_value(*x), q, k, v, best)
    assert wf.jit(best_value)(q, k, v, best).isfinite().all()


def test_values_may_come_of_each_others_weights():
    def crossed(xp, q, k, v):
        a, b = wf.nn.softmax(q @ k.mT), wf.nn.softmax(k @ (q + v).mT)
        return a @ (v * wf.sum(b, axis=-2)[..., None]), b @ (v * wf.sum(a, axis=-2)[..., None])

    with uncompiled():
        assert "attention" in families(crossed, *[wf.spec((2, 128, 16), wf.bfloat16)] * 3)


def with_weights(xp, q, k, v):
    weights = xp.nn.softmax(masked(xp, scaled(q, k)), -1)
    return weights @ v, weights


def test_wanted_weights_are_an_epilogue():
    specs = [wf.spec((2, 8, 512, 64), wf.bfloat16)] * 3
    report = wf.jit(partial(with_weights, wf)).explain(*specs, target="h200")
    assert [step.family for step in report.steps] == ["attention", "matmul"]
    assert report.workspace_bytes < 1 << 20


@uncompiled()
@on(*EVERYWHERE)
def test_wanted_weights_are_right(device):
    inputs = variables(device, *QKV, dtype=torch.bfloat16)
    ours, theirs = wf.jit(partial(with_weights, wf)), partial(with_weights, Torch(device))
    assert_same_gradients(ours, theirs, inputs)
    with torch.no_grad():
        for pair in zip(ours(*inputs), theirs(*in_float64(inputs)), strict=True):
            assert_near(*pair, 2**-6)


def test_a_value_beside_the_loss_shares_its_kernel():
    def loss(q, k, v):
        out = wf.nn.softmax(masked(wf, scaled(q, k))) @ v
        return wf.sum(out**2), out

    specs = [wf.spec(shape, wf.bfloat16) for shape in QKV]
    report = wf.grad(loss, (0, 1, 2), has_aux=True).explain(*specs, target="h200")
    assert [step.family for step in report.steps].count("attention") == 2


def among_the_best(q, k, v):
    s = q @ k.mT
    return wf.nn.softmax(wf.where(s >= wf.sort(s)[..., -4, None], s, -math.inf)) @ v


NO_CHAINS = {
    "softmax over the queries": lambda q, k, v: wf.nn.softmax(q @ k.mT, -2) @ v,
    "softmax over both": lambda q, k, v: wf.nn.softmax(q @ k.mT, (-2, -1)) @ v,
    "shifted keys": lambda q, k, v: wf.nn.softmax(q @ k.mT)[..., ::-1] @ v,
    "another total": lambda q, k, v: wf.exp(s := q @ k.mT) / total_of(wf, wf.exp(s / 2)) @ v,
    "a larger total": lambda q, k, v: (t := wf.exp(q @ k.mT)) / (total_of(wf, t) + 1e-6) @ v,
    "a threshold from the scores": among_the_best,
    "dropout": lambda q, k, v: wf.nn.dropout(wf.nn.softmax(q @ k.mT)) @ v,
    "the scores too": lambda q, k, v: (wf.nn.softmax(s := q @ k.mT) @ v, s),
    "activations too": lambda q, k, v: ((h := wf.nn.relu(q @ k.mT)) @ v, h),
    "float32 with no softmax": lambda *x: wf.nn.relu(x[0].astype(wf.float32) @ x[1].mT) @ x[2],
}


@uncompiled()
@pytest.mark.parametrize("name", NO_CHAINS)
def test_other_formulas_stay_as_they_are(name):
    specs = [wf.spec(shape, wf.bfloat16) for shape in QKV]
    assert "attention" not in families(lambda xp, *x: NO_CHAINS[name](*x), *specs)


@pytest.mark.parametrize("length", [4096, 8192, 65536])
def test_sigmoid_attention_fuses_at_any_length(length):
    specs = [wf.spec((2, 16, length, 128), wf.bfloat16)] * 3
    assert families(lambda xp, q, k, v: wf.nn.sigmoid(q @ k.mT - 8) @ v, *specs) == ["attention"]


@pytest.mark.parametrize(
    ("widths", "target", "fuses"),
    [
        ((128, 512, 128), "h200", True),
        ((128, 512, 128), "rtx5090", True),
        ((128, 512, 128), "b200", False),
        ((256, 1024, 256), "h200", False),
        ((128, 16, 128), "h200", False),
    ],
)
def test_two_layers_fuse_where_that_is_predicted_to_gain(widths, target, fuses):
    def layers(xp, x, a, b):
        return wf.nn.relu(x @ a.mT) @ b.mT

    shapes = (2**21, widths[0]), widths[1::-1], widths[:0:-1]
    found = families(layers, *(wf.spec(shape, wf.bfloat16) for shape in shapes), target=target)
    assert ("attention" in found) == fuses
    assert not stores_no_scores(layers, *shapes)  # four tiles of keys would be all its blocks
