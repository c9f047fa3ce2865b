"""Attention's backward pass, as a kernel and by its definition, against PyTorch in float64."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import warpfuse as wf
from emulator import emulated, uncompiled
from gradient_checks import (
    EVERYWHERE,
    assert_near,
    assert_same_gradients,
    in_float64,
    on,
    variables,
)
from warpfuse import masks

pytestmark = pytest.mark.both_paths
emulate_as = pytest.mark.emulate_as
gpu = pytest.mark.gpu


def definition(q, k, v, mask=None, score=None, return_lse=False, factors=1):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    places = torch.meshgrid(
        *(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij"
    )
    scores = score(scores, *places) if score else scores
    visible = mask(*places) if mask else torch.ones_like(scores, dtype=torch.bool)
    scores = scores.where(visible, -1e300)
    values = (scores.softmax(-1) * visible * factors) @ v
    return (values, scores.logsumexp(-1)) if return_lse else values


def qkv(device, batch=2, heads=(2, 2), lengths=(150, 150), sizes=(32, 32), dtype=torch.bfloat16):
    keys = batch, heads[1], lengths[1]
    shapes = (batch, heads[0], lengths[0], sizes[0]), (*keys, sizes[0]), (*keys, sizes[1])
    return variables(device, *shapes, dtype=dtype)


def check(inputs, **options):
    return assert_same_gradients(
        lambda *x: wf.attention(*x, **options), lambda *x: definition(*x, **options), inputs
    )


SHAPES = {
    "64, grouped": ({"heads": (6, 2), "lengths": (200, 333), "sizes": (64, 64)}, masks.causal(133)),
    "128, float16": ({"sizes": (128, 128), "dtype": torch.float16}, masks.causal()),
    "96, with dq deferred": (
        {"batch": 3, "heads": (4, 1), "lengths": (260, 270), "sizes": (96, 96)},
        masks.causal(-20),
    ),
    "256": ({"batch": 1, "lengths": (260, 260), "sizes": (256, 256)}, masks.sliding_window(70)),
    "odd sizes": ({"heads": (3, 1), "lengths": (129, 65), "sizes": (37, 75)}, None),
    "160 and 224": ({"batch": 1, "lengths": (130, 140), "sizes": (160, 224)}, masks.causal()),
    "192 and 128, one query": ({"lengths": (1, 200), "sizes": (192, 128)}, None),
}


@emulate_as("a100", name="64, grouped")
@emulate_as("l40s", name="128, float16")
@emulate_as("l40s", name="256")
@emulate_as("a100", name="96, with dq deferred")
@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize("name", SHAPES)
def test_shapes(device, name):
    sizes, mask = SHAPES[name]
    check(qkv(device, **sizes), mask=mask)


@uncompiled()
@on(*EVERYWHERE)
def test_float32(device):
    inputs = qkv(device, heads=(4, 2), lengths=(40, 70), sizes=(16, 24), dtype=torch.float32)
    check(inputs, mask=masks.causal(-3))


@on(*EVERYWHERE)
def test_the_log_sum_exp_of_capped_scores(device):
    def capped(attention, tanh):
        return lambda *x: attention(*x, score=lambda s, *_: 2 * tanh(s / 2), return_lse=True)

    ours, theirs = capped(wf.attention, wf.tanh), capped(definition, torch.tanh)
    assert_same_gradients(ours, theirs, qkv(device))


@uncompiled()
@on(*EVERYWHERE)
def test_the_log_sum_exp_alone(device):
    q, k, v = qkv(device)
    assert_same_gradients(
        lambda q, k: wf.attention(q, k, v.detach(), return_lse=True)[1],
        lambda q, k: definition(q, k, v.double(), return_lse=True)[1],
        [q, k],
    )


@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize("wanted", ["q", "k", "v"])
def test_only_some_inputs_need_gradients(device, wanted):
    check([x.requires_grad_(name == wanted) for name, x in zip("qkv", qkv(device), strict=True)])


@emulate_as("l40s")
@uncompiled()
@on(*EVERYWHERE)
def test_hidden_keys_and_values_may_be_nan(device):
    lengths = torch.tensor([140, 33], device=device)
    j = torch.arange(150, device=device)
    hidden = (j >= lengths[:, None])[:, None, :, None]
    mask = masks.both(masks.documents((j // 50).repeat(2, 1)), masks.key_padding(lengths))

    def ours(q, k, v):
        # An addition, which passes on whatever gradient the hidden places get.
        poison = torch.where(hidden, torch.nan, 0).to(k)
        return wf.attention(q, k + poison, v + poison, mask)

    _, dk, dv = assert_same_gradients(ours, lambda *x: definition(*x, mask), qkv(device))
    assert not (dk * hidden).any() and not (dv * hidden).any()


@uncompiled()
@on(*EVERYWHERE)
def test_masked_rows_and_a_sequence_with_no_queries_get_exact_zeros(device):
    of_queries = torch.tensor([0] * 70 + [3] * 10 + [2] * 70, device=device)
    of_keys = torch.tensor([0] * 60 + [1] * 200 + [2] * 40, device=device)
    dq, dk, dv = check(
        qkv(device, lengths=(150, 300)), mask=lambda b, h, i, j: of_queries[i] == of_keys[j]
    )
    assert not any(x.any() for x in (dq[:, :, 70:80], dk[:, :, 60:260], dv[:, :, 60:260]))


@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize(("size", "by_score"), [(64, False), (128, True), (192, False)])
def test_queries_that_see_nothing_and_their_cotangents_may_be_nan(device, size, by_score):
    blind = torch.arange(150, device=device) % 70 == 3
    poison = torch.where(blind, torch.nan, 0)[:, None].bfloat16()
    mask = masks.both(masks.causal(), lambda b, h, i, j: ~blind[i])
    hiding = {"score": lambda s, b, h, i, j: wf.where(mask(b, h, i, j), s, -wf.inf)}
    inputs = qkv(device, 1, (2, 1), sizes=(size, size))
    q, k, v = inputs
    y = wf.attention(q, k, v, **hiding) if by_score else wf.attention(q + poison, k, v, mask)
    g, wide = torch.randn_like(y), in_float64(inputs)
    expected = torch.autograd.grad(definition(*wide, mask), wide, g.double())
    for pair in zip(torch.autograd.grad(y, inputs, g + poison), expected, strict=True):
        assert_near(*pair, 2 * torch.finfo(y.dtype).eps)


@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize("size", [128, 192])
@pytest.mark.parametrize("height", [2e3, 3e10])
def test_huge_scores_give_weights_that_sum_to_one(device, size, height):
    """In the first head one key takes all the weight, and in the second all keys tie."""
    q, k, v = (x.detach() for x in qkv(device, 1, lengths=(32, 48), sizes=(size, size)))
    q, k = q.abs() * height, k[:, :, :1].abs().repeat(1, 1, 48, 1) * height
    k[0, 0, 5] *= 2
    (dv,) = torch.autograd.grad(wf.attention(q, k, v.requires_grad_()).sum(), v)
    expected = torch.stack([(torch.arange(48) == 5) * 32.0, torch.full([48], 32 / 48)])
    assert_near(dv[0], expected[..., None].expand(2, 48, size).to(device), 2**-8)


@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize("keys", [32, 1100])  # so many are split among blocks, and unequally
@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_that_an_additive_mask_hides_has_equal_weights(device, keys, low):
    bias = torch.tensor([0, low, 0], device=device)

    def flattened(s, b, h, i, j):
        return torch.where(bias[i] == 0, s, s - s.detach())

    assert_same_gradients(
        lambda *x: wf.attention(*x, score=lambda s, b, h, i, j: s + bias[i]),
        lambda *x: definition(*x, score=flattened),
        qkv(device, 1, (1, 1), (3, keys)),
    )


@uncompiled()
@on("emulator", "cuda")
def test_a_long_score_is_called_and_not_inlined(device):
    def waves(sin):
        return lambda s, b, h, i, j: s + sin(s) + sin(s / 2 + (i - j)) + sin(0.1 * s * h)

    inputs = qkv(device, 1, lengths=(300, 300))
    ours = wf.jit(lambda *x: wf.attention(*x, masks.causal(), waves(wf.sin)))
    assert "WF_OUT_OF_LINE" in ours.explain(*inputs, target="h100").steps[-1].source
    assert_same_gradients(ours, lambda *x: definition(*x, masks.causal(), waves(torch.sin)), inputs)


@uncompiled()
@on(*EVERYWHERE)
def test_scores_that_grow_with_distance_stay_finite(device):
    inputs = qkv(device, batch=1, heads=(1, 1), lengths=(1025, 1025))
    check(inputs, mask=masks.causal(), score=lambda s, b, h, i, j: s + (i - j))


@uncompiled()
@on(*EVERYWHERE)
def test_the_layout_of_the_output_gradient_does_not_matter(device):
    inputs = qkv(device)
    y = wf.attention(*inputs)
    wide = torch.randn(2, 2, 150, 65).to(y)
    for g in (wide[..., :32].mT.contiguous().mT, wide[..., 1::2], wide[0, 0, 0, 0].expand_as(y)):
        pairs = (torch.autograd.grad(y, inputs, x, retain_graph=True) for x in (g, g.contiguous()))
        for pair in zip(*pairs, strict=True):
            assert_near(*pair, torch.finfo(y.dtype).eps)


CAPTURED = {
    "slopes": ((4,), lambda x: lambda s, b, h, i, j: s + x[h] * (j - i) / 64),
    "a table": ((4, 19), lambda x: lambda s, b, h, i, j: s + x[h, (i - j + 149) // 16]),
    "a dense bias": ((4, 150, 150), lambda x: lambda s, b, h, i, j: s + x[h, i, j]),
    "a factor for each key": ((2, 150), lambda x: lambda s, b, h, i, j: s * x[b, j]),
    "two for each query": (
        (2, 150),
        lambda x: lambda s, b, h, i, j: s * x[0, i] + x[1, i] * j / 99,
    ),
    "a table in two axes": ((10, 16), lambda x: lambda s, b, h, i, j: s + x[i // 16, j % 16]),
}


@emulate_as("l40s", name="a table")
@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize("name", CAPTURED)
def test_captured_arrays_get_gradients(device, name):
    shape, score = CAPTURED[name]

    def using(attention):
        return lambda q, k, v, x: attention(q, k, v, masks.causal(), score(x))

    inputs = qkv(device, heads=(4, 2)) + variables(device, shape)
    assert_same_gradients(using(wf.attention), using(definition), inputs)


@emulate_as("l40s", size=256)
@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize(("size", "deterministic"), [(256, False), (32, True)])
def test_a_table_that_covers_only_the_window_and_a_learned_scale(device, size, deterministic):
    window = masks.sliding_window(20, 30)

    def ours(q, k, v, table, scale):
        return wf.attention(q, k, v, window, lambda s, b, h, i, j: s * scale + table[i + 30 - j])

    def theirs(q, k, v, table, scale):
        def score(s, b, h, i, j):
            return s * scale + table[(i + 30 - j).clamp(0, 19)]

        return definition(q, k, v, window, score)

    inputs = qkv(device, lengths=(140, 171), sizes=(size, size)) + variables(device, 20, ())
    with wf.options(deterministic=deterministic):
        assert_same_gradients(ours, theirs, inputs)


@uncompiled()
@on(*EVERYWHERE)
def test_sinks_get_gradients(device):
    def using(attention, sigmoid):
        def function(q, k, v, sinks):
            values, lse = attention(q, k, v, masks.sliding_window(20), return_lse=True)
            return values * sigmoid(lse - sinks[:, None])[..., None]

        return function

    ours, theirs = wf.jit(using(wf.attention, wf.nn.sigmoid)), using(definition, torch.sigmoid)
    assert_same_gradients(ours, theirs, qkv(device) + variables(device, 2))


@emulate_as("a100", size=64)
@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize("size", [64, 200])
def test_dropout_has_the_same_mask_both_ways(device, size):
    def dropping(*inputs):
        torch.manual_seed(1)
        return wf.attention(*inputs, dropout=0.25)

    q, k, v = qkv(device, batch=1, heads=(4, 2), lengths=(150, size), sizes=(size, size))
    kept = dropping(q * 0, k, torch.eye(size).to(v).repeat(1, 2, 1, 1)) != 0
    assert 0.7 < kept.float().mean() < 0.8
    assert_same_gradients(dropping, lambda *x: definition(*x, factors=kept / 0.75), [q, k, v])


@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize(("share", "factor"), [(1e-7, 1.0), (1.0, 0.0)])
def test_dropout_of_no_weight_and_of_all(device, share, factor):
    assert_same_gradients(
        lambda *x: wf.attention(*x, dropout=share),
        lambda *x: definition(*x) * factor,
        qkv(device, batch=1, heads=(4, 2), lengths=(150, 64), sizes=(64, 64)),
    )


@uncompiled()
@on("cpu", "cuda")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float16, 1e-2)])
def test_second_derivatives(device, dtype, tolerance):
    def gradients_of(attention):
        def function(q, k, v, g):
            y = attention(q, k, v, masks.causal(-2))
            return torch.autograd.grad(y, (q, k, v), g, create_graph=True)

        return function

    inputs = qkv(device, heads=(4, 2), lengths=(20, 30), dtype=dtype)
    inputs += variables(device, inputs[0].shape, dtype=dtype)
    assert_same_gradients(gradients_of(wf.attention), gradients_of(definition), inputs, tolerance)


@uncompiled()
@on("cpu", "cuda")
def test_paged_attention(device):
    table = torch.tensor([[5, 1, 0], [2, 1, 3]], device=device)  # they share a page
    lengths, ends = torch.tensor([[6, 11], [1, 4]], device=device)

    def gathered(q, keys, values):
        parts = []
        for queries, pages, length in zip(q.split([1, 3]), table, lengths.tolist(), strict=True):
            k, v = (x[pages].flatten(0, 1)[:length] for x in (keys, values))
            heads_first = (x.transpose(0, 1)[None] for x in (queries, k, v))
            parts.append(definition(*heads_first, masks.causal(length - len(queries))))
        return torch.cat(parts, 2)[0].transpose(0, 1)

    assert_same_gradients(
        lambda *x: wf.paged_attention(*x, table, lengths, ends, masks.causal()),
        gathered,
        variables(device, (4, 4, 32), *[(6, 4, 2, 32)] * 2),
    )


@uncompiled()
@on("cpu", "cuda")
def test_deterministic_gradients_repeat_to_the_bit(device):
    length = 1000 if device == "cuda" else 300
    inputs = qkv(device, 1, (4, 2), (length, length)) + variables(device, (4, 19))

    def using(attention):
        def function(q, k, v, table):
            # The backward pass runs outside this block, and must still keep to it.
            with wf.options(deterministic=True):
                return attention(q, k, v, score=lambda s, b, h, i, j: s + table[h, (i + j) % 19])

        return function

    def gradients(order_of_blocks):
        torch.manual_seed(0)
        with emulated(order_of_blocks) if device == "cpu" else nullcontext():
            return assert_same_gradients(using(wf.attention), using(definition), inputs)

    assert all(map(torch.equal, gradients(1), gradients(2)))


@gpu
@pytest.mark.parametrize(
    ("dtype", "size", "causal"),
    [(torch.bfloat16, 64, True), (torch.float16, 128, True), (torch.bfloat16, 256, False)],
)
def test_the_error_is_at_most_twice_that_of_flash(dtype, size, causal):
    torch.manual_seed(0)
    inputs = qkv("cuda", heads=(8, 8), lengths=(2000, 2000), sizes=(size, size), dtype=dtype)
    g, mask = torch.randn_like(inputs[0]), masks.causal() if causal else None
    wide = in_float64(inputs)
    expected = torch.autograd.grad(definition(*wide, mask), wide, g.double())
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        y = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal)
    theirs = torch.autograd.grad(y, inputs, g)
    ours = torch.autograd.grad(wf.attention(*inputs, mask), inputs, g)
    for name, a, b, exact in zip("qkv", ours, theirs, expected, strict=True):
        for measure in (torch.max, torch.mean):
            assert measure((a - exact).abs()) <= 2 * measure((b - exact).abs()), name


@uncompiled()
@on("emulator", "cuda")
def test_keys_past_the_end_do_not_spoil_dq_when_all_scores_are_low(device):
    q, k, v = qkv(device, lengths=(64, 100), sizes=(64, 64))
    q, k, v = (x.detach().half().requires_grad_() for x in (q / 8 + 1, k / 8 - 2.25, v))
    (ours,) = torch.autograd.grad(wf.attention(q, k, v).sum(), (q, k))[:1]
    (right,) = torch.autograd.grad(definition(q.double(), k.double(), v.double()).sum(), q)
    # The keys' common part cancels out of dq, but for a rounding of each term.
    torch.testing.assert_close(ours, right, rtol=0, atol=8 * torch.finfo(q.dtype).eps)


@emulate_as("a100")
@uncompiled()
@on(*EVERYWHERE)
def test_heads_too_wide_for_the_backward_kernel(device):
    check(qkv(device, batch=1, lengths=(70, 90), sizes=(320, 264)), mask=masks.causal(20))


def test_wide_heads_read_their_cache_as_it_is_where_they_have_no_kernel():
    q, cache = wf.spec((64, 128, 1, 576), wf.bfloat16), wf.spec((64, 1, 4096, 576), wf.bfloat16)
    report = wf.jit(lambda q, c: wf.attention(q, c, c[..., :512])).explain(q, cache, target="a100")
    assert [step.family for step in report.steps] == ["matmul", "reduce", "matmul"]


def among_chosen(chosen, rows, keys):
    return lambda b, h, i, j: (chosen[b, h // 2, i // rows] == (j // keys)[..., None]).any(-1)


@uncompiled()
@on(*EVERYWHERE)
@pytest.mark.parametrize(("rows", "keys"), [(128, 256), (1, 48)])
def test_a_list_of_chosen_blocks(device, rows, keys):
    inputs = qkv(device, heads=(4, 2), lengths=(150, 600))
    chosen = torch.randint(-(-600 // keys), (2, 2, -(-150 // rows), 2)).to(device)
    ours = wf.jit(lambda *x: wf.attention(*x[:3], among_chosen(x[3], rows, keys)))
    theirs = partial(definition, mask=among_chosen(chosen, rows, keys))
    assert_same_gradients(lambda *x: ours(*x, chosen), theirs, inputs)


@pytest.mark.parametrize(("rows", "keys", "most"), [(128, 128, 4 << 20), (1, 64, 1 << 30)])
def test_chosen_blocks_take_a_byte_or_two_each(rows, keys, most):
    x, chosen = wf.spec((1, 16, 32768, 128), wf.bfloat16), (1, 8, 32768 // rows, 16)
    function = wf.jit(lambda x, chosen: wf.attention(x, x, x, among_chosen(chosen, rows, keys)))
    report = function.explain(x, wf.spec(chosen, wf.int32), target="h200")
    assert report.steps[-1].family == "attention" and report.workspace_bytes < most
