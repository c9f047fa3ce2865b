"""Attention that a model spells out becomes a jitted call, before PyTorch differentiates it.

The planner finds it in a forward pass by itself. But PyTorch's gradient would keep all the weights.
So each region that may be attention is traced to ATen and lowered. If our own differentiation finds
attention there, the call takes its place.
"""

import contextlib
import functools
import logging
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

import warpfuse as wf

from .._bridge.operators import lengths_of, register
from .._bridge.tracers import Tracer
from .._bridge.values import Build
from .._core import Error
from .._runs import Runs
from ._decompositions import decompositions
from ._layouts import in_order
from ._lowering import SelfContained, lower
from ._operators import define
from ._regions import Region, name_of, needs_gradient, regions, value_of, was_updated
from ._support import axis_order, is_random, tensors_of, writes

# Those whose lowerings have PyTorch's derivatives.
DIFFERENTIABLE = """
    _log_softmax _softmax _to_copy _unsafe_view abs add addmm alias amax baddbmm bmm cat clone div
    exp expand gelu getitem log max maximum mean mm mul neg permute pow reciprocal relu rsqrt select
    sigmoid silu slice split split_with_sizes sqrt squeeze stop_gradient sub sum tanh unsqueeze view
    where
"""
# Tracing would lose `detach`.
stop_gradient = define("stop_gradient", "(Tensor x) -> Tensor", wf.stop_gradient, torch.empty_like)


def as_module(region: Region) -> GraphModule:
    graph = Graph()
    copies = {node: graph.placeholder(f"x{i}") for i, node in enumerate(region.inputs)}
    for node in region.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        op, target = node.op, node.target
        if any(map(needs_gradient, node.all_input_nodes)) and is_detached(node):
            if name_of(node) != "detach" or was_updated(node):
                raise Error("a gradient stops inside")
            op, target = "call_function", torch.ops.warpfuse.stop_gradient.default
        copies[node] = graph.create_node(op, target, args, kwargs, f"y{len(copies)}")
    dtypes = {node: value_of(node).dtype for node in region.outputs}
    graph.output([graph.call_method("to", (copies[node], dtype)) for node, dtype in dtypes.items()])
    return GraphModule({}, graph)


def is_detached(node: Node) -> bool:
    """A tensor that only takes another's shape or type does not count."""
    value = value_of(node)
    is_new = name_of(node).startswith("new_") or name_of(node).endswith("_like")
    is_float = isinstance(value, FakeTensor) and value.is_floating_point()
    is_cast = name_of(node) in ("to", "type_as") and not needs_gradient(node.args[0])
    return is_float and not (value.requires_grad or is_new or is_cast)


class RegionTracer(Tracer):
    def __init__(self, module: GraphModule, values: list[Any], dtype: Any) -> None:
        fakes = [x for x in values if isinstance(x, FakeTensor)]
        super().__init__(lambda build: build, fakes, [x for x in values if is_integer(x)])
        self.module, self.autocast = module, dtype
        self.device = fakes[0].device
        self.strides = [axis_order(x) for x in fakes]
        self.are_integers = list(map(is_integer, values))
        self.tracked = [x.requires_grad for x in fakes]

    def in_aten(self, build: Build) -> Graph:
        def run(*tensors: Any) -> Any:
            supplies = iter(tensors), iter(build.integers)
            return self.module(*(next(supplies[is_one]) for is_one in self.are_integers))

        # Autocast can only have made the products' operands alike, since the rest is in float32.
        kind = self.device.type
        with (
            _disable_current_modes(),
            torch._guards.tracing(None),
            torch.no_grad(),
            contextlib.nullcontext()
            if kind == "meta"
            else torch.autocast(kind, self.autocast, enabled=self.autocast is not None),
        ):
            with FakeTensorMode():
                fakes = [
                    in_order(torch.empty(x.shape, dtype=x.dtype, device=self.device), order)
                    for x, order in zip(build.tensors, self.strides, strict=True)
                ]
            trace = make_fx(torch.func.functionalize(run), decompositions(), tracing_mode="fake")
            graph: Graph = trace(*fakes).graph
        graph.eliminate_dead_code()
        return graph

    def bind(
        self, copies: Build, runs: Runs | None = None
    ) -> tuple[Any, list[Any], list[Any], Any]:
        *nodes, output = self.in_aten(copies).nodes
        inputs, nodes = nodes[: len(self.tracked)], nodes[len(self.tracked) :]
        active = {node for node, tracked in zip(inputs, self.tracked, strict=True) if tracked}
        for node in nodes:
            if node.op != "call_function" or is_random(node) or writes(node):
                raise Error(f"{node.target} must stay where it is")
            gives_floats = any(x.is_floating_point() for x in tensors_of(node))
            if gives_floats and not active.isdisjoint(node.all_input_nodes):
                if name_of(node).partition(".")[0] not in DIFFERENTIABLE.split():
                    raise Error(f"{node.target} keeps PyTorch's gradient")
                active.add(node)

        def interpret(*arrays: Any) -> Any:
            values = dict(zip(inputs, arrays, strict=True))
            for node in nodes:
                values[node] = lower(node, values.__getitem__)
            return [values[node] for node in output.args[0]]

        with torch.autocast("cpu", enabled=False):
            program, arrays, _, form = SelfContained(interpret)._bind(*copies.tensors)
        return program, arrays, [], form


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, torch.SymInt))


class Calls:
    """A model's layers are alike, so they share one trace."""

    def __init__(self) -> None:
        self.handles: dict[str, str | None] = {}

    def handle_of(self, region: Region) -> str | None:
        values = list(map(value_of, region.inputs))
        tensors = [x for x in values if isinstance(x, FakeTensor)]
        if len(tensors) + sum(map(is_integer, values)) < len(values):
            return None
        if len({x.device for x in tensors}) > 1:
            return None
        with contextlib.suppress(Error):
            module = as_module(region)
            facts = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors]
            key = repr((module.code, facts, list(filter(is_integer, values))))
            if key not in self.handles:
                self.handles[key] = None
                self.handles[key] = self.new_handle(module, values, region.dtype)
            return self.handles[key]
        return None

    @staticmethod
    def new_handle(module: GraphModule, values: Sequence[Any], dtype: Any) -> str | None:
        tensors = [x for x in values if isinstance(x, FakeTensor)]
        lengths = lengths_of(tensors, list(filter(is_integer, values)))
        try:
            tracer = RegionTracer(module, list(values), dtype)
            if not (first := tracer.trace()).program.attends:
                return None
            shape_env = tensors[0].fake_mode.shape_env
            site = tracer.guarded_site("attention", first, lengths, shape_env, {}, [])
        except Exception:
            logging.getLogger("warpfuse").debug("a region is left to autograd", exc_info=True)
            return None
        return register("attention", site)


def replace(region: Region, own: list[Node], handle: str) -> None:
    """`own` are its nodes that are no copies."""
    graph, last = own[-1].graph, own[-1]
    integers = [node for node in region.inputs if is_integer(value_of(node))]
    tensors = [node for node in region.inputs if node not in integers]
    with graph.inserting_before(last.next):
        add = functools.partial(graph.create_node, "call_function")
        call = add(torch.ops.warpfuse.call.default, (tensors, [], integers, handle))
        call.meta = {key: value for key, value in last.meta.items() if "stack" in key}
        for i, node in enumerate(region.outputs):
            # The call keeps its result, which the model may go on to update.
            result = add(torch.clone, (add(operator.getitem, (call, i)),))
            result = add(in_order, (result, axis_order(value_of(node))))
            result.meta = dict(node.meta)
            node.replace_all_uses_with(result, lambda user: user not in own)
    for node in reversed(own):
        graph.erase_node(node)


def call_attention_chains(module: GraphModule) -> None:
    calls = Calls()
    for part in (part for part in module.modules() if isinstance(part, GraphModule)):
        for region in regions(part.graph):
            for wider in region.with_sources(has_masks=True), region.with_sources(has_masks=False):
                if handle := calls.handle_of(wider):
                    replace(wider, region.nodes, handle)
                    part.recompile()
                    break
