"""A value that the backward pass makes again must be the one that the forward pass had.

A 16-bit value is rounded if any of its readers in the same plan needs that, and the two passes have
other readers. An exponential of the difference, as in a softmax's gradient, would magnify it.
"""

import torch
from torch.fx import Graph, Node

from ._editing import CASTS, is_map
from ._lowering import ROUNDED
from ._support import is_view

aten = torch.ops.aten
# Each element of their results is one of their operands'.
SELECTIONS = (
    *(aten.clone, aten.where, aten.maximum, aten.minimum, aten.clamp, aten.relu, aten.amax),
    *(aten.amin, aten.cat, aten.constant_pad_nd, aten.flip, aten.index, aten.gather),
)


def is_narrow(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16)


def selects(node: Node) -> bool:
    return is_view(node) or getattr(node.target, "overloadpacket", None) in SELECTIONS


def computes(node: Node) -> bool:
    """Whether its result may have more digits than its type."""
    is_sum = getattr(node.target, "overloadpacket", None) in (aten.sum, aten.mean)
    return (is_sum or (is_map(node) and node.target not in CASTS)) and not selects(node)


def rounded_nodes(graph: Graph) -> dict[str, bool]:
    """By name, for each 16-bit value that the graph computes."""
    rounded: dict[str, bool] = {}

    def rounds_operands(reader: Node) -> bool:
        if selects(reader):
            return rounded.get(reader.name, True)
        return not is_narrow(reader) or not computes(reader)

    for node in reversed(graph.nodes):
        if node.op == "call_function" and is_narrow(node):
            rounded[node.name] = any(map(rounds_operands, node.users))
    return rounded


def round_alike(*graphs: Graph) -> None:
    """Marks, for `lower`, the values that only one of the passes would round."""
    forward, backward = map(rounded_nodes, graphs)
    differing = {
        name for name in forward.keys() & backward.keys() if forward[name] != backward[name]
    }
    for node in (node for graph in graphs for node in graph.nodes if node.name in differing):
        node.meta[ROUNDED] = computes(node)
