"""How `warpfuse bench` checks an operator: on the GPU, beside the CPU's result in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

import warpfuse as wf

from ._operators import Operator

# Four units in the last place of a bfloat16.
TOLERANCE = 2**-5


def typed(function: Callable[..., Any], dtype: wf.DType) -> Callable[..., list[Any]]:
    """Its floats are rounded to bfloat16, which NumPy lacks, and then have this type."""

    def call(*arrays: Any) -> list[Any]:
        arguments = [
            x if x.dtype == wf.int64 else wf.astype(wf.astype(x, wf.bfloat16), dtype)
            for x in arrays
        ]
        results = function(*arguments)
        results = results if isinstance(results, (tuple, list)) else [results]
        return [wf.astype(wf.astype(y, dtype), wf.float32) for y in results]

    return call


def on_the_gpu(function: Callable[..., Any], arrays: list[Any]) -> Any:
    """With no array library: `chunked` splits its first array, and uploads the others whole."""
    return wf.chunked(lambda _, *whole: function(*whole))(np.zeros(1), *arrays)


def error_of(found: Any, right: Any) -> float:
    """The worst element's. One that is a sum may cancel, so its neighbours' sizes count too."""
    squares = np.square(np.atleast_1d(right))
    size = np.sqrt(squares) + np.sqrt(squares.mean(-1, keepdims=True)) + np.sqrt(squares.mean())
    return float(np.max(np.abs(found - right) / size))


def check(operator: Operator) -> dict[str, Any]:
    random, classes = np.random.default_rng(0), operator.small[0].shape[-1]
    arrays = [
        random.integers(classes, size=x.shape)
        if x.dtype == wf.int64
        else random.standard_normal(x.shape, np.float32)
        for x in operator.small
    ]
    found = on_the_gpu(typed(operator.function, wf.bfloat16), arrays)
    right = wf.jit(typed(operator.function, wf.float64))(*arrays)
    error = float(np.max([error_of(*pair) for pair in zip(found, right, strict=True)]))
    return {"correct": error <= TOLERANCE, "error": error if np.isfinite(error) else None}
