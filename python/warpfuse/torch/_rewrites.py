"""Changes to a traced graph, before it is split into its two passes and cut into segments."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ._channels_last import put_channels_last
from ._editing import add_call
from ._grouped_heads import fold_repeated_heads
from ._pooling import keep_less_of_pooling
from ._support import example, is_view, tensors_of

aten = torch.ops.aten
CASTS = aten._to_copy.default, torch.ops.prims.convert_element_type.default
# Work on fewer elements takes less time than its launch.
SMALL = 1 << 14


def is_small_map(node: Node) -> bool:
    is_map = torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_view(node)
    tensors = [x for part in (node, *node.all_input_nodes) for x in tensors_of(part)]
    sizes = [example(x.untyped_storage().nbytes()) // x.itemsize for x in tensors]
    return (is_map or node.target in CASTS) and max(sizes, default=SMALL) < SMALL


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
            (classes.target, classes.args[:1], classes.args[2:])
            == (aten.arange.start_step, (0,), ())
            and (zero.target, zero.args) == (aten.scalar_tensor.default, (0,))
            and is_column(target, total)
            and is_column(term, total)
            and total.meta["val"].is_floating_point()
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


def is_column(node: Node, like: Node) -> bool:
    return bool(statically_known_true(sym_eq(node.meta["val"].shape, like.meta["val"].shape)))


def rewritten(module: GraphModule) -> GraphModule:
    module.graph.eliminate_dead_code()
    fold_repeated_heads(module.graph)
    sum_one_hot_rows(module.graph)
    keep_less_of_pooling(module.graph)
    module.graph.eliminate_dead_code()
    put_channels_last(module.graph)
    module.graph.eliminate_dead_code()
    put_small_updates_last(module.graph)
    module.recompile()
    return module
