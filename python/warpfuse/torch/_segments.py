"""Cuts a graph into the runs of operations that Warpfuse takes, and those left to PyTorch.

A view belongs to neither side. Whoever needs it takes it again from its base, so it is never
stored, and it shares memory just as it was traced to. Each segment makes its own constants too.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from . import _calls  # noqa: F401  # it adds to the table of lowerings
from ._liveness import has_read, is_aten, is_fresh, readers, storages_of, unshared
from ._lowering import is_size
from ._partition import HAS_PADDED_ROWS
from ._segment import Segment, reinterpret
from ._support import attribute, is_dense, is_random, is_view, refusals, tensors_of, writes
from ._updates import Updates

aten = torch.ops.aten
# Kernels compile while PyTorch goes on tracing. Whatever fails there raises from the real call.
ahead = ThreadPoolExecutor(4, "warpfuse-precompile")


class Cutter:
    def __init__(self, module: GraphModule, donated: Iterable[Node]) -> None:
        self.donated = set(donated)
        self.nodes: list[Node] = list(module.graph.nodes)
        devices = [tensor.device for node in self.nodes for tensor in tensors_of(node)]
        found = (device for kind in ("cuda", "meta") for device in devices if device.type == kind)
        self.device = next(found, torch.device("cpu"))
        self.refused = refusals(self.nodes, self.device)
        self.updates = Updates(self.nodes, self.refused)
        self.views: set[Node] = set()
        for node in self.nodes:
            if self.is_shared(node):
                self.views.add(node)
        self.views.update(filter(self.is_constant, self.nodes))
        self.outer = Graph()
        self.copies: dict[Node, Node] = {}
        self.as_traced: set[Node] = set()  # results that lie exactly as they were traced to
        self.left_to_pytorch: dict[str, str] = {}

    def is_shared(self, node: Node) -> bool:
        if node in self.updates.targets:
            return False
        if node.op == "get_attr":
            return isinstance(attribute(node), GraphModule)
        if node.target is operator.getitem:
            return node.args[0] in self.views
        return node not in self.refused and is_view(node)

    def is_constant(self, node: Node) -> bool:
        """Whether only segments read it, and it is made from numbers alone, as by `arange`."""
        if (
            node in self.refused
            or node in self.updates.targets
            or is_random(node)
            or not is_aten(node)
        ):
            return False
        is_leaf = not any(map(tensors_of, node.all_input_nodes))
        return is_leaf and not any(reader in self.refused for reader in self.readers(node))

    def reached(self, node: Node) -> Iterator[Node]:
        """The views that a node reads, and what they and it read besides."""
        for source in node.all_input_nodes:
            yield source
            if source in self.views:
                yield from self.reached(source)

    def readers(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            yield from self.readers(user) if user in self.views else (user,)

    def run(self) -> Graph:
        run: dict[Node, None] = {}
        for node in self.nodes:
            if node in self.views or node in run:
                continue
            if self.updates.is_done(node):
                self.copies[node] = self.copy(node.args[0])
                continue
            reads_run = any(source in run for source in self.reached(node))
            if node not in self.refused or (reads_run and is_size(node)):
                run[node] = None
                run.update((user, None) for user in node.users if user.target is operator.getitem)
                continue
            # Anything else goes ahead of the run, and leaves it open.
            if reads_run or node.op == "output" or writes(node):
                self.add_segment(run, node)
                run = {}
            self.copy(node)
            if (why := self.refused[node]) is not None:
                self.left_to_pytorch[str(node.target)] = why
        return self.outer

    def copy(self, node: Node) -> Node:
        if node not in self.copies and (window := self.window_of(node)):
            self.copies[node] = self.outer.call_function(named(reinterpret), window)
        elif node not in self.copies:
            self.copies[node] = self.outer.node_copy(node, self.copy)
            # Some of PyTorch's kernels, such as FFTs, give other strides than they were traced to.
            if node.target is aten.view.default:
                self.copies[node].target = aten.reshape.default
        return self.copies[node]

    def window_of(self, view: Node) -> tuple[Any, ...] | None:
        """A chain of views of a segment's result as one call, where all its numbers are known."""
        base, value = view, view.meta.get("val")
        while base in self.views and base.op != "get_attr":
            base = base.args[0]
        if base not in self.as_traced or not isinstance(value, torch.Tensor):
            return None
        shape, strides, offset = tuple(value.shape), value.stride(), value.storage_offset()
        is_known = all(isinstance(n, int) for n in (*shape, *strides, offset))
        is_alike = value.dtype == base.meta["val"].dtype and storages_of(view) == storages_of(base)
        return (self.copies[base], shape, strides, offset) if is_known and is_alike else None

    def add_segment(self, run: dict[Node, None], following: Node) -> None:
        if not run:
            return
        reached = {source for node in run for source in self.reached(node)}
        outputs = [
            node
            for node in run
            if writes(node) or any(reader not in run for reader in self.readers(node))
        ]
        places = self.updates.place(outputs, following)
        inputs = sorted(reached - self.views - run.keys() | {*places.values()})
        nodes = sorted(reached & self.views | run.keys())
        # The planner takes two inputs for separate memory.
        donated = {node for node in unshared(inputs) if self.is_donated(node, following)}
        segment = Segment(nodes, inputs, outputs, places, donated, self.device)
        if self.device.type == "cuda":
            ahead.submit(segment.compile_ahead)
        box = self.outer.call_function(named(segment.box), tuple(map(self.on_device, inputs)))
        results = self.outer.call_function(named(segment._call_boxed), (box,))
        for position, node in enumerate(outputs):
            self.copies[node] = self.outer.call_function(operator.getitem, (results, position))
            is_plain = node not in places and HAS_PADDED_ROWS not in node.meta
            if is_plain and tensors_of(node) and is_dense(node.meta["val"]):
                self.as_traced.add(node)

    def is_donated(self, node: Node, following: Node) -> bool:
        is_own = node in self.donated or is_fresh(node, self.refused)
        if not is_own or node in self.updates.targets or writes(node):
            return False
        return all(has_read(reader, following, self.refused) for reader in readers(node))

    def on_device(self, node: Node) -> Node:
        """PyTorch lets a scalar on the CPU meet tensors on a GPU."""
        if all(tensor.device == self.device for tensor in tensors_of(node)):
            return self.copy(node)
        return self.outer.call_method("to", (self.copy(node), self.device), {"non_blocking": True})


def named(method: Callable[..., Any]) -> Callable[..., Any]:
    """As an object that FX keeps, and does not look up by a qualified name."""
    function = functools.partial(method)
    vars(function).update(__name__=f"warpfuse_{method.__name__}", __module__=__name__)
    return function


def cut_into_segments(
    module: GraphModule, donated: Iterable[Node] = ()
) -> tuple[GraphModule, dict[str, str]]:
    """A module that takes a list of arguments; and the operations left to PyTorch, with why."""
    cutter = Cutter(module, donated)
    graph = cutter.run()
    graph.set_codegen(_BoxedCodeGen())
    return GraphModule(module, graph), cutter.left_to_pytorch
