"""Several GPUs: collectives inside a function, and the parallel layers made of them.

Every rank of a group must make the same calls, with the same shapes. The gradient of a collective
is that of the sum of all ranks' losses.
"""

from collections.abc import Callable
from typing import Literal

from ._attention import Score
from ._closures import higher_order_operation, put_together
from ._core import Expr, ops
from ._jit import Array, operation
from ._process_groups import Group
from .masks import Mask

__all__ = [
    "Group", "all_gather", "all_reduce", "all_to_all", "column_parallel_linear", "halo", "moe",
    "positions", "reduce_scatter", "ring_attention", "row_parallel_linear", "shard", "shift",
]  # fmt: skip

Layout = Literal["zigzag", "contiguous"]


@operation
def all_reduce(x: Array, group: Group, op: Literal["sum", "mean", "max", "min"] = "sum") -> Array:
    return ops.all_reduce(x, group, op)


@operation
def all_gather(x: Array, group: Group, axis: int = 0) -> Array:
    """All ranks' arrays, joined along `axis`."""
    return ops.all_gather(x, group, axis)


@operation
def reduce_scatter(x: Array, group: Group, axis: int = 0) -> Array:
    """This rank's share, along `axis`, of the sum."""
    return ops.reduce_scatter(x, group, axis)


@operation
def all_to_all(x: Array, group: Group, split_axis: int = 0, concat_axis: int = 0) -> Array:
    """Rank r gets share r along `split_axis` from each rank, and joins them along `concat_axis`."""
    return ops.all_to_all(x, group, split_axis, concat_axis)


@operation
def shift(x: Array, group: Group, by: int = 1) -> Array:
    """The array of the rank `by` before this one, round the ring."""
    return ops.shift(x, group, by)


@operation
def halo(
    x: Array,
    group: Group,
    width: int = 1,
    axis: int = 0,
    mode: str = "constant",
    constant_values: Array = 0,
) -> Array:
    """`x` between `width` elements from each neighbour along `axis`. The two ends are `pad`'s."""
    return ops.halo(x, group, width, axis, mode, constant_values)


@operation
def column_parallel_linear(x: Array, weight: Array, group: Group, bias: Array = None) -> Array:
    """This rank's share of the outputs, from all of `x` and its share of the weight's rows."""
    return ops.column_parallel_linear(x, weight, group, bias)


@operation
def row_parallel_linear(x: Array, weight: Array, group: Group, bias: Array = None) -> Array:
    """All the outputs, from this rank's share of the columns of `x` and of the weight."""
    return ops.row_parallel_linear(x, weight, group, bias)


@operation
def positions(length: int, group: Group, layout: Layout = "zigzag") -> Array:
    """Where this rank's tokens lie in a sequence of `length`."""
    return ops.positions(length, group, layout)


@operation
def shard(x: Array, group: Group, axis: int = 0, layout: Layout = "zigzag") -> Array:
    """This rank's tokens of a whole sequence, which lies along `axis`."""
    return ops.shard(x, group, axis, layout)


@higher_order_operation
def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    group: Group,
    mask: Mask | Array = None,
    score: Score | None = None,
    scale: Array = None,
    return_lse: bool = False,
    dropout: Array = 0.0,
    seed: Array = None,
    layout: Layout = "zigzag",
) -> Array:
    """`attention` over all ranks' tokens, each rank holding those at its `positions`.

    `mask` and `score` see positions in the whole sequence.
    """
    options = put_together(mask), put_together(score), scale, dropout, seed
    values, lse = ops.ring_attention(q, k, v, group, options, layout)
    return (values, lse) if return_lse else values


@higher_order_operation
def moe(
    x: Array,
    router_logits: Array,
    gate: Array,
    up: Array,
    down: Array,
    top_k: int,
    group: Group,
    normalize: bool = True,
    activation: Callable[[Expr], Expr] | None = None,
    capacity: int | None = None,
) -> Array:
    """`nn.moe`, with each rank holding its own tokens and an equal run of the experts.

    A rank sends `capacity` tokens to each, by default all that it has. Any that do not fit come
    back as NaN, and their rank raises.
    """
    options = normalize, put_together(activation) or ops.silu
    return ops.parallel_moe(x, router_logits, gate, up, down, top_k, group, options, capacity)
