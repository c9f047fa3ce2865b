"""Cuts a graph into the runs of operations that Warpfuse takes, and those left to PyTorch.

A view belongs to neither side. Whoever needs it takes it again from its base, so it is never
stored, and it shares memory just as it was traced to.
"""

import operator
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

import warpfuse as wf

from ._lowering import SelfContained, is_size, lower
from ._recording import recordings
from ._support import attribute, axis_order, example, inverse_of, is_view, refusals, tensors_of

aten = torch.ops.aten
# Kernels compile while PyTorch goes on tracing. Whatever fails there raises from the real call.
ahead = ThreadPoolExecutor(4, "warpfuse-precompile")


class Segment:
    """One jitted function, whose results lie in memory as they were traced to."""

    __name__ = "warpfuse_segment"  # for the code that FX writes

    def __init__(self, nodes: list[Node], inputs: list[Node], outputs: list[Node], device: Any):
        self.device = device
        # An update of an input is written in place. Any other result is made row-major, with its
        # axes in their traced order.
        self.updated = [
            inputs.index(node.args[0]) if node.target is aten.copy_.default else None
            for node in outputs
        ]
        orders = [
            axis_order(node.meta["val"]) if updated is None else None
            for node, updated in zip(outputs, self.updated, strict=True)
        ]
        self.inverses = [order and inverse_of(order) for order in orders]
        self.nodes, self.inputs, self.outputs, self.orders = nodes, inputs, outputs, orders
        self.function = SelfContained(self.trace)

    def trace(self, like: Any, *arguments: Any) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        for node in self.nodes:
            is_graph = node.op == "get_attr"
            values[node] = attribute(node) if is_graph else lower(node, values.__getitem__)
        return [like] + [
            wf.permute_dims(values[node], order) if order else values[node]
            for node, order in zip(self.outputs, self.orders, strict=True)
        ]

    def out_for(self, arguments: Sequence[Any]) -> list[Any]:
        return [None, *(None if i is None else arguments[i] for i in self.updated)]

    def precompile(self, traced: list[Any], target: str | None = None) -> None:
        """For the traced sizes, on CPU tensors that lie alike and whose memory is never touched."""

        def stand_in(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return example(x)
            shape, strides = ([example(n) for n in lengths] for lengths in (x.shape, x.stride()))
            return torch.empty(0, dtype=x.dtype).set_(torch.UntypedStorage(0), 0, shape, strides)

        arguments = [stand_in(x) for x in traced]
        with torch.cuda.device(self.device if target is None else -1):
            out = self.out_for(arguments)
            self.function.precompile(torch.empty(0), *arguments, out=out, target=target)

    def __call__(self, *arguments: Any) -> list[Any]:
        like = torch.empty(0, device=self.device)  # since a segment may read no tensor
        out = self.out_for(arguments)
        # The graph has autocast's casts and autograd's work in it already.
        with torch.no_grad(), torch._C._DisableAutocast():
            for recording in recordings:
                if recording.target:
                    explain = self.function.explain
                    plan = explain(like, *arguments, out=out, target=recording.target)
                    recording.plans.append(plan)
            _, *results = self.function(like, *arguments, out=out)
            return [
                result.permute(inverse).detach() if inverse else result
                for result, inverse in zip(results, self.inverses, strict=True)
            ]


class Cutter:
    def __init__(self, module: GraphModule) -> None:
        self.nodes: list[Node] = list(module.graph.nodes)
        devices = [tensor.device for node in self.nodes for tensor in tensors_of(node)]
        self.device = next((d for d in devices if d.type == "cuda"), torch.device("cpu"))
        self.refused = refusals(self.nodes, self.device)
        self.views: set[Node] = set()
        for node in self.nodes:
            if self.is_shared(node):
                self.views.add(node)
        self.outer = Graph()
        self.copies: dict[Node, Node] = {}
        self.left_to_pytorch: dict[str, str] = {}

    def is_shared(self, node: Node) -> bool:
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
            reads_run = any(source in run for source in self.reached(node))
            if node not in self.refused or (reads_run and is_size(node)):
                run[node] = None
                run.update((user, None) for user in node.users if user.target is operator.getitem)
                continue
            # Anything else goes ahead of the run, and leaves it open.
            if reads_run or node.op == "output" or writes(node):
                self.add_segment(run)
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

    def add_segment(self, run: dict[Node, None]) -> None:
        if not run:
            return
        reached = {source for node in run for source in self.reached(node)}
        inputs = sorted(reached - self.views - run.keys())
        outputs = [
            node
            for node in run
            if writes(node) or any(reader not in run for reader in self.readers(node))
        ]
        segment = Segment(sorted(reached & self.views | run.keys()), inputs, outputs, self.device)
        if self.device.type == "cuda":
            ahead.submit(segment.precompile, [node.meta["val"] for node in inputs])
        results = self.outer.call_function(segment, tuple(map(self.on_device, inputs)))
        for position, node in enumerate(outputs):
            self.copies[node] = self.outer.call_function(operator.getitem, (results, position))

    def on_device(self, node: Node) -> Node:
        """PyTorch lets a scalar on the CPU meet tensors on a GPU."""
        if all(tensor.device == self.device for tensor in tensors_of(node)):
            return self.copy(node)
        return self.outer.call_method("to", (self.copy(node), self.device), {"non_blocking": True})


def writes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def cut_into_segments(module: GraphModule) -> tuple[GraphModule, dict[str, str]]:
    """A module that takes a list of arguments; and the operations left to PyTorch, with why."""
    cutter = Cutter(module)
    graph = cutter.run()
    graph.set_codegen(_BoxedCodeGen())
    return GraphModule(module, graph), cutter.left_to_pytorch
