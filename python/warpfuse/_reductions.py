"""Reductions and contractions."""

from collections.abc import Sequence

from ._core import Error, ops
from ._dtypes import DTypeLike
from ._jit import Array, operation
from ._manipulation import Axes


@operation
def sum(
    x: Array, /, axis: Axes | None = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Array:
    return ops.sum(x, axis, keepdims, dtype)


@operation
def prod(
    x: Array, /, axis: Axes | None = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Array:
    return ops.prod(x, axis, keepdims, dtype)


@operation
def max(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return ops.max(x, axis, keepdims)


@operation
def min(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return ops.min(x, axis, keepdims)


@operation
def argmax(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return ops.argmax(x, axis, keepdims)


@operation
def argmin(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return ops.argmin(x, axis, keepdims)


@operation
def all(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return ops.all(x, axis, keepdims)


@operation
def any(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return ops.any(x, axis, keepdims)


@operation
def count_nonzero(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return ops.count_nonzero(x, axis, keepdims)


@operation
def mean(x: Array, /, axis: Axes | None = None, *, keepdims: bool = False) -> Array:
    return ops.mean(x, axis, keepdims)


@operation
def var(
    x: Array, /, axis: Axes | None = None, *, correction: float = 0, keepdims: bool = False
) -> Array:
    return ops.var(x, axis, keepdims, correction)


@operation
def std(
    x: Array, /, axis: Axes | None = None, *, correction: float = 0, keepdims: bool = False
) -> Array:
    return ops.std(x, axis, keepdims, correction)


@operation
def diff(
    x: Array, /, *, axis: int = -1, n: int = 1, prepend: Array = None, append: Array = None
) -> Array:
    return ops.diff(x, axis, n, prepend, append)


@operation
def matmul(x1: Array, x2: Array, /, *, precision: str | int | None = None) -> Array:
    """For float32 and float64, `precision` is "native", "tf32", or the bits of mantissa to keep.

    With none, it takes the fastest way that is as accurate as native.
    """
    return ops.matmul(x1, x2, precision)


@operation
def tensordot(x1: Array, x2: Array, /, axes: int | Sequence[Axes] = 2) -> Array:
    if not isinstance(axes, Sequence):
        return ops.tensordot(x1, x2, axes)
    if len(axes) != 2:
        raise Error(f"tensordot: axes must be a count or a pair, not {axes}")
    return ops.tensordot_axes(x1, x2, *axes)


@operation
def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    return ops.vecdot(x1, x2, axis)


@operation
def einsum(subscripts: str, /, *operands: Array) -> Array:
    """As in NumPy. Operands are contracted in pairs, from left to right."""
    return ops.einsum(subscripts, operands)
