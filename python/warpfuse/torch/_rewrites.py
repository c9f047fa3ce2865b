"""Changes to a traced graph, before it is split into its two passes and cut into segments."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ._attention import split_masks
from ._channels_last import put_channels_last
from ._crossings import separate_crossings
from ._editing import CASTS, add_call, is_map
from ._grouped_heads import fold_repeated_heads
from ._permutations import counts_from_zero, gather_by_inverses, is_equal, shape
from ._pooling import keep_less_of_pooling
from ._support import example, is_view, tensors_of

aten = torch.ops.aten
# Work on fewer elements takes less time than its launch.
SMALL = 1 << 14


def is_small_map(node: Node) -> bool:
    tensors = [x for part in (node, *node.all_input_nodes) for x in tensors_of(part)]
    sizes = [example(x.untyped_storage().nbytes()) // x.itemsize for x in tensors]
    return (is_map(node) or is_view(node)) and max(sizes, default=SMALL) < SMALL


def put_small_updates_last(graph: Graph) -> None:
    """Each batch norm updates its counter and statistics. Together, those share a few launches."""
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    if not updates:
        return
    first = min(updates)
    last = set(updates)
    for node in reversed([node for node in graph.nodes if node < first]):
        if node.users and last.issuperset(node.users) and is_small_map(node):
            first.prepend(node)
            last.add(first := node)


def sum_one_hot_rows(graph: Graph) -> None:
    """The gradient of a log-softmax sums the cotangent's rows. A loss gives each only one term."""
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        rows, casts = total.args[0], list[Any]()
        while rows.target in CASTS:
            rows, casts = rows.args[0], [rows.meta["val"].dtype, *casts]
        if rows.target is not aten.where.self or rows.meta["val"].ndim != 2 or total.kwargs:
            continue
        is_hot, term, zero = rows.args
        if total.args[1:] not in (([1], True), ([-1], True)) or is_hot.target is not aten.eq.Tensor:
            continue
        classes, target = is_hot.args
        if (
            counts_from_zero(classes)
            and (zero.target, zero.args) == (aten.scalar_tensor.default, (0,))
            and is_equal(shape(target), shape(total))
            and is_equal(shape(term), shape(total))
            and total.meta["val"].is_floating_point()
            and target.meta["val"].dtype in (torch.int32, torch.int64)
        ):
            is_class = add_call(total, aten.ge.Scalar, target, 0)
            is_class = add_call(
                total,
                aten.bitwise_and.Tensor,
                is_class,
                add_call(total, aten.lt.Scalar, target, classes.args[1]),
            )
            term = add_call(total, aten.where.self, is_class, term, zero)
            for dtype in casts:
                term = add_call(total, aten._to_copy.default, term, dtype=dtype)
            total.replace_all_uses_with(term)


def expand_last(graph: Graph) -> None:
    """A mean's gradient divides a broadcast cotangent, which gives it a size and a layout."""
    for node in list(graph.nodes):
        sources = node.all_input_nodes
        is_unary = len(sources) == 1 and sources[0].target is aten.expand.default
        is_pure = torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
        if is_unary and is_pure and is_map(node) and all(map(is_map, node.users)):
            small, size, *_ = sources[0].args
            if small.meta["val"].ndim == len(size) and node.args[0] is sources[0]:
                node.replace_input_with(sources[0], small)
                result = add_call(node, node.target, *node.args, **node.kwargs)
                node.replace_all_uses_with(add_call(node, aten.expand.default, result, size))


def widen_where_read(graph: Graph) -> None:
    """Or a cast that several segments read would be stored, at twice the size of its operand."""
    for cast in [node for node in graph.nodes if node.target in CASTS]:
        source = cast.args[0].meta["val"]
        if source.itemsize >= cast.meta["val"].itemsize or source.device != cast.meta["val"].device:
            continue
        for reader in list(cast.users):
            if is_map(reader) or reader.target is aten.sum.dim_IntList:
                with graph.inserting_before(reader):
                    reader.replace_input_with(cast, graph.node_copy(cast))
        if not cast.users:
            graph.erase_node(cast)


def finished(module: GraphModule) -> GraphModule:
    """For each pass by itself."""
    widen_where_read(module.graph)
    separate_crossings(module.graph)
    module.recompile()
    return module


def rewritten(module: GraphModule) -> GraphModule:
    module.graph.eliminate_dead_code()
    fold_repeated_heads(module.graph)
    split_masks(module.graph)
    sum_one_hot_rows(module.graph)
    gather_by_inverses(module.graph)
    expand_last(module.graph)
    keep_less_of_pooling(module.graph)
    module.graph.eliminate_dead_code()
    put_channels_last(module.graph)
    module.graph.eliminate_dead_code()
    put_small_updates_last(module.graph)
    module.recompile()
    return module
