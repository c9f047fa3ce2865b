"""Inputs that other GPU libraries have got wrong, through the Python API."""

import ml_dtypes
import numpy as np
import pytest
import torch

import warpfuse as wf
from gradient_checks import EVERYWHERE, on
from libraries import assert_close, assert_equal, normal, put

double = wf.jit(lambda x: x + x)


@pytest.mark.parametrize("order", [1, -1])
def test_one_function_on_layouts_in_either_order(device, order):
    values = normal(1025)
    base = put(values, device)
    stretch = np.broadcast_to if device == "cpu" else lambda x, n: x.expand(n)
    cases = [
        (base[:1024], values[:1024]),
        (base[1:], values[1:]),
        (stretch(base[3:4], 1024), np.full(1024, values[3])),
    ]
    f = wf.jit(lambda x: x + x)
    for x, expected in cases[::order] * 2:
        assert_equal(f(x), expected * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on(*EVERYWHERE)
def test_a_step_after_a_whole_quotient(dtype, device):
    """A fast division would put some just beside the step, where the least error shows."""
    y = torch.arange(1, 256, device=device).to(dtype)
    steps = [wf.floor, wf.ceil, wf.trunc, lambda q: wf.round(q - 0.5), lambda q: wf.sign(q - 4)]
    steps += [lambda q: q // 1, lambda q: q % 1, lambda q: wf.copysign(1, q - 4)]
    steps += [lambda q: (-2.0) ** q, lambda q: wf.acos(5 - q)]
    steps += [lambda q: wf.iterate(wf.floor, q, 2)]
    for step, expected in zip(steps, [4, 4, 4, 4, 0, 4, 0, 1, 16, 0, 4], strict=True):
        narrow = wf.jit(lambda x, y, step=step: wf.astype(step(x / y), dtype))
        for wide in (dtype, torch.float32):
            assert (narrow(4 * y.to(wide), y.to(wide)) == expected).all()


def test_axes_of_length_zero(device):
    no_columns, no_rows = (put(np.zeros(shape, np.float32), device) for shape in [(3, 0), (0, 3)])
    assert_equal(wf.sum(no_columns, axis=1), np.zeros(3))
    assert_equal(wf.sum(no_rows, axis=1), np.zeros(0))
    assert_equal(wf.nn.softmax(no_rows), np.zeros((0, 3)))
    with pytest.raises(wf.Error, match="max"):
        wf.max(no_columns, axis=1)


def test_narrow_floats_are_summed_in_float32(device):
    assert_equal(wf.sum(put(np.ones(20_000, np.float16), device)), 20_000)
    assert_equal(wf.mean(put(np.ones(70_000, ml_dtypes.bfloat16), device)), 1)


@pytest.mark.parametrize("width", [4, 33, 5000])
def test_max_finds_nan_and_the_first_of_a_tie(device, width):
    x = np.zeros((2, width), np.float32)
    x[0, -4:] = [3, np.nan, 1, 5]
    x[1, [1, -1]] = 7
    largest, index = wf.jit(lambda x: (x.max(1), x.argmax(1)))(put(x, device))
    assert_equal(largest, [np.nan, 7])
    assert_equal(index, [width - 3, 1])


def test_softmax_of_a_mostly_masked_row(device):
    x = np.full((2, 3000), -np.inf, np.float32)
    x[:, -2:] = 1
    assert_equal(wf.nn.softmax(put(x, device)), np.where(x > 0, 0.5, 0))


def test_layer_norm_far_from_zero(device):
    x = np.linspace(1448.9, 1450.7, 16, dtype=np.float32)
    exact = x.astype(np.float64)
    # The mean is rounded to 2^-13, and the deviation is about a half.
    expected = (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5)
    assert_close(wf.nn.layer_norm(put(x, device)), expected, 2**-12)


def test_constants_that_are_not_finite(device):
    constants = [wf.nan, wf.inf, -wf.inf]
    x = normal(8)
    results = wf.jit(lambda x: [wf.where(x > 0, x, c) for c in constants])(put(x, device))
    for constant, result in zip(constants, results, strict=True):
        assert_equal(result, np.where(x > 0, x, constant))


def test_integer_division_floors(device):
    def divide(x):
        return [x // -2, x % -2, x // 3, x % 3, -x // 4, -x % 4]

    x = np.arange(16, dtype=np.int32)
    for result, expected in zip(wf.jit(divide)(put(x, device)), divide(x), strict=True):
        assert_equal(result, expected)


def test_out_may_overlap_an_input(device):
    values = normal(1024, 2048)
    x = put(values, device)
    wf.roll(x, 1, axis=0, out=x)
    assert_equal(x, np.roll(values, 1, axis=0))
    double(x[:-1], out=x[1:])
    assert_equal(x[1:], np.roll(values, 1, axis=0)[:-1] * 2)


def test_an_index_out_of_range(device):
    values = normal(5, 8)
    table = put(values, device)
    with pytest.raises(wf.Error, match="out of range"):
        wf.take(table, put([0, 5], device), axis=0)
        wf.synchronize()
    assert_equal(wf.take(table, put([4, -5], device), axis=0), values[[4, 0]])

    store = wf.jit(lambda table, slots: table.at[slots].set(0, mode="drop"))
    store(table, put([-1, 5], device), out=table)
    wf.synchronize()
    assert_equal(table, values)
