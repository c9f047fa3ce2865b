"""Paged caches in FP8, against attention in float64 to the values that they stand for."""

from contextlib import nullcontext

import pytest
import torch

import warpfuse as wf
from emulator import emulated
from test_attention import assert_close, paged_definition, randn

pytestmark = pytest.mark.both_paths
emulate_as = pytest.mark.emulate_as
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CAUSAL = wf.masks.causal()


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The device of the arrays."""
    with emulated() if request.param == "emulator" else nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


def cache(device, lengths, slots, sizes, dtypes):
    """Two key heads on shuffled pages. Unused slots are NaN, and unused entries junk."""
    lengths = torch.tensor(lengths, device=device)
    each = int(lengths.max()) // slots + 2
    order = torch.randperm(len(lengths) * each, generator=torch.manual_seed(0)).to(device)
    unused = torch.arange(each * slots, device=device) >= lengths[:, None]
    pages = randn(device, *[(len(order), slots, 2, size) for size in sizes], dtype=torch.float32)
    pages = [(16 * x).masked_fill(unused.view(-1, slots, 1, 1), torch.nan) for x in pages]
    pages = [x[order.argsort()].to(dtype) for x, dtype in zip(pages, dtypes, strict=True)]
    return *pages, order.view(-1, each).masked_fill(unused[:, ::slots], 10**6), lengths


def expected(q, keys, values, table, lengths, ends, key_scale, value_scale):
    keys, values = (
        x.double() * torch.as_tensor(scale, device=q.device).view(-1, 1)
        for x, scale in ((keys, key_scale), (values, value_scale))
    )
    # Zeros, so that the queries' size is the values'.
    size = max(keys.shape[-1], values.shape[-1])
    wide_q, keys, wide_values = (
        torch.nn.functional.pad(x.double(), (0, size - x.shape[-1])) for x in (q, keys, values)
    )
    wide_q *= (size / q.shape[-1]) ** 0.5
    result = paged_definition(wide_q, keys, wide_values, table, lengths, ends)
    return result[..., : values.shape[-1]]


@emulate_as("l40s", slots=4)
@emulate_as("a100", slots=16)
@pytest.mark.parametrize(
    ("dtype", "stored", "sizes", "slots", "lengths", "ends"),
    [
        (torch.bfloat16, (E4M3, E4M3), (128, 128), 16, [13, 0, 700, 150], [1, 1, 2, 42]),
        (torch.float16, (E5M2, E5M2), (64, 64), 75, [1, 800, 290], [1, 2, 4]),
        (torch.bfloat16, (E5M2, E4M3), (208, 256), 4, [13, 330], [3, 4]),
        (torch.float16, (E4M3, E5M2), (80, 40), 256, [1100], [1]),  # in parts
    ],
)
def test_decode_and_prefill(place, dtype, stored, sizes, slots, lengths, ends):
    (q,) = randn(place, (ends[-1] + 1, 6, sizes[0]), dtype=dtype)
    arguments = q, *cache(place, lengths, slots, sizes, stored), torch.tensor(ends, device=place)
    key_scale, value_scale = torch.tensor([[0.06, -0.03], [0.02, 0.05]], device=place)
    result = wf.paged_attention(*arguments, CAUSAL, key_scale=key_scale, value_scale=value_scale)
    assert result.dtype == dtype
    assert_close(result, expected(*arguments, key_scale, value_scale))


def test_floats_are_run_time_scales_and_a_score_sees_them(place):
    (q,) = randn(place, (2, 4, 32), dtype=torch.bfloat16)
    arguments = q, *cache(place, [40, 200], 16, (32, 32), (E4M3, E4M3))

    @wf.jit
    def attend(arguments, k, v):
        return wf.paged_attention(
            *arguments, score=lambda s, *_: s / 32, key_scale=k, value_scale=v
        )

    compiles = []
    for k, v in ((1.7, 0.04), (1.0, 0.03), (0.0, -0.05)):
        assert_close(attend(arguments, k, v), expected(*arguments, [1, 2], k / 32, v))
        compiles.append(wf.stats().compiles)
    assert len(set(compiles)) == 1


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_stored_value_is_read_exactly(place, dtype):
    """Each sequence has one key, so its result is that key's value."""
    pages = torch.arange(256, dtype=torch.uint8, device=place).view(dtype).view(2, 1, 1, 128)
    q = torch.zeros(2, 1, 128, dtype=torch.bfloat16, device=place)
    table, lengths = torch.tensor([[0], [1]], device=place), torch.tensor([1, 1], device=place)
    result = wf.paged_attention(q, torch.zeros_like(pages), pages, table, lengths)
    torch.testing.assert_close(result, pages[:, 0].bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_scales_on_a_wide_cache_and_with_dropout(place):
    (q,) = randn(place, (1, 2, 32), dtype=torch.bfloat16)
    keys, values, *rest = cache(place, [50], 16, (32, 32), (E4M3, E4M3))
    options = {"key_scale": 0.06, "value_scale": 0.03, "dropout": 0.5, "seed": 1}
    wide = wf.paged_attention(q, keys.bfloat16(), values.bfloat16(), *rest, **options)
    assert torch.equal(wf.paged_attention(q, keys, values, *rest, **options), wide)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_reach_the_queries_and_the_scales(dtype):
    (q,) = randn("cpu", (2, 4, 8), dtype=dtype)
    pages = cache("cpu", [5, 9], 4, (8, 8), (E4M3, E5M2))
    k, v = torch.tensor([0.06, 0.03], dtype=dtype), torch.tensor(0.05, dtype=dtype)
    inputs = [x.requires_grad_() for x in (q, k, v)]
    ours = wf.paged_attention(q, *pages, key_scale=k, value_scale=v)
    keys, values = (x.double().nan_to_num() for x in pages[:2])
    theirs = expected(q, keys, values, *pages[2:], [1, 2], k, v)
    gradients = (torch.autograd.grad(x.square().sum(), inputs) for x in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@wf.jit
def append_and_attend(q, k, v, keys, values, table, lengths, scale):
    slots, last = keys.shape[1], lengths - 1
    at = table[wf.arange(len(table)), last // slots], last % slots
    keys = keys.at[at].set(wf.astype(k / scale[:, None], keys.dtype))
    values = values.at[at].set(wf.astype(v / scale[:, None], values.dtype))
    out = wf.paged_attention(q, keys, values, table, lengths, key_scale=scale, value_scale=scale)
    return out, keys, values


def test_appending_changes_only_the_new_rows(place):
    q, *new = randn(place, (2, 4, 32), *[(2, 2, 32)] * 2, dtype=torch.bfloat16)
    *pages, table, lengths = cache(place, [5, 32], 16, (32, 32), (E4M3, E4M3))
    scale = torch.tensor([2**-4, 2**-5], device=place)
    after = [x.float() for x in pages]
    for x, rows in zip(after, new, strict=True):
        x[table[[0, 1], [0, 1]], [4, 15]] = (rows / scale[:, None]).to(E4M3).float()
    result, *_ = append_and_attend(q, *new, *pages, table, lengths, scale, out=(None, *pages))
    torch.testing.assert_close([x.float() for x in pages], after, rtol=0, atol=0, equal_nan=True)
    assert_close(result, expected(q, *after, table, lengths, [1, 2], scale, scale))


@pytest.mark.parametrize("size", [64, 128, 192, 256])
def test_one_kernel_reads_the_pages_and_nothing_copies_them(size):
    keys, values = torch.empty(2, 4096, 16, 2, size, dtype=E4M3)
    q, new = (wf.spec((128, heads, size), wf.bfloat16) for heads in (8, 2))
    rest = wf.spec((128, 32), wf.int32), wf.spec(128, wf.int32), wf.spec(2, wf.float32)
    report = append_and_attend.explain(
        q, new, new, keys, values, *rest, out=(None, keys, values), target="h100"
    )
    *others, attention = report.steps
    assert (attention.family, attention.spill_bytes) == ("attention", 0), report
    # Its warpgroups trade registers, and would wait for ever for any that the block lacks.
    assert attention.registers == 128
    assert attention.bytes == pytest.approx(keys.nbytes + values.nbytes, rel=0.05)
    assert report.workspace_bytes + sum(step.bytes for step in others) < keys.nbytes / 20, report


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_scale": torch.ones(4)}, r"key_scale has shape \[4\].*2 key heads"),
        ({"value_scale": torch.ones(2, 1)}, r"value_scale has shape \[2, 1\]"),
        (
            {"values": torch.zeros(1, 4, 2, 8)},
            "both be FP8, not float32, float8_e4m3fn and float32",
        ),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    pages, table = torch.zeros(1, 4, 2, 8, dtype=E4M3), torch.tensor([[0]])
    arguments = {"keys": pages, "values": pages, "page_table": table, "lengths": table[0]}
    with pytest.raises(wf.Error, match=message):
        wf.paged_attention(torch.zeros(1, 4, 8), **arguments | changes)
