"""Changes to a traced graph, before it is split into its two passes and cut into segments."""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ._attention import split_masks, store_kept_operands
from ._channels_last import put_channels_last
from ._crossings import separate_crossings
from ._editing import CASTS, add_call, is_map, traced_value
from ._grouped_heads import fold_repeated_heads
from ._liveness import base_of, is_aten, storages_of
from ._permutations import counts_from_zero, gather_by_inverses, is_equal, shape
from ._pooling import keep_less_of_pooling
from ._support import example, is_random, is_view, tensors_of, writes
from ._updates import lies_alike

aten = torch.ops.aten
# Work on fewer elements takes less time than its launch.
SMALL = 1 << 14


def stored_sizes(node: Node) -> list[int]:
    strided = [x for x in tensors_of(node) if x.layout == torch.strided]
    return [example(x.untyped_storage().nbytes()) // x.itemsize for x in strided]


def is_small_map(node: Node) -> bool:
    sizes = [size for part in (node, *node.all_input_nodes) for size in stored_sizes(part)]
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
        if is_unary and not is_random(node) and is_map(node) and all(map(is_map, node.users)):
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


def returned_storages(graph: Graph) -> set[int]:
    return {key for node in graph.output_node().all_input_nodes for key in storages_of(node)}


def retrace_views(node: Node) -> None:
    for view in node.users:
        if view.target is operator.getitem or (is_view(view) and view.args[0] is node):
            view.meta["val"] = traced_value(node, view.target, *view.args, **view.kwargs)
            retrace_views(view)


def drop_plain_copies(graph: Graph) -> None:
    """Such as dropout leaves when it is off. The backward pass might keep both arrays."""
    returned = returned_storages(graph)
    for copy in graph.find_nodes(op="call_function", target=aten.clone.default):
        source, base = copy.args[0], base_of(copy.args[0])
        # Others may write to inputs, to results, and to what another library's operator gives.
        is_own = is_aten(base) and returned.isdisjoint(storages_of(copy) | storages_of(source))
        if (
            is_own
            and not writes(base)
            and stored_sizes(base) == stored_sizes(copy) != []
            and lies_alike(source.meta["val"], copy.meta["val"])
            and source.meta.get("recompute") == copy.meta.get("recompute")
        ):
            copy.replace_all_uses_with(source)
            graph.erase_node(copy)
            retrace_views(source)


def merge_equal_nodes(graph: Graph) -> None:
    """PyTorch's pass would merge two of `randn_like(x)`, and it imports most of inductor."""
    returned = returned_storages(graph)
    seen: dict[tuple[Any, str], Node] = {}
    for node in list(graph.nodes):
        if node.op != "call_function" or is_random(node):
            continue
        if writes(node):
            seen.clear()
        # Results are tensors of their own, and so are lengths that depend on data.
        elif returned.isdisjoint(storages_of(node)) and not node.meta.get("unbacked_bindings"):
            # As text, 0.0 differs from -0.0, 0 and False. A node shows its name.
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def finished(module: GraphModule) -> GraphModule:
    """For each pass by itself."""
    widen_where_read(module.graph)
    separate_crossings(module.graph)
    store_kept_operands(module.graph)
    module.recompile()
    return module


def rewritten(module: GraphModule) -> GraphModule:
    module.graph.eliminate_dead_code()
    fold_repeated_heads(module.graph)
    drop_plain_copies(module.graph)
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
