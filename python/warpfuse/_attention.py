"""Attention with any mask and any score."""

from collections.abc import Callable
from typing import TypeAlias

from ._closures import higher_order_operation, put_together
from ._core import Expr, ops
from ._jit import Array
from .masks import Mask

# What the softmax takes in place of `s`, a query's scaled product with a key: score(s, b, h, i, j).
Score: TypeAlias = Callable[[Expr, Expr, Expr, Expr, Expr], Expr | float]


@higher_order_operation
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | Array = None,
    score: Score | None = None,
    scale: Array = None,
    return_lse: bool = False,
    dropout: Array = 0.0,
    seed: Array = None,
) -> Array:
    """softmax(score(q @ k.mT * scale)) @ v, over the keys that `mask` shows.

    `q` is [batch, heads, queries, size], `k` [batch, key heads, keys, size] and `v`
    [batch, key heads, keys, value size]. `mask` is a function, or a bool array that broadcasts to
    [batch, heads, queries, keys]. `scale` is 1 / sqrt(size) by default. With `return_lse`, the
    result is a pair. A query that sees no key gives zeros, and a log-sum-exp of -inf.
    """
    options = put_together(mask), put_together(score), scale, dropout, seed
    values, lse = ops.attention(q, k, v, options)
    return (values, lse) if return_lse else values


@higher_order_operation
def paged_attention(
    q: Array,
    keys: Array,
    values: Array,
    page_table: Array,
    lengths: Array,
    query_ends: Array = None,
    mask: Mask | Array = None,
    score: Score | None = None,
    scale: Array = None,
    return_lse: bool = False,
    dropout: Array = 0.0,
    seed: Array = None,
    key_scale: Array = None,
    value_scale: Array = None,
) -> Array:
    """`attention` of `q`, [tokens, heads, size], to a cache of [page, slot, key heads, size].

    Sequence b has `lengths[b]` keys, on the pages `page_table[b]`. Its queries are the tokens up to
    `query_ends[b]`, or by default an equal share, and they are its last positions: `i` counts from
    the start of the sequence. Tokens after the last end give zeros.

    `keys` and `values` have the type of `q`, or are both FP8. They stand for their products with
    `key_scale` and `value_scale`: each a float, or an array with an element for each key head.
    """
    options = put_together(mask), put_together(score), scale, dropout, seed
    cache = keys, values, page_table, lengths, key_scale, value_scale
    mixed, lse = ops.paged_attention(q, cache, query_ends, options)
    return (mixed, lse) if return_lse else mixed
