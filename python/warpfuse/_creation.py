"""Functions that make arrays. Outside a trace, those that take no array give NumPy's."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ._core import Error, ops
from ._dtypes import DTypeLike
from ._jit import Array, constant_operation, operation

ShapeLike: TypeAlias = int | Sequence[int]
# Every array of a call lies on one device, so there is none to choose.
Device: TypeAlias = None


def check_device(device: object) -> None:
    if device is not None:
        raise Error(f"device={device!r}: results lie where a call's arrays do, or where out= does")


@constant_operation
def asarray(
    obj: Any, /, dtype: DTypeLike = None, *, device: Device = None, copy: bool | None = None
) -> Array:
    """From an array, a number, or nested lists of them."""
    check_device(device)
    return ops.asarray(obj, dtype)


@operation
def from_dlpack(x: Array, /, *, device: Device = None, copy: bool | None = None) -> Array:
    return asarray(x, device=device)


@operation
def astype(x: Array, dtype: DTypeLike, /, *, copy: bool = True, device: Device = None) -> Array:
    """Floats become integers by truncation: NaN gives 0, and values out of range saturate."""
    check_device(device)
    return ops.astype(x, dtype)


@operation
def full(
    shape: ShapeLike, fill_value: Array, dtype: DTypeLike = None, *, device: Device = None
) -> Array:
    check_device(device)
    return ops.full(shape, fill_value, dtype)


@operation
def zeros(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    check_device(device)
    return ops.zeros(shape, dtype)


@operation
def ones(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    check_device(device)
    return ops.ones(shape, dtype)


@operation
def empty(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    check_device(device)
    return ops.empty(shape, dtype)


@operation
def zeros_like(x: Array, /, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    check_device(device)
    return ops.zeros_like(x, dtype)


@operation
def ones_like(x: Array, /, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    check_device(device)
    return ops.ones_like(x, dtype)


@operation
def empty_like(x: Array, /, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    check_device(device)
    return ops.empty_like(x, dtype)


@operation
def full_like(
    x: Array, /, fill_value: Array, dtype: DTypeLike = None, *, device: Device = None
) -> Array:
    check_device(device)
    return ops.full_like(x, fill_value, dtype)


@constant_operation
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike = None,
    device: Device = None,
) -> Array:
    """The bounds decide a shape, so they cannot be a traced function's float arguments."""
    check_device(device)
    return ops.arange(start, stop, step, dtype)


@operation
def linspace(
    start: Array,
    stop: Array,
    /,
    num: int,
    *,
    dtype: DTypeLike = None,
    device: Device = None,
    endpoint: bool = True,
) -> Array:
    check_device(device)
    return ops.linspace(start, stop, num, dtype, endpoint)


@operation
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    *,
    dtype: DTypeLike = None,
    device: Device = None,
) -> Array:
    check_device(device)
    return ops.eye(n_rows, n_cols, k, dtype)


@operation
def tril(x: Array, /, k: int = 0) -> Array:
    return ops.tril(x, k)


@operation
def triu(x: Array, /, k: int = 0) -> Array:
    return ops.triu(x, k)


@operation
def meshgrid(*arrays: Array, indexing: Literal["xy", "ij"] = "xy") -> tuple[Array, ...]:
    return tuple(ops.meshgrid(arrays, indexing))
