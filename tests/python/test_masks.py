"""Masks that are combined with `&`, `|` and `~`."""

import pytest
import torch

import warpfuse as wf
from emulator import emulated
from test_attention import assert_close, definition, positions, randn
from warpfuse import _captures, masks

LENGTH = 150


def sinks(b, h, i, j):
    return j < 4


# Each takes the documents' ids and a bool array of [queries, keys].
COMBINED = {
    "and": lambda ids, dense: masks.causal() & masks.documents(ids),
    "or": lambda ids, dense: masks.sliding_window(9) | sinks,
    "not": lambda ids, dense: masks.causal() & ~masks.causal(-9),
    "functions first": lambda ids, dense: sinks | ((lambda b, h, i, j: i > 3) & masks.causal()),
    "not True": lambda ids, dense: ~masks.Combinable(lambda b, h, i, j: True) | sinks,
    "both": lambda ids, dense: masks.both(masks.causal(), dense),
    "an array": lambda ids, dense: masks.causal() & dense,
    "an array first": lambda ids, dense: (ids == 1)[:, None, None] | masks.causal(),
}
VISIBLE = {
    "and": lambda i, j, ids, dense: (j <= i) & (ids[:, None, :, None] == ids[:, None, None]),
    "or": lambda i, j, ids, dense: (j <= i) & (j > i - 9) | (j < 4),
    "not": lambda i, j, ids, dense: (j <= i) & (j > i - 9),
    "functions first": lambda i, j, ids, dense: (j < 4) | (i > 3) & (j <= i),
    "not True": lambda i, j, ids, dense: j < 4,
    "both": lambda i, j, ids, dense: (j <= i) & dense,
    "an array": lambda i, j, ids, dense: (j <= i) & dense,
    "an array first": lambda i, j, ids, dense: (ids == 1)[:, None, None] | (j <= i),
}


def case(device, name, dtype=None):
    q, k, v = randn(device, *[(2, 2, LENGTH, 16)] * 3, dtype=dtype)
    i, j = positions(device, LENGTH, LENGTH)
    arrays = j // torch.tensor([[70], [33]], device=device), (i + j) % 3 == 0
    return (q, k, v), arrays, definition(q, k, v, VISIBLE[name](i, j, *arrays))[0]


def attend(name):
    return lambda q, k, v, *arrays: wf.attention(q, k, v, COMBINED[name](*arrays))


@pytest.mark.parametrize("name", COMBINED)
def test_bare_inside_jit_captured_and_passed(device, name):
    qkv, arrays, expected = case(device, name)
    mask = COMBINED[name](*arrays)
    assert_close(wf.attention(*qkv, mask), expected)
    assert_close(wf.jit(attend(name))(*qkv, *arrays), expected)
    assert_close(wf.jit(lambda *qkv: wf.attention(*qkv, mask))(*qkv), expected)
    assert_close(wf.jit(lambda *args: wf.attention(*args))(*qkv, mask), expected)


@pytest.mark.parametrize("name", COMBINED)
def test_inside_torch_compile(name):
    torch._dynamo.reset()
    qkv, arrays, expected = case("cpu", name)
    mask = COMBINED[name](*arrays)
    whole = "array" not in name  # Dynamo takes any operator with a tensor for the tensor's
    compiled = torch.compile(attend(name), fullgraph=whole, backend="aot_eager")
    assert_close(compiled(*qkv, *arrays), expected)
    held = torch.compile(lambda: wf.attention(*qkv, mask), fullgraph=True, backend="aot_eager")
    assert_close(held(), expected)


def test_tiles_are_judged_with_no_pass_over_the_scores():
    x = wf.spec((1, 8, 8192, 64), wf.bfloat16)
    mask = masks.causal() & ~masks.causal(-512) | sinks
    report = wf.jit(lambda x: wf.attention(x, x, x, mask)).explain(x, target="h100")
    assert [step.operations for step in report.steps[:-1]] == [["copy"]]  # zeroes the counter


def test_the_kernel_reads_no_key_that_a_complement_hides():
    q, k, v = randn("cpu", *[(1, 1, 400, 16)] * 3, dtype=torch.bfloat16)
    i, j = positions("cpu", 400, 400)
    expected, _ = definition(q, k, v, j > i + 260)
    v[:, :, :256] = torch.nan  # which only an unseen key may hold
    with emulated():
        assert_close(wf.attention(q, k, v, ~masks.causal(260)), expected)


def test_numpy_leaves_the_operator_to_the_mask():
    qkv, (_, dense), expected = case("cpu", "an array")
    result = wf.attention(*(x.numpy() for x in qkv), dense.numpy() & masks.causal())
    assert_close(torch.from_numpy(result), expected)


def test_fresh_combinations_share_a_trace_and_their_arrays_are_live(monkeypatch):
    traces, trace = [], _captures.trace
    monkeypatch.setattr(_captures, "trace", lambda *args: traces.append(args) or trace(*args))
    q, k, v = randn("cpu", *[(1, 2, 23, 16)] * 3)
    i, j = positions("cpu", 23, 23)
    for length in 5, 17:
        inner = masks.causal() & ~masks.key_padding(torch.tensor([length]))
        mask = masks.Combinable(lambda b, h, i, j, inner=inner: inner(b, h, i, j)) | sinks
        expected, _ = definition(q, k, v, (j <= i) & (j >= length) | (j < 4))
        assert_close(wf.attention(q, k, v, mask), expected)
    assert len(traces) == 1


@pytest.mark.parametrize("other", [None, "causal", torch.ones(1, 1, 1, 1, 1, dtype=torch.bool)])
def test_what_is_no_mask_is_refused(other):
    with pytest.raises(wf.Error, match="a mask combines with a function, or with a bool array"):
        masks.causal() & other
