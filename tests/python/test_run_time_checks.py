"""What a kernel does with a bad index or probability, and who is told."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import warpfuse as wf
from emulator import emulated
from libraries import assert_equal, get, normal, numpy_dtype, put
from test_processes import start

KERNELS = ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def runs_on(place):
    """Yields a function that moves an array there."""
    with emulated() if place == "emulator" else contextlib.nullcontext():
        yield lambda x: put(x, "cuda" if place == "cuda" else "cpu")


@pytest.fixture(params=KERNELS)
def for_kernels(request):
    yield from runs_on(request.param)


@pytest.fixture(params=["cpu", *KERNELS])
def anywhere(request):
    yield from runs_on(request.param)


@contextlib.contextmanager
def raises(message):
    with pytest.raises(wf.Error, match=message):
        yield
        wf.synchronize()


def centred(rows):
    return rows - wf.max(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("dtype", "read"),
    [
        ("float64", lambda x, i: x[:, 0][i]),
        ("bfloat16", lambda x, i: x[i]),
        ("float8_e4m3fn", lambda x, i: x[i]),
        ("float32", lambda x, i: (x * 2 + 1)[i]),
        ("float32", lambda x, i: centred(x[i])),
        ("bfloat16", lambda x, i: wf.take_along_axis(x[:2] @ x.mT, i[:, None], axis=1)),
    ],
)
def test_a_float_that_was_not_read_is_nan(for_kernels, dtype, read):
    x = for_kernels(normal(64, 64, dtype=numpy_dtype(dtype)))
    read = wf.jit(read)
    good = get(read(x, for_kernels(np.array([1, 2])))).astype(np.float64)
    with raises("index 99 is out of range for an axis of length 64"):
        bad = get(read(x, for_kernels(np.array([1, 99])))).astype(np.float64)
    assert np.isfinite(good).all()
    assert_equal(bad[0], good[0])
    assert np.isnan(bad[1]).all()


def test_a_fill_value_is_not_taken_for_a_miss(for_kernels):
    @wf.jit
    def nested(x, inner, outer):
        return (
            x[inner].at[outer].get(mode="fill", fill_value=0),
            x.at[outer].get(mode="fill", fill_value=0)[inner],
        )

    arrays = np.array([5.0, 6.0]), np.array([1, 0]), np.array([0, 7])
    first, second = nested(*map(for_kernels, arrays))
    wf.synchronize()
    assert_equal(first, [6, 0])
    assert_equal(second, [0, 5])


def test_the_error_goes_to_the_thread_that_made_the_call(for_kernels):
    x, good, bad = map(for_kernels, (normal(4), np.array([1, 2]), np.array([1, 99])))
    total = wf.jit(lambda x, i: wf.sum(x[i]))
    with ThreadPoolExecutor(1) as other:
        assert np.isnan(get(other.submit(total, x, bad).result()))
        assert np.isfinite(get(total(x, good)))
        wf.synchronize()
        with pytest.raises(wf.Error, match="index 99"):
            other.submit(total, x, good).result()
        other.submit(wf.synchronize).result()


@pytest.mark.gpu
def test_a_backward_pass_reports_to_whoever_waits():
    import torch

    x = torch.ones(4, device="cuda", requires_grad=True)
    y = wf.take(x, torch.tensor([99], device="cuda"))
    with pytest.raises(wf.Error, match="index 99"):
        wf.synchronize()
    with raises("index 99"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("place", KERNELS)
@pytest.mark.parametrize("call", ["miss()", "threading.Thread(target=miss).start()"])
def test_an_error_that_nobody_collects_is_reported_at_exit(place, call):
    process = start(f"""
        import sys, threading, numpy as np, warpfuse as wf
        sys.path.append({str(Path(__file__).parent)!r})
        from emulator import emulated
        from libraries import put
        library = {"cuda" if place == "cuda" else "cpu"!r}
        emulating = emulated()
        emulating.__enter__()
        table, index = put(np.ones(4), library), put([99], library)
        miss = lambda: print(wf.take(table, index).item())
        {call}
    """)
    output, errors = process.communicate()
    assert (output, process.returncode) == ("nan\n", 1)
    assert "index 99 is out of range for an axis of length 4" in errors


@wf.jit
def dropped(x, p):
    return wf.nn.dropout(x, p, seed=1)


@wf.jit
def attended(x, p):
    return wf.attention(x, x, x, dropout=p, seed=1)


@pytest.mark.parametrize("function", [dropped, attended])
def test_dropout_checks_a_probability_that_only_a_run_knows(anywhere, function):
    x = anywhere(normal(1, 1, 16, 64, dtype=np.float16))
    for p in (1.5, -0.5, np.nan):
        result = np.nan  # the CPU gives none
        with raises("the probability p is NaN or outside 0..1"):
            result = get(function(x, p))
        assert np.isnan(result).all()
    assert get(function(x, 0.0)).all()
    assert not get(function(x, 1.0)).any()
    known = wf.jit(lambda x: function(x, 0.25))
    np.testing.assert_allclose(get(function(x, 0.25)), get(known(x)), rtol=2e-3, atol=1e-3)
    wf.synchronize()


def test_dropping_everything_gives_a_gradient_of_zero():
    slopes = wf.grad(lambda x, p: wf.sum(dropped(x, p)))
    x = normal(3)
    for found in wf.jit(slopes)(x, 1.0), wf.jit(lambda x: slopes(x, 1.0))(x):
        assert_equal(found, [0, 0, 0])


def test_dropout_checks_each_of_an_array_of_probabilities(anywhere):
    with raises("the probability p"):
        dropped(anywhere(normal(3)), anywhere(np.float32([0, 0.5, 1.01])))


@pytest.mark.parametrize(
    ("page", "length", "message"),
    [(7, 20, "page 7 is out of range for a cache of 3 pages"), (1, 33, "length 33 .* 32 keys")],
)
def test_a_bad_cache_says_what_it_is(anywhere, page, length, message):
    q, cache = normal(1, 2, 64, dtype=np.float16), normal(3, 16, 2, 64, dtype=np.float16)
    arrays = q, cache, cache, np.array([[0, page]]), np.array([length])
    with raises(message):
        wf.paged_attention(*map(anywhere, arrays))


@pytest.mark.both_paths
@pytest.mark.emulate_as("l40s", dtype=np.float16)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])  # by definition, and fused
def test_a_bad_page_gives_nan(for_kernels, dtype):
    q, cache = normal(2, 2, 8, dtype=dtype), normal(3, 4, 2, 8, dtype=dtype)
    arrays = q, cache, cache, np.array([[1, 99], [0, 7]]), np.array([3, 6])
    with raises("page 7 is out of range"):
        found = get(wf.paged_attention(*map(for_kernels, arrays)))
    assert np.isfinite(found[0]).all()
    assert np.isnan(found[1]).all()
