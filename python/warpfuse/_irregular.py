"""Running sums, sorting and packing."""

from ._core import ops
from ._dtypes import DTypeLike
from ._jit import Array, operation


@operation
def cumulative_sum(
    x: Array, /, axis: int | None = None, *, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    return ops.cumulative_sum(x, axis, dtype, include_initial)


@operation
def cumulative_prod(
    x: Array, /, axis: int | None = None, *, dtype: DTypeLike = None, include_initial: bool = False
) -> Array:
    return ops.cumulative_prod(x, axis, dtype, include_initial)


@operation
def sort(x: Array, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """Always stable. NaN is larger than any number, and -0.0 equals 0.0."""
    return ops.sort(x, axis, descending)


@operation
def argsort(x: Array, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """Where each element of `sort`'s result comes from."""
    return ops.argsort(x, axis, descending)


@operation
def top_k(x: Array, k: int, /, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest values, from the largest down, and their indices. Ties go to the first."""
    values, indices = ops.top_k(x, k, axis)
    return values, indices


@operation
def compress(condition: Array, x: Array, /, axis: int = -1) -> tuple[Array, Array]:
    """The items of `x` where `condition` holds, followed by zeros; and how many those are.

    The shape of `x` begins with the condition's, and `axis` is one of the condition's axes.
    """
    values, count = ops.compress(condition, x, axis)
    return values, count
