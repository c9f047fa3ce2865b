"""Attention through the Python API, against its definition in float64 and against PyTorch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import warpfuse as wf
from attention_variants import BATCH, HEADS, MASKS, SCORES
from emulator import emulated
from warpfuse import _captures, masks

pytestmark = pytest.mark.both_paths
gpu = pytest.mark.gpu
SHIFT = torch.zeros((), dtype=torch.int64)


def randn(device, *shapes, dtype=None):
    """By default bfloat16 on the GPU, which fuses, and float32 on the CPU, which compiles less."""
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype, device=device) for shape in shapes]


def definition(q, k, v, visible=True, bias=0, scale=None):
    """The values and the log-sum-exp."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + bias
    scores = scores.where(torch.as_tensor(visible, device=q.device), -torch.inf)
    return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1)


def paged_definition(q, keys, values, table, lengths, ends):
    """Causal."""
    result = torch.zeros_like(q, dtype=torch.float64)
    for pages, length, start, end in zip(table, lengths, [0, *ends], ends, strict=False):
        j = torch.arange(length, device=q.device)
        k, v = (x[pages[j // x.shape[1]], j % x.shape[1]] for x in (keys, values))
        heads_first = (x.transpose(0, 1)[None] for x in (q[start:end], k, v))
        visible = j <= j[length - (end - start) :, None]
        result[start:end] = definition(*heads_first, visible)[0][0].transpose(0, 1)
    return result


def assert_close(actual, expected, dtype=None):
    # Weights are rounded to the inputs' type, so the error follows the size of the values, about 1.
    tolerance = max(torch.finfo(dtype or actual.dtype).eps, 2e-5)
    wf.synchronize()
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


def positions(device, queries, keys):
    return torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)


@pytest.fixture
def traces(monkeypatch):
    """Gains an item with each trace."""
    traced, trace = [], _captures.trace
    monkeypatch.setattr(_captures, "trace", lambda *parts: traced.append(1) or trace(*parts))
    return traced


def test_grouped_heads_a_value_size_a_scale_and_the_log_sum_exp(device):
    q, k, v = randn(device, (2, 14, 70, 31), (2, 2, 150, 31), (2, 2, 150, 40))
    values, lse = wf.attention(q, k, v, scale=0.25, return_lse=True)
    expected = definition(q, k, v, scale=0.25)
    assert (values.dtype, lse.dtype) == (q.dtype, torch.float32)
    assert_close(values, expected[0])
    assert_close(lse, expected[1], q.dtype)


def test_float64_from_numpy():
    arrays = randn("cpu", *[(1, 2, 9, 8)] * 3, dtype=torch.float64)
    result = wf.attention(*(x.numpy() for x in arrays))
    np.testing.assert_allclose(result, definition(*arrays)[0], atol=1e-14)


READY_MASKS = {
    "causal": lambda i, j, n, ids: (masks.causal(-30), j <= i - 30),
    "window": lambda i, j, n, ids: (masks.sliding_window(9, 2), (j <= i + 2) & (j > i - 7)),
    "prefix": lambda i, j, n, ids: (masks.prefix(20), (j <= i) | (j < 20)),
    "prefixes": lambda i, j, n, ids: (masks.prefix(n), (j <= i) | (j < n.view(2, 1, 1, 1))),
    "padded documents": lambda i, j, n, ids: (
        masks.both(masks.documents(ids), masks.key_padding(n)),
        (ids[:, None, :, None] == ids[:, None, None]) & (j < n.view(2, 1, 1, 1)),
    ),
    "an array": lambda i, j, n, ids: ((i + j) % 3 == 0,) * 2,
    "True": lambda i, j, n, ids: (lambda b, h, i, j: True, True),
    "False": lambda i, j, n, ids: (lambda b, h, i, j: False, False),
}


@pytest.mark.parametrize("name", READY_MASKS)
def test_masks_bare_and_captured_by_jit(device, name):
    q, k, v = randn(device, *[(2, 2, 150, 16)] * 3)
    i, j = positions(device, 150, 150)
    lengths = torch.tensor([140, 33], device=device)
    mask, visible = READY_MASKS[name](i, j, lengths, j // lengths[:, None])
    expected, _ = definition(q, k, v, visible)
    assert_close(wf.attention(q, k, v, mask), expected)
    assert_close(wf.jit(lambda *qkv: wf.attention(*qkv, mask=mask))(q, k, v), expected)


def test_fresh_functions_share_a_trace_and_their_arrays_are_live(device, traces, kernel_path):
    length = 22 if kernel_path else 21  # or the paths would share their traces too
    q, k, v = randn(device, *[(1, 2, length, 16)] * 3)
    i, j = positions(device, length, length)

    def check(slopes, lengths, factor=1.0):
        result = wf.attention(
            *(q, k, v),
            mask=masks.both(masks.causal(), masks.key_padding(lengths)),
            score=lambda s, b, h, i, j: s + factor * slopes[h] * (j - i),
        )
        bias = factor * slopes[:, None, None] * (j - i)
        assert_close(result, definition(q, k, v, (j <= i) & (j < lengths), bias)[0])

    slopes, lengths = torch.tensor([0.5, 0.1], device=device), torch.tensor([9], device=device)
    check(slopes, lengths)
    check(slopes.mul_(2), lengths.add_(3))
    check(slopes / 8, lengths - 7)
    assert len(traces) == 1
    check(slopes, lengths, factor=-1.0)
    assert len(traces) == 2


def test_nothing_that_a_mask_reads_goes_stale(monkeypatch):
    q, k, v = randn("cpu", *[(1, 2, 21, 16)] * 3)
    i, j = positions("cpu", 21, 21)
    holder, items = SimpleNamespace(shift=SHIFT), [SHIFT]
    for shift in map(torch.tensor, (2, 5)):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        holder.shift = items[0] = shift
        for mask in (
            lambda b, h, i, j: j <= i + SHIFT,
            lambda b, h, i, j: j <= i + holder.shift,
            lambda b, h, i, j: j <= i + items[0],
            lambda b, h, i, j, shift=shift: j <= i + shift,
            lambda b, h, i, j, *, shift=shift: j <= i + shift,
        ):
            assert_close(wf.attention(q, k, v, mask), definition(q, k, v, j <= i + shift)[0])


def test_a_bare_scale_is_a_constant():
    x = wf.spec((1, 2, 256, 64), wf.bfloat16)
    given, default = (wf.attention.explain(x, x, x, scale=s, target="h100") for s in (0.125, None))
    assert [step.source for step in given.steps] == [step.source for step in default.steps]


def test_dropout_zeroes_a_share_of_the_weights_and_scales_the_rest(device):
    (q,) = randn(device, (1, 4, 64, 64))
    v = torch.eye(64, dtype=q.dtype, device=device).repeat(1, 4, 1, 1)
    weights = wf.attention(q, q * 0, v, dropout=0.5, seed=3)
    assert weights.unique().tolist() == pytest.approx([0, 2 / 64])
    assert (weights == 0).float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert torch.equal(weights, wf.attention(q, q * 0, v, dropout=0.5, seed=3))
    assert not torch.equal(*(wf.attention(q, q * 0, v, dropout=0.5) for _ in range(2)))


@pytest.mark.filterwarnings("ignore:.*flex_attention", "ignore:.*_FLEX_ATTENTION")
@pytest.mark.parametrize("name", [*MASKS, *SCORES])
def test_published_variants_agree_with_flex_attention(device, name, monkeypatch):
    # Even its unfused form would otherwise spend seconds in Dynamo.
    monkeypatch.setattr(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    side = 32 if device == "cuda" else 16
    q, k, v = randn(device, *[(BATCH, HEADS, side**2, 32)] * 3)

    def table(values):
        array = torch.tensor(values, device=device)
        return array.float() if array.is_floating_point() else array

    ours, theirs = ((MASKS | SCORES)[name](xp, side, table) for xp in (wf, torch))
    if name in MASKS:
        blocks = flex_attention.create_block_mask(theirs, BATCH, HEADS, side**2, side**2, device)
        ours, theirs = {"mask": ours}, {"block_mask": blocks}
    else:
        ours, theirs = {"score": ours}, {"score_mod": theirs}
    expected = flex_attention.flex_attention(q.double(), k.double(), v.double(), **theirs)
    assert_close(wf.attention(q, k, v, **ours), expected)


@gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("queries", "size", "causal"),
    [(2000, 64, True), (2000, 128, True), (2000, 256, False), (1, 128, False)],
)
def test_the_error_is_at_most_twice_that_of_flash(dtype, queries, size, causal):
    q, k, v = randn("cuda", (2, 8, queries, size), *[(2, 8, 2000, size)] * 2, dtype=dtype)
    i, j = positions("cuda", queries, 2000)
    expected, _ = definition(q, k, v, j <= i if causal else True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    ours = wf.attention(q, k, v, masks.causal() if causal else None)
    for measure in (torch.max, torch.mean):
        assert measure((ours - expected).abs()) <= 2 * measure((theirs - expected).abs())


@gpu
def test_more_heads_than_a_grid_axis_holds():
    q, k, v = randn("cuda", *[(65536, 8, 4, 16)] * 3)
    i, j = positions("cuda", 4, 4)
    assert_close(wf.attention(q, k, v, masks.causal()), definition(q, k, v, j <= i)[0])


def append_and_attend(q, k, v, keys, values, table, lengths):
    """One new token for each sequence."""
    slots, last = keys.shape[1], lengths - 1
    page = table[wf.arange(len(table)), last // slots]
    keys[page, last % slots], values[page, last % slots] = k, v
    return wf.paged_attention(q, keys, values, table, lengths, mask=masks.causal()), keys, values


def test_pages_serve_decode_and_prefill_in_one_call(device):
    q, keys, values = randn(device, (25, 6, 32), *[(30, 4, 2, 32)] * 2)
    table = torch.arange(30, device=device).flip(0).view(3, 10)
    lengths, ends = torch.tensor([[13, 40, 22], [1, 21, 23]], device=device)
    result = wf.paged_attention(q, keys, values, table, lengths, ends, masks.causal())
    assert_close(result, paged_definition(q, keys, values, table, lengths, ends))


def test_appending_and_attending_in_one_function(device):
    q, k, v, *cache = randn(device, (2, 4, 32), *[(2, 2, 32)] * 2, *[(6, 4, 2, 32)] * 2)
    table = torch.tensor([[5, 1, 0], [2, 4, 3]], device=device)
    lengths = torch.tensor([5, 12], device=device)
    expected = [x.clone() for x in cache]
    for pages, new in zip(expected, (k, v), strict=True):
        pages[[1, 3], [0, 3]] = new
    result, *_ = wf.jit(append_and_attend)(q, k, v, *cache, table, lengths, out=(None, *cache))
    assert all(map(torch.equal, cache, expected))
    assert_close(result, paged_definition(q, *expected, table, lengths, [1, 2]))


def test_appending_never_copies_the_cache():
    keys, values = torch.empty(2, 4096, 16, 2, 64, dtype=torch.bfloat16)
    q, new = (wf.spec((4, heads, 64), wf.bfloat16) for heads in (8, 2))
    table, lengths = wf.spec((4, 16), wf.int32), wf.spec(4, wf.int32)
    report = wf.jit(append_and_attend).explain(
        q, new, new, keys, values, table, lengths, out=(None, keys, values), target="h100"
    )
    others = [step for step in report.steps if step.family != "attention"]
    assert len(report.steps) - len(others) == 1, report
    assert report.workspace_bytes + sum(step.bytes for step in others) < keys.nbytes / 100, report


@gpu
def test_a_page_past_two_to_the_31_elements():
    q, *near = randn("cuda", (1, 8, 128), *[(1, 16, 2, 128)] * 2)
    last = 2**31 // near[0].numel() + 3
    far = [x.new_empty(last + 1, *x.shape[1:]) for x in near]
    for pages, page in zip(far, near, strict=True):
        pages[0] = pages[last] = page[0]
    table, lengths = (torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([[0]], [13]))
    on_first, on_last = (wf.paged_attention(q, *far, table + n, lengths) for n in (0, last))
    assert_close(on_last, paged_definition(q, *near, table, lengths, [1]))
    assert torch.equal(on_first, on_last)


@gpu
def test_a_captured_graph_stays_right_as_sequences_grow():
    q, keys, values = randn("cuda", (2, 8, 128), *[(640, 16, 2, 128)] * 2)
    table = torch.randperm(640, generator=torch.manual_seed(0)).view(2, 320).cuda()
    lengths = torch.tensor([100, 100], device="cuda")
    arguments = q, keys, values, table, lengths
    wf.paged_attention(*arguments, mask=masks.causal())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = wf.paged_attention(*arguments, mask=masks.causal())
    for grown in ([100, 100], [5000, 101], [1, 5000]):
        lengths.copy_(torch.tensor(grown))
        graph.replay()
        assert_close(result, paged_definition(*arguments, [1, 2]))


def test_layers_share_the_passes_over_their_mask():
    @wf.jit
    def model(x, ids, layers):
        for _ in range(layers):
            x = wf.attention(x, x, x, masks.both(masks.causal(), masks.documents(ids)))
        return x

    def passes(layers):
        x, ids = wf.spec((4, 16, 1024, 64), wf.bfloat16), wf.spec((4, 1024), wf.int32)
        families = [step.family for step in model.explain(x, ids, layers, target="h100").steps]
        assert families.count("attention") == layers
        return families.count("reduce")

    assert passes(3) == passes(1) > 0


def test_the_fused_path_stores_nothing_for_each_score():
    length, causal = 8192, masks.causal()
    x, ids = wf.spec((1, 16, length, 64), wf.bfloat16), wf.spec((1, length), wf.int32)
    packed = wf.jit(lambda x, ids: wf.attention(x, x, x, masks.both(causal, masks.documents(ids))))
    q, pages = wf.spec((1, 8, 64), wf.bfloat16), wf.spec((512, 16, 2, 64), wf.bfloat16)
    cache = pages, pages, wf.spec((1, 512), wf.int32), wf.spec(1, wf.int32)
    for report in (
        packed.explain(x, ids, target="h100"),
        wf.paged_attention.explain(q, *cache, mask=causal, target="h100"),
    ):
        assert report.workspace_bytes < length**2 / 4, report


def test_the_definition_in_chunks_takes_memory_linear_in_the_length():
    def workspace(length):
        x = wf.spec((1, 8, length, 64), wf.float32)
        return wf.attention.explain(x, x, x, masks.causal(), target="a100").workspace_bytes

    assert 0 < workspace(16384) <= 4 * workspace(4096)


X = np.zeros((1, 4, 6, 8), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": X[0]}, "must have 4, 4 and 4 axes"),
        ({"q": X[..., :4]}, "differ in head size"),
        ({"q": X[:, :3]}, "whole number of query heads"),
        ({"v": X[:, :, :5]}, "numbers of keys and values"),
        ({"v": X.astype(np.float16)}, "one float type"),
        ({"mask": X[0, 0, :, :6]}, "float32, not bool"),
        ({"mask": np.ones((5, 6), bool)}, r"attention.*\[5, 6\]"),
        ({"mask": "causal"}, "attention.*not str"),
        ({"mask": lambda b, h, i, j: None}, "what the mask returns.*NoneType"),
        ({"mask": lambda b, h, i, j: j < wf.arange(2)}, "must be a scalar"),
        ({"mask": lambda b, h, i, j: j <= i and j > 0}, "Expr"),
        ({"score": lambda s, *_: s + wf.sum(wf.attention(X, X, X))}, "cannot itself call"),
        ({"score": X}, "score must be a function"),
        ({"scale": X}, "scale must be a scalar"),
        ({"dropout": 1.5}, "dropout is 1.5"),
        ({"dropout": 0.5, "seed": 0.5}, "seed"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(wf.Error, match=message):
        wf.attention(**{"q": X, "k": X, "v": X} | changes)


def test_an_error_in_a_mask_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        wf.attention(X, X, X, lambda b, h, i, j: 1 / 0)


@pytest.mark.parametrize(
    ("table", "lengths", "message"),
    [
        ([0], [3], "not two axes"),
        ([[0.0]], [3], "page table"),
        ([[0]], [3, 3], "for 1 sequences"),
        ([[0]] * 3, [3] * 3, "cannot share 4 tokens"),
        ([[0]], [5], "length 5"),
        ([[7]], [4], "page 7"),
        ([[-1]], [4], "page -1"),
    ],
)
def test_bad_pages_name_their_cause(table, lengths, message):
    with pytest.raises(wf.Error, match=message):
        wf.paged_attention(X[0], X, X, np.array(table), np.array(lengths))


def test_query_ends_must_not_decrease():
    table, lengths, ends = np.array([[0], [0]]), np.array([4, 4]), np.array([3, 1])
    with pytest.raises(wf.Error, match=r"query ends .* must not decrease"):
        wf.paged_attention(X[0], X, X, table, lengths, ends)


def test_a_large_serving_batch_is_one_kernel():
    q, pages = wf.spec((8192, 32, 128), wf.bfloat16), wf.spec((4096, 16, 8, 128), wf.bfloat16)
    table, each = wf.spec((256, 8192), wf.int32), wf.spec(256, wf.int32)
    report = wf.paged_attention.explain(
        q, pages, pages, table, each, each, masks.causal(), target="h100"
    )
    assert [step.family for step in report.steps].count("attention") == 1


def test_a_computed_array_mask_becomes_its_formula():
    def attend(q, ids, table):
        i = wf.arange(200)
        together = ids[:, None, :, None] == wf.flip(ids, 1)[:, None, None, ::-1]
        mask = together & (i[:, None] + 3 >= i) & table[i % 7][:, None] & (i * 0.5 != 4)
        return wf.attention(q, q, q, mask), mask

    generator = torch.Generator().manual_seed(0)
    q = torch.randn(2, 2, 200, 64, generator=generator).bfloat16()
    arguments = q, torch.arange(400).view(2, 200) // 90, torch.arange(7) != 2
    with emulated():
        found, mask = wf.jit(attend)(*arguments)
        assert torch.equal(found, wf.attention(q, q, q, mask))
    alone = wf.jit(lambda *x: attend(*x)[0]).explain(*arguments, target="h100")
    assert all(step.bytes < 200 * 200 for step in alone.steps if step.family != "attention")


def test_a_computed_array_mask_sees_the_same_rounding_as_the_array():
    def attend(q, a, b, p):
        y = a * b
        scores = y[:, None] * p
        mask = scores == wf.max(scores, axis=-1, keepdims=True)
        return wf.attention(q, q, q, mask), y, mask

    torch.manual_seed(0)
    q, a, b = (torch.randn(shape).bfloat16() for shape in ((1, 1, 64, 64), 64, 64))
    with emulated():
        found, _, mask = wf.jit(attend)(q, a, b, torch.randn(64, 64))
        assert torch.equal(found, wf.attention(q, q, q, mask))
