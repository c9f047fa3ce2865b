"""What the backward pass keeps, and what it makes again."""

from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._functorch.compile_utils import fx_graph_cse
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .._core import Error
from ._attention import recompute_masks


def draws(graph: Graph) -> dict[str, Node]:
    """The random operations, by name."""
    seeded = torch.Tag.nondeterministic_seeded
    return {node.name: node for node in graph.nodes if seeded in getattr(node.target, "tags", ())}


def merge_equal_nodes(joint: GraphModule) -> None:
    """PyTorch's pass knows only some random operations, and would merge two of `randn_like(x)`."""
    for name, node in draws(joint.graph).items():
        node.update_kwarg("draw", name)
    merged = fx_graph_cse(joint.graph)
    for node in draws(merged).values():
        node.kwargs = {key: value for key, value in node.kwargs.items() if key != "draw"}
    joint.graph = merged


def partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """To save memory, the partitioner may put a random operation in both passes. But it replays the
    generator only for one that is marked as a checkpoint's.
    """
    recompute_masks(joint.graph)
    joint.graph.eliminate_dead_code()
    merge_equal_nodes(joint)
    marked: set[str] = set()
    while True:
        with torch._functorch.config.patch(cse=False):
            forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        twice = draws(forward.graph).keys() & draws(backward.graph).keys()
        if not twice:
            return forward, backward
        if twice <= marked:
            raise Error(f"the backward pass would draw other numbers for {min(twice)}")
        marked |= twice
        for name, node in draws(joint.graph).items():
            if name in twice:
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                node.meta.pop("ac_graph_id", None)  # or a checkpoint's last value is unmarked again
