"""Lowerings of grouped and 8-bit products."""

from typing import Any

import torch
from torch.fx import Node

import warpfuse as wf

from .._core import Error, Expr
from ._lowering import cast, lowers, with_node
from ._support import is_view, tensors_of

# Up to this k, float32 holds every sum of products of bytes.
EXACT_IN_FLOAT32 = 1024


@lowers("_grouped_mm.default")
def grouped_mm(a: Expr, b: Expr, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """A matrix beside a stack is cut along its own axis, and two matrices along k."""
    if bias is not None:
        raise Error("it has a bias")
    if a.ndim == 3:
        return a @ b if b.ndim == 3 else wf.grouped_matmul(b.mT, a.mT, offs).mT
    if b.ndim == 3:
        return wf.grouped_matmul(a, b, offs)
    weights = wf.zeros((len(offs), len(a), b.shape[1]), a.dtype)
    return wf.vjp(lambda w: wf.grouped_matmul(a.mT, w, offs), weights)[1](b)[0]


@with_node("_scaled_mm.default")
def scaled_mm(
    node: Node,
    a: Expr,
    b: Expr,
    scale_a: Expr,
    scale_b: Expr,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Any:
    is_by_line = scale_a.shape == (len(a), 1) and scale_b.shape == (1, b.shape[1])
    if not is_by_line and scale_a.size * scale_b.size != 1:
        raise Error("its scales are for blocks")
    if use_fast_accum or node.meta["val"].itemsize == 1:
        raise Error("it asks for sums or a result of fewer digits")
    product = wf.scaled_matmul(a, None, b, None, wf.float32) * scale_a * scale_b
    return product if bias is None else product + bias


def only_becomes_floats(node: Node) -> bool:
    def casts(user: Node) -> bool:
        is_cast = user.target is torch.ops.aten._to_copy.default
        is_map = is_cast or torch.Tag.pointwise in getattr(user.target, "tags", ())
        return is_map and all(x.is_floating_point() and x.itemsize <= 4 for x in tensors_of(user))

    return all(only_becomes_floats(user) if is_view(user) else casts(user) for user in node.users)


@with_node("_int_mm.default")
def int_mm(node: Node, a: Expr, b: Expr) -> Any:
    """The tensor cores' exact sums reach an epilogue as float32."""
    k = node.args[1].meta["val"].shape[0]
    if not (isinstance(k, int) and k <= EXACT_IN_FLOAT32) and not only_becomes_floats(node):
        raise Error("its sums may need more digits than a float32 has")
    return cast(wf.scaled_matmul(a, None, b, None, wf.float32), wf.int32)
