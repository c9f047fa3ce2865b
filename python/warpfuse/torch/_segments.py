"""Cuts a graph into the runs of operations that Warpfuse takes, and those left to PyTorch.

A view belongs to neither side. Whoever needs it takes it again from its base, so it is never
stored, and it shares memory just as it was traced to.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen
from torch.utils._python_dispatch import _disable_current_modes

import warpfuse as wf

from .._core import Spec
from .._libraries import tensor_allocator
from . import _calls  # noqa: F401  # it adds to the table of lowerings
from ._lowering import SelfContained, is_size, lower
from ._support import attribute, axis_order, example, is_view, refusals, tensors_of
from ._updates import Updates

aten = torch.ops.aten
# Kernels compile while PyTorch goes on tracing. Whatever fails there raises from the real call.
ahead = ThreadPoolExecutor(4, "warpfuse-precompile")


class Segment(SelfContained):
    """One jitted function, whose results lie in memory as they were traced to.

    A graph calls `box`, drops its own references, and gives the list to `_call_boxed`. So a tensor
    that nothing else needs is freed after the last step that reads it. The traced graph has
    autocast's casts and autograd's work in it already, so that call follows neither.
    """

    def __init__(
        self,
        nodes: list[Node],
        inputs: list[Node],
        outputs: list[Node],
        places: dict[Node, Node],
        device: Any,
    ) -> None:
        super().__init__(self.trace)
        self.nodes, self.inputs, self.outputs, self.device = nodes, inputs, outputs, device
        with _disable_current_modes():
            self.like = torch.empty(0, device=device)  # since a segment may read no tensor
        # An update of an input is written in place, to this one of the call's arrays. Any other
        # result is made row-major, with its axes in their traced order.
        arrays = [None, *filter(tensors_of, inputs)]
        self.updated = [arrays.index(places[n]) if n in places else None for n in outputs]
        self.orders = [None if n in places else axis_order(n.meta["val"]) for n in outputs]

    def trace(self, like: Any, *arguments: Any) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        for node in self.nodes:
            is_graph = node.op == "get_attr"
            values[node] = attribute(node) if is_graph else lower(node, values.__getitem__)
        results = [
            wf.permute_dims(values[node], order) if order else values[node]
            for node, order in zip(self.outputs, self.orders, strict=True)
        ]
        return results if any(map(tensors_of, self.outputs)) else [*results, like]

    def _places(self, specs: list[Spec]) -> list[Any]:
        """For each array that `trace` returns, its allocator or the array that it updates."""
        described = zip(self.outputs, self.updated, self.orders, strict=True)
        arrays = [(i, order) for node, i, order in described if tensors_of(node)] or [(None, None)]
        return [
            updated or tensor_allocator(self.device, spec, order)
            for spec, (updated, order) in zip(specs, arrays, strict=True)
        ]

    def box(self, *arguments: Any) -> list[Any]:
        return [self.like, *arguments]

    def compile_ahead(self, target: str | None = None) -> None:
        """For the traced sizes."""

        def stand_in(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return example(x)
            shape, strides = ([example(n) for n in lengths] for lengths in (x.shape, x.stride()))
            return torch.empty_strided(shape, strides, dtype=x.dtype, device="meta")

        arguments = [stand_in(x) for x in self.box(*(node.meta["val"] for node in self.inputs))]
        arrays = [x for x in arguments if isinstance(x, torch.Tensor)]
        out = [updated and arrays[updated] for updated in self.updated]
        with torch.cuda.device(self.device if target is None else -1):
            self.precompile(*arguments, out=out if any(self.updated) else None, target=target)


class Cutter:
    def __init__(self, module: GraphModule) -> None:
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
        self.outer = Graph()
        self.copies: dict[Node, Node] = {}
        self.left_to_pytorch: dict[str, str] = {}

    def is_shared(self, node: Node) -> bool:
        if node in self.updates.targets:
            return False
        if node.op == "get_attr":
            return isinstance(attribute(node), GraphModule)
        if node.target is operator.getitem:
            return node.args[0] in self.views
        return node not in self.refused and is_view(node)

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
        if node not in self.copies:
            self.copies[node] = self.outer.node_copy(node, self.copy)
            # Some of PyTorch's kernels, such as FFTs, give other strides than they were traced to.
            if node.target is aten.view.default:
                self.copies[node].target = aten.reshape.default
        return self.copies[node]

    def add_segment(self, run: dict[Node, None], following: Node) -> None:
        if not run:
            return
        reached = {source for node in run for source in self.reached(node)}
        outputs = [
            node
            for node in run
            if writes(node) or any(reader not in run for reader in self.readers(node))
        ]
        places = self.updates.place(outputs, lambda node: node < following)
        inputs = sorted(reached - self.views - run.keys() | {*places.values()})
        nodes = sorted(reached & self.views | run.keys())
        segment = Segment(nodes, inputs, outputs, places, self.device)
        if self.device.type == "cuda":
            ahead.submit(segment.compile_ahead)
        box = self.outer.call_function(named(segment.box), tuple(map(self.on_device, inputs)))
        results = self.outer.call_function(named(segment._call_boxed), (box,))
        for position, node in enumerate(outputs):
            self.copies[node] = self.outer.call_function(operator.getitem, (results, position))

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


def writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def cut_into_segments(module: GraphModule) -> tuple[GraphModule, dict[str, str]]:
    """A module that takes a list of arguments; and the operations left to PyTorch, with why."""
    cutter = Cutter(module)
    graph = cutter.run()
    graph.set_codegen(_BoxedCodeGen())
    return GraphModule(module, graph), cutter.left_to_pytorch
