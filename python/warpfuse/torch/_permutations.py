"""A scatter by a permutation is a gather by its inverse, which fuses and needs no atomics.

A mixture of experts sorts its tokens' copies by expert, and moves whole rows so in both passes.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ._editing import add_call, shape_of

aten = torch.ops.aten


def is_equal(first: Any, second: Any) -> bool:
    return bool(statically_known_true(sym_eq(first, second)))


def shape(node: Any) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)


def counts_from_zero(node: Any) -> bool:
    is_range = node.target is aten.arange.start_step and not node.meta["val"].is_floating_point()
    return is_range and node.args[0] == 0 and node.args[2:] in ((), (1,))


def is_permutation(node: Any) -> bool:
    """Whether it is a sort's indices, or their inverse."""
    if not isinstance(node, Node) or len(shape(node)) != 1:
        return False
    if node.target is operator.getitem:
        return node.args[1] == 1 and node.args[0].target in (aten.sort.default, aten.sort.stable)
    if node.target is not aten.index_put.default or any(node.args[3:]):
        return False
    _, (places,), values = node.args[:3]
    is_whole = is_equal(shape(places), shape(node)) and is_equal(shape(values), shape(node))
    return is_whole and counts_from_zero(values) and is_permutation(places)


def inverse_of(order: Node, before: Node) -> Any:
    if order.target is aten.index_put.default:
        return order.args[1][0]
    like = {"dtype": torch.int64, "device": order.meta["val"].device}
    places = add_call(before, aten.arange.start_step, 0, *shape_of(order, before), **like)
    return add_call(before, aten.index_put.default, places, [order], places)


def undivided(index: Any) -> tuple[Any, int]:
    """`order // k` names each row k times."""
    is_floor = index.target is aten.div.Tensor_mode and index.kwargs["rounding_mode"] is not None
    if (is_floor or index.target is aten.floor_divide.default) and isinstance(index.args[1], int):
        return index.args[0], index.args[1]
    return index, 1


def gather_by_inverses(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
        target, indices, values = node.args[:3]
        if len(indices) != 1 or len(shape(node)) < 2 or not node.meta["val"].is_contiguous():
            continue
        (order, count), adds = undivided(indices[0]), any(node.args[3:])
        rows, *rest = shape(node)
        if not (
            is_permutation(order)
            and (adds or count == 1)
            and is_equal(shape(order), (rows * count,))
            and is_equal(shape(values), (rows * count, *rest))
            and values.meta["val"].dtype == node.meta["val"].dtype
            and values.meta["val"].is_contiguous()
        ):
            continue
        result = add_call(node, aten.index.Tensor, values, [inverse_of(order, node)])
        if count > 1:
            rows, *rest = shape_of(target, node)
            copies = add_call(node, aten.view.default, result, [rows, count, *rest])
            result = add_call(
                node, aten.sum.dim_IntList, copies, [1], dtype=values.meta["val"].dtype
            )
        node.replace_all_uses_with(
            add_call(node, aten.add.Tensor, target, result) if adds else result
        )
