"""Keeps a change of layout out of the kernels that read an array at shifted places.

A transposing kernel stages only plain loads. It would fetch those of a pool, a pad or a join one by
one, which takes many times as long as a copy of its own.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ._convolution import BACKWARD, FORWARD, Convolution
from ._editing import CASTS, add_node, is_map, laid_out, traced_value
from ._lowering import STORED, lowering_of
from ._orders import memory_order
from ._support import axes_by_stride, axis_order, example, is_view, maker_of

aten = torch.ops.aten
# For fewer elements, another launch costs more than it saves.
LARGE = 1 << 20


def innermost(node: Any) -> int | None:
    """The axis, for a large array with no broadcast ones."""
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or example(x.numel()) < LARGE:
        return None
    axis = axes_by_stride(x)[-1]
    return axis if example(x.stride(axis)) else None


def shifts(node: Node) -> bool:
    name = str(maker_of(node).target)
    is_named = any(word in name for word in ("pool", "upsample", "_pad", "aten.cat."))
    return is_named and lowering_of(maker_of(node).target) is not None


def across(node: Node) -> list[Node]:
    """The operands that lie another way than the result."""
    return [
        source
        for source in maker_of(node).all_input_nodes
        if innermost(source) not in (None, innermost(node))
        and source.meta["val"].ndim == node.meta["val"].ndim
        and innermost(node) in axes_by_stride(source.meta["val"])
    ]


def store(node: Any) -> None:
    while node.target in CASTS and node.args[0].meta["val"].itemsize < node.meta["val"].itemsize:
        node = node.args[0]
    node.meta[STORED] = axis_order(node.meta["val"]) or list(range(node.meta["val"].ndim))


def cross_before_repeating(node: Node) -> None:
    """An image changes its layout while it is small, if only a copy reads it once it is large."""
    if node.target is not torch.ops.warpfuse.upsample.default or len(node.users) != 1:
        return
    (copy,) = node.users
    small, large = (example(n.meta["val"].numel()) for n in (node.args[0], node))
    repeats = str(node.args[3]).startswith("nearest") and LARGE <= small <= large // 2
    if repeats and copy.target is aten.clone.default and across(copy):
        node.meta["val"] = traced_value(node, laid_out, node, axis_order(copy.meta["val"]))


def separate_crossings(graph: Graph) -> None:
    nodes = [n for n in graph.nodes if n.op == "call_function" and innermost(n) is not None]
    for node in nodes:
        cross_before_repeating(node)
    feeds_shift: set[Node] = set()
    for node in reversed(nodes):
        if shifts(node) or (node in feeds_shift and (is_map(node) or is_view(node))):
            feeds_shift.update(maker_of(node).all_input_nodes)
    is_shifted: set[Node] = set()
    for node in nodes:
        if shifts(node):
            for source in across(node):
                if source in is_shifted:
                    store(source)
                value = traced_value(source, laid_out, source, axis_order(node.meta["val"]))
                store(copy := add_node(maker_of(node), value, aten.clone.default, source))
                maker_of(node).replace_input_with(source, copy)
            # A product and a later plan then share one array.
            if memory_order(node) and not all(is_map(user) or shifts(user) for user in node.users):
                store(node)
        elif is_map(node) and (crossing := across(node)):
            for source in is_shifted.intersection(crossing):
                store(source)
            if node in feeds_shift:
                store(node)
            continue
        # A convolution's epilogue would write across its rows one by one, too.
        convolves = maker_of(node).target in (FORWARD, BACKWARD)
        starts = shifts(node) or (convolves and Convolution.of(maker_of(node)).is_ours)
        follows = (is_map(node) or is_view(node)) and is_shifted & {*node.all_input_nodes}
        if STORED not in node.meta and (starts or follows):
            is_shifted.add(node)
