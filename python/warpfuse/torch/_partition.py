"""What the backward pass keeps, and what it makes again."""

from collections.abc import Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .._core import Error
from .._libraries import dense_strides
from ._attention import recompute_masks
from ._editing import add_call
from ._liveness import base_of, mark_shared, unshared
from ._rewrites import finished, merge_equal_nodes
from ._rounding import round_alike
from ._support import axis_order, is_random, is_view, tensors_of

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
HAS_PADDED_ROWS = "warpfuse_has_padded_rows"  # a key of a node's `meta`
LONG_ROW = 256


def padded_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Of long rows of 16-bit values, as the planner's own copies have them."""
    return dense_strides([*shape[:-1], shape[-1] + -shape[-1] % 64])


def pad_saved_products(forward: Graph, backward: Graph, num_fwd_outputs: int) -> None:
    """Aligns the rows of the products that only the backward pass sees, such as logits.

    Their stores are then whole vectors, and their gradients, which products read by TMA, can take
    their memory.
    """
    if any("as_strided" in str(node.target) for node in (*forward.nodes, *backward.nodes)):
        return
    results = forward.output_node().args[0]
    alone = unshared([node for node in results if isinstance(node, Node)])
    inputs = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for saved in results[num_fwd_outputs:]:
        chain = [saved]
        while is_view(chain[-1]):
            chain.append(chain[-1].args[0])
        if chain[-1].target not in PRODUCTS or saved not in alone:
            continue
        values = [x for node in chain for x in tensors_of(node)]
        length = values[-1].shape[-1]
        is_odd = isinstance(length, int) and length > LONG_ROW and length % 8
        keeps_rows = all(x.ndim > 1 and str(x.shape[-1]) == str(length) for x in values)
        if is_odd and keeps_rows and values[0].itemsize == 2 and not any(map(axis_order, values)):
            chain[-1].meta[HAS_PADDED_ROWS] = inputs[saved.name].meta[HAS_PADDED_ROWS] = True


def updated_inputs(graph: Graph) -> list[Node]:
    return [x.args[0] for x in graph.find_nodes(op="call_function", target=aten.copy_.default)]


def save_copies_of_updated(forward: Graph, backward: Graph, num_fwd_outputs: int) -> None:
    """The partitioner may keep an input for its old values, though the forward pass updates it."""
    overwritten = set(updated_inputs(forward))
    targets = {node.name for node in updated_inputs(backward)}
    output = forward.output_node()
    results = list(output.args[0])
    for position, saved in enumerate(results[num_fwd_outputs:], num_fwd_outputs):
        if base_of(saved) in overwritten and saved.name not in targets:
            first = min(forward.find_nodes(op="call_function", target=aten.copy_.default))
            results[position] = add_call(max(first, saved.next), aten.clone.default, saved)
    output.update_arg(0, tuple(results))


def draws(graph: Graph) -> dict[str, Node]:
    """The random operations, by name."""
    return {node.name: node for node in graph.nodes if is_random(node)}


def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """To save memory, the partitioner may put a random operation in both passes. But it replays the
    generator only for one that is marked as a checkpoint's.
    """
    recompute_masks(joint.graph)
    joint.graph.eliminate_dead_code()
    merge_equal_nodes(joint.graph)
    marked: set[str] = set()
    while True:
        with torch._functorch.config.patch(cse=False):
            forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        twice = draws(forward.graph).keys() & draws(backward.graph).keys()
        if not twice:
            pad_saved_products(forward.graph, backward.graph, kwargs["num_fwd_outputs"])
            save_copies_of_updated(forward.graph, backward.graph, kwargs["num_fwd_outputs"])
            mark_shared(forward.graph, backward.graph)
            round_alike(forward.graph, backward.graph)
            return finished(forward), finished(backward)
        if twice <= marked:
            raise Error(f"the backward pass would draw other numbers for {min(twice)}")
        marked |= twice
        for name, node in draws(joint.graph).items():
            if name in twice:
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                node.meta.pop("ac_graph_id", None)  # or a checkpoint's last value is unmarked again
