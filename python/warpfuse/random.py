"""Counter-based random numbers.

Each element is a pure function of the seed, the counter and its row-major position. Both are
integers or integer arrays; a new integer traces again, so pass one that changes as an array. With
no seed, each run draws new numbers, under CUDA graph replay too. With no counter, so does each
step of `iterate`, seeded or not; elsewhere the counter is then 0.
"""

from ._core import DType, ops
from ._creation import ShapeLike
from ._dtypes import DTypeLike
from ._jit import Array, operation

__all__ = ["normal", "uniform"]


@operation
def uniform(
    shape: ShapeLike, dtype: DTypeLike = DType.float32, *, seed: Array = None, counter: Array = None
) -> Array:
    """In [0, 1), with the same bits on every device."""
    return ops.uniform(shape, dtype, seed, counter)


@operation
def normal(
    shape: ShapeLike, dtype: DTypeLike = DType.float32, *, seed: Array = None, counter: Array = None
) -> Array:
    """With mean 0 and variance 1."""
    return ops.normal(shape, dtype, seed, counter)
