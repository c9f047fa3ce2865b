"""The table that turns ATen's operations into array math. Other modules fill it.

A lowering takes the operation's arguments, with Exprs for tensors. `lower` casts its result.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_arg

import warpfuse as wf

from .._core import DType, Error, Expr, call_at, materialized
from .._libraries import to_dtype
from ._origins import origin_of

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

# By name, with the overload ("aten::max.dim") or for all of them ("aten::add"). Each takes the
# node first.
LOWERINGS: dict[str, Callable[..., Any]] = {}
# What `torch.empty` and its kin take besides a shape. The node's value has their outcome.
PLACEMENT = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"}
# Notes on a node: that its value is rounded to its type; the order in which its axes are stored.
ROUNDED, STORED = "warpfuse_rounded", "warpfuse_stored"
SYM_SIZE = torch.ops.aten.sym_size.int
# The least magnitude that rounds past each FP8 type's largest value, and what eager then gives:
# infinity, NaN, or in later releases that value. `astype` always saturates.
FP8_OVERFLOW = {
    to_dtype(dtype): (least, torch.tensor(math.inf, device="cpu").to(dtype).item())
    for dtype, least in [(torch.float8_e4m3fn, 464 + 2**-15), (torch.float8_e5m2, 61440.0)]
}
# Eager casts a float to a byte by way of a wider integer, so it wraps.
WIDER_THAN_BYTE = {wf.uint8: wf.int64, wf.int8: wf.int32}


class SelfContained(wf.Jitted):
    """For a function that captures no array, which saves searching a whole graph for them."""

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return self.__wrapped__(*args, **kwargs), []


def lowering_of(target: Any) -> Callable[..., Any] | None:
    if target is operator.getitem:
        return lambda node, items, index: items[index]
    if isinstance(target, torch._ops.HigherOrderOperator):
        return LOWERINGS.get(f"higher_order::{target.name()}")
    if not isinstance(target, torch._ops.OpOverload):
        return None
    name, _, overload = target.name().partition(".")
    exact = LOWERINGS.get(f"{name}.{overload or 'default'}")
    return exact or (None if target._schema.is_mutable else LOWERINGS.get(name))


def is_size(node: Node) -> bool:
    """Whether it is a length, or plain arithmetic on lengths."""
    if node.op != "call_function" or not isinstance(node.meta.get("val"), (int, torch.SymInt)):
        return False
    sources = [source.meta.get("val") for source in node.all_input_nodes]
    return node.target is SYM_SIZE or all(isinstance(x, torch.SymInt) for x in sources)


def lower(node: Node, value_of: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    if is_size(node):
        return args[0].shape[args[1]] if node.target is SYM_SIZE else node.target(*args)
    lowering = lowering_of(node.target)
    if lowering is None:
        raise Error(f"Warpfuse has no {node.target}")
    kwargs = {name: value for name, value in kwargs.items() if name not in PLACEMENT}

    def apply() -> Any:
        result = typed_like(lowering(node, *args, **kwargs), node.meta["val"])
        if node.meta.get(ROUNDED):
            result = wf.astype(result, result.dtype)
        if order := node.meta.get(STORED):
            stored = materialized(wf.permute_dims(result, order))
            result = wf.permute_dims(stored, sorted(order, key=order.__getitem__))
        return result

    return call_at(*origin_of(node), apply)


def typed_like(result: Any, traced: Any) -> Any:
    if isinstance(traced, (tuple, list)):
        return [typed_like(*pair) for pair in zip(result, traced, strict=True)]
    return cast(result, traced.dtype) if isinstance(traced, torch.Tensor) else result


def with_node(names: str) -> Callable[[Lowering], Lowering]:
    def add(lowering: Lowering) -> Lowering:
        LOWERINGS.update(
            {name if "::" in name else f"aten::{name}": lowering for name in names.split()}
        )
        return lowering

    return add


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    def add(lowering: Lowering) -> Lowering:
        with_node(names)(lambda node, /, *args, **kwargs: lowering(*args, **kwargs))
        return lowering

    return add


def type_of(node: Node) -> DType:
    return to_dtype(node.meta["val"].dtype)


def cast(x: Any, dtype: Any) -> Expr:
    """Unlike `astype`, it overflows as eager does, and does not round a value that has the type."""
    dtype = to_dtype(dtype)
    if isinstance(x, Expr) and x.dtype == dtype and is_narrow_float(dtype):
        return x
    if dtype in FP8_OVERFLOW:
        least, overflow = FP8_OVERFLOW[dtype]
        if not math.isfinite(overflow):
            x = wf.astype(x, wf.float32)
            x = wf.where(abs(x) >= least, x * overflow, x)
    elif dtype in WIDER_THAN_BYTE and is_float(wf.result_type(x)):
        x = wf.astype(x, WIDER_THAN_BYTE[dtype])
    result: Expr = wf.astype(x, dtype)
    return result


def is_float(dtype: DType) -> bool:
    return wf.isdtype(dtype, "real floating")


def is_narrow_float(dtype: DType) -> bool:
    return is_float(dtype) and wf.finfo(dtype).bits < 32
