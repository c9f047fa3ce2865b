"""Attention that a model spells out becomes a jitted call, before PyTorch differentiates it.

The planner finds it in a forward pass by itself. But PyTorch's gradient would keep all the weights.
So each region that may be attention is traced to ATen and lowered. If our own differentiation finds
attention there, the call takes its place.
"""

import contextlib
import functools
import logging
import operator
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
    graph, inputs = Graph(), region.tensors + region.integers
    copies = {node: graph.placeholder(f"x{i}") for i, node in enumerate(inputs)}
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
    def __init__(
        self, module: GraphModule, fakes: list[Any], integers: list[Any], dtype: Any
    ) -> None:
        super().__init__(lambda build: build, fakes, integers)
        self.module, self.autocast = module, dtype
        self.device = fakes[0].device
        self.orders = [axis_order(x) for x in fakes]
        self.tracked = [x.requires_grad for x in fakes]

    def in_aten(self, build: Build) -> Graph:
        def run(*tensors: Any) -> Any:
            return self.module(*tensors, *build.integers)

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
                    for x, order in zip(build.tensors, self.orders, strict=True)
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


def new_handle(
    module: GraphModule, fakes: list[Any], integers: list[Any], dtype: Any
) -> str | None:
    try:
        tracer = RegionTracer(module, fakes, integers, dtype)
        if not (first := tracer.trace()).program.attends:
            return None
        lengths, shape_env = lengths_of(fakes, integers), fakes[0].fake_mode.shape_env
        site = tracer.guarded_site("attention", first, lengths, shape_env, {}, [])
    except Exception:
        logging.getLogger("warpfuse").debug("a region is left to autograd", exc_info=True)
        return None
    return register("attention", site)


def handle_of(region: Region, known: dict[str, str | None]) -> str | None:
    """A model's layers are alike, so they share the traces that are `known`."""
    fakes, integers = (list(map(value_of, nodes)) for nodes in (region.tensors, region.integers))
    if len(fakes) + len(integers) < len(region.inputs) or len({x.device for x in fakes}) > 1:
        return None
    try:
        module = as_module(region)
    except Error:
        return None
    facts = [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in fakes]
    if (key := repr((module.code, facts, integers))) not in known:
        known[key] = new_handle(module, fakes, integers, region.dtype)
    return known[key]


def replace(region: Region, own: list[Node], handle: str) -> None:
    """`own` are its nodes that are no copies."""
    graph, last = own[-1].graph, own[-1]
    with graph.inserting_before(last.next):
        add = functools.partial(graph.create_node, "call_function")
        call = add(torch.ops.warpfuse.call.default, (region.tensors, [], region.integers, handle))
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
    known: dict[str, str | None] = {}
    for part in (part for part in module.modules() if isinstance(part, GraphModule)):
        for region in regions(part.graph):
            for wider in region.with_sources(has_masks=True), region.with_sources(has_masks=False):
                if handle := handle_of(wider, known):
                    replace(wider, region.nodes, handle)
                    part.recompile()
                    break
