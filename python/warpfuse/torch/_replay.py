"""`mode="reduce-overhead"`: a compiled graph as a CUDA graph, in PyTorch's CUDA graph trees.

The trees share one memory pool between all graphs, inductor's too. They record again when a weight
moves, and make a result that a later replay has overwritten raise when it is used.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.cudagraphs import find_input_mutations, get_stack_traces
from torch._inductor import cudagraph_trees
from torch._inductor.cudagraph_utils import (
    get_placeholder_info,
    log_cudagraph_skip_and_bump_counter,
)
from torch._inductor.utils import ALIGNMENT, count_tangents, get_first_incompatible_cudagraph_node
from torch.fx import GraphModule

from .._core import recordings
from .._jit import options_in_force
from ._segment import keeps_graph
from ._support import attribute, tensors_of

Boxed = Callable[[list[Any]], Any]


def obstacle(module: GraphModule) -> str | None:
    """Why a replay might not do what the graph does."""
    devices = {str(x.device) for node in module.graph.nodes for x in tensors_of(node)}
    if len(devices) > 1:
        return f"tensors on several devices ({', '.join(sorted(devices))})"
    for node in module.graph.find_nodes(op="placeholder"):
        if not isinstance(node.meta.get("val"), (torch.Tensor, torch.SymInt, int)):
            return f"an input that is no tensor or integer ({node.name})"
    if node := get_first_incompatible_cudagraph_node(module):
        return f"an operation that cannot be captured ({node.target})"
    return None


class Replays:
    """For the forward and the backward graph of one function."""

    def __init__(self) -> None:
        self.device: int | None = None  # on which the forward graph is replayed

    def of(self, run: Boxed, module: GraphModule, kind: str) -> Boxed:
        """`kind` is "inference", "forward" or "backward"."""
        is_backward = kind == "backward"
        gpus = [x.device.index for n in module.graph.nodes for x in tensors_of(n) if x.is_cuda]
        unrecorded = self.announced(run) if is_backward else run
        if not gpus or (is_backward and self.device is None):
            return unrecorded
        if why := obstacle(module):
            log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs due to {why}")
            return unrecorded
        if not is_backward:
            self.device = gpus[0]

        # These stay where they are from call to call. The others are copied for each replay.
        static: Sequence[int] = (
            range(count_tangents(module))
            if is_backward
            else torch._guards.TracingContext.get().fw_metadata.static_input_indices
        )
        updated = sorted(find_input_mutations(module.graph))
        constants = map(attribute, module.graph.find_nodes(op="get_attr"))
        settings = {
            "device_index": gpus[0],
            "is_backward": is_backward,
            "is_inference": kind == "inference",
            "stack_traces": get_stack_traces(module),
            "constants": tuple(x for x in constants if isinstance(x, torch.Tensor)),
            "placeholders": tuple(get_placeholder_info(module.graph)),
            "mutated_input_idxs": tuple(updated),
            "compile_id": torch._guards.CompileContext.current_compile_id(),
        }
        graphs: dict[tuple[bool, ...], Boxed] = {}  # by the options, which choose other kernels

        def replay(arguments: list[Any]) -> Any:
            # A recording would see no plans, a second backward pass would find what was saved
            # overwritten, and the trees would update an aligned copy.
            if recordings or (is_backward and keeps_graph()):
                return unrecorded(arguments)
            if any(arguments[i].data_ptr() % ALIGNMENT for i in updated):
                return unrecorded(arguments)
            key = tuple(options_in_force().values())
            if key not in graphs:
                graphs[key] = cudagraph_trees.cudagraphify_impl(run, arguments, static, **settings)
            return graphs[key](arguments)

        return replay

    def announced(self, run: Boxed) -> Boxed:
        """A backward pass that is not replayed still ends the trees' wait for it."""
        if (device := self.device) is None:
            return run

        def announce_and_run(arguments: list[Any]) -> Any:
            if manager := cudagraph_trees.get_manager(device, create_if_none_exists=False):
                manager.set_to_running_backward()
            return run(arguments)

        return announce_and_run
