"""Arrays of 8- and 4-bit values with scales, and scaled and grouped products."""

from collections.abc import Sequence

from ._core import DType, ops
from ._dtypes import DTypeLike
from ._jit import Array, operation


@operation
def quantize(
    x: Array, dtype: DTypeLike, block: Sequence[int] | None = None, *, power_of_two: bool = False
) -> tuple[Array, Array]:
    """Values of an FP8 type or int8, and a float32 scale for each block: x ≈ values × scales.

    `block` gives the last axes' lengths, each a power of two or -1 for the whole axis; earlier axes
    have 1. With none, all of `x` is one block. In the formats "int4" and "float4_e2m1", two values
    share a uint8 along the last axis, the first in its low half.
    """
    is_format = isinstance(dtype, str) and dtype not in DType.__members__
    values, scales = (ops.quantize_packed if is_format else ops.quantize)(
        x, dtype, block, power_of_two
    )
    return values, scales


@operation
def dequantize(
    values: Array, scales: Array, dtype: DTypeLike = DType.float32, *, format: str | None = None
) -> Array:
    """values × scales. The blocks follow from the two shapes. Packed values need their `format`."""
    return ops.dequantize(values, scales, dtype, format)


@operation
def scaled_matmul(
    a: Array,
    a_scales: Array,
    b: Array,
    b_scales: Array,
    dtype: DTypeLike = DType.bfloat16,
    *,
    a_format: str | None = None,
    b_format: str | None = None,
) -> Array:
    """The product of two dequantised matrices. An operand whose scales are None counts as it is.

    One with a format, as in `quantize`, is packed along k.
    """
    return ops.scaled_matmul(a, a_scales, b, b_scales, dtype, a_format, b_format)


@operation
def grouped_matmul(
    x: Array,
    weights: Array,
    ends: Array,
    x_scales: Array = None,
    weight_scales: Array = None,
    dtype: DTypeLike | None = None,
    *,
    weight_format: str | None = None,
) -> Array:
    """Rows `ends[g - 1]` to `ends[g]` of `x` times `weights[g]`; later rows give zeros.

    With scales or an 8-bit operand it is a scaled product, and bfloat16 unless told. Weights with
    a format, as in `quantize`, are packed along k.
    """
    return ops.grouped_matmul(x, weights, ends, x_scales, weight_scales, dtype, weight_format)
