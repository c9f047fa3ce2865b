"""Changes to a traced graph, before it is split into its two passes and cut into segments."""

import torch
from torch.fx import Graph, GraphModule, Node

from ._channels_last import put_channels_last
from ._grouped_heads import fold_repeated_heads
from ._pooling import keep_less_of_pooling
from ._support import example, is_view, tensors_of

# Work on fewer elements takes less time than its launch.
SMALL = 1 << 14


def is_small_map(node: Node) -> bool:
    is_map = torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_view(node)
    is_cast = node.target is torch.ops.aten._to_copy.default
    tensors = [x for part in (node, *node.all_input_nodes) for x in tensors_of(part)]
    sizes = [example(x.untyped_storage().nbytes()) // x.itemsize for x in tensors]
    return (is_map or is_cast) and max(sizes, default=SMALL) < SMALL


def put_small_updates_last(graph: Graph) -> None:
    """Each batch norm updates its counter and statistics. Together, those share a few launches."""
    updates = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    if not updates:
        return
    first = min(updates)
    last = set(updates)
    for node in reversed([node for node in graph.nodes if node < first]):
        if node.users and last.issuperset(node.users) and is_small_map(node):
            first.prepend(node)
            last.add(first := node)


def rewritten(module: GraphModule) -> GraphModule:
    module.graph.eliminate_dead_code()
    fold_repeated_heads(module.graph)
    keep_less_of_pooling(module.graph)
    module.graph.eliminate_dead_code()
    put_channels_last(module.graph)
    module.graph.eliminate_dead_code()
    put_small_updates_last(module.graph)
    module.recompile()
    return module
