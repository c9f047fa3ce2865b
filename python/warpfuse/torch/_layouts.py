"""Eager's strides, where tracing would give a result others."""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._prims_common import compute_elementwise_output_strides, suggest_memory_format
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ._resampling import as_ours
from ._support import axis_order, inverse_of, is_dense, order_of

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
Rule = Callable[..., Any]
# Takes an operation's result and its arguments, and lays the result out.
Layout = Callable[[Any, Sequence[Any]], Any]


def in_order(x: Any, order: list[int] | None) -> Any:
    """The copy, if there is one, fuses with what makes `x`."""
    if order is None:
        return x.contiguous()
    return x if axis_order(x) == order else x.permute(order).contiguous().permute(inverse_of(order))


def elementwise(result: Any, args: Sequence[Any]) -> Any:
    operands = [x for x in args if isinstance(x, torch.Tensor)]
    if any(x.ndim > result.ndim for x in operands):  # a loss, which was reduced
        return result
    with disable_proxy_modes_tracing():
        strides = compute_elementwise_output_strides(*(x.expand(result.shape) for x in operands))
    return in_order(result, order_of(result.shape, strides))


def row_major(result: Any, args: Sequence[Any]) -> Any:
    return result.contiguous()


def as_an_image(result: Any, args: Sequence[Any]) -> Any:
    """With its channels last if the first operand's are, and else row-major."""
    return result.contiguous(memory_format=suggest_memory_format(args[0]))


def as_an_image_on_the_cpu(result: Any, args: Sequence[Any]) -> Any:
    return as_an_image(result, args) if result.is_cpu else result


def as_an_image_or_row_major(result: Any, args: Sequence[Any]) -> Any:
    return as_an_image(result, args) if result.is_cpu else result.contiguous()


def rolled(result: Any, args: Sequence[Any]) -> Any:
    has_axes = len(args) > 2 and args[2]
    return as_an_image_or_row_major(result, args) if has_axes else result.contiguous()


# These are traced as a formula of several operations, each of which has its own say.
FORMULAS = "clamp copysign div floor_divide logaddexp logical_and logical_or logical_xor"
# These are traced as row-major.
PADS = "reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d"
IMAGES_ON_THE_CPU = """
    channel_shuffle native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update_functional
"""
LAYOUTS: dict[str, Layout] = {
    **dict.fromkeys(f"{IMAGES_ON_THE_CPU} {PADS}".split(), as_an_image_on_the_cpu),
    **dict.fromkeys(["binary_cross_entropy", "floor_divide", "heaviside"], elementwise),
    **dict.fromkeys(["masked_fill", "repeat"], row_major),
    "cudnn_batch_norm": as_an_image,
    "max_unpool2d": as_an_image_or_row_major,
    "roll": rolled,
}

UPSAMPLING = {
    "nearest": [f"upsample_nearest{rank}d" for rank in (1, 2, 3)],
    "nearest-exact": [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)],
    "linear": ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"],
}


def laid_out(rule: Rule, layout: Layout) -> Rule:
    def apply(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        if result is NotImplemented or not any(map(axis_order, args)):
            return result
        if isinstance(result, tuple):
            return layout(result[0], args), *result[1:]
        return layout(result, args)

    return apply


def kept_whole(op: Any) -> Rule:
    """The rule that restates an operation as itself."""
    is_inside = contextvars.ContextVar("is_inside", default=False)

    def apply(*args: Any, **kwargs: Any) -> Any:
        if is_inside.get():
            return NotImplemented
        token = is_inside.set(True)
        try:
            return op(*args, **kwargs)
        finally:
            is_inside.reset(token)

    return apply


def with_eager_strides(rules: dict[Any, Rule]) -> dict[Any, Rule]:
    packets = [getattr(aten, name) for name in f"{FORMULAS} {PADS}".split()]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    whole = {op: kept_whole(op) for op in overloads if layout_of(op)}
    return {
        op: laid_out(rule, layout) if (layout := layout_of(op)) else rule
        for op, rule in (whole | rules).items()
    }


def layout_of(op: Any) -> Layout | None:
    name = op.overloadpacket.__name__
    if op._schema.is_mutable or name.endswith("_backward"):
        return None
    return LAYOUTS.get(name, elementwise if torch.Tag.pointwise in op.tags else None)


@contextlib.contextmanager
def traced_as(op: Any, kernels: dict[Any, Rule]) -> Iterator[None]:
    """Only tracing goes through these Python kernels, so eager calls never notice."""
    before = dict(op.py_kernels)
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels = before
        op._dispatch_cache.clear()


@contextlib.contextmanager
def composites_laid_out() -> Iterator[None]:
    """For the operations that are broken up before any rule sees them."""
    one_hot = aten.one_hot.default
    kernel = laid_out(lambda *args: one_hot._op_dk(COMPOSITE, *args), row_major)
    with contextlib.ExitStack() as stack:
        stack.enter_context(traced_as(one_hot, {COMPOSITE: kernel}))
        for mode, names in UPSAMPLING.items():
            for op in (getattr(aten, name).vec for name in names):
                kernel = laid_out(op.py_kernels[COMPOSITE], as_an_image)
                kernels = dict.fromkeys(op.py_kernels, as_ours(kernel, mode))
                stack.enter_context(traced_as(op, kernels))
        yield


def copy_alike(x: Any) -> Any:
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def traced(node: Any) -> Any:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) and value.layout == torch.strided else None


def loses_strides(method: str) -> bool:
    """Whether it updates in place, and is traced as an operation with a layout of its own."""
    if not method.endswith("_") or method.startswith("_") or method in ("copy_", "fill_", "zero_"):
        return False
    packet = getattr(aten, method, None)
    if packet is None or not hasattr(aten, method[:-1]):
        return False
    tags = {tag for name in packet.overloads() for tag in getattr(packet, name).tags}
    return method[:-1] in LAYOUTS or not tags & {torch.Tag.pointwise, torch.Tag.inplace_view}


def update_by_copies(module: GraphModule) -> None:
    """`x.copy_(x.clone().tril_())` for `x.tril_()`, so that what follows sees the strides of x."""
    for node in module.graph.nodes:
        x = traced(node.args[0]) if node.op == "call_method" else None
        if x is not None and axis_order(x) and loses_strides(node.target):
            with module.graph.inserting_before(node):
                clone = module.graph.call_method("clone", node.args[:1])
                new = module.graph.call_method(node.target, (clone, *node.args[1:]), node.kwargs)
            node.target, node.args, node.kwargs = "copy_", (node.args[0], new), {}
            module.recompile()


def keep_strides_of_updated_results(module: GraphModule) -> None:
    """An update in place is traced as making a new tensor, which has strides of its own."""

    def owner(node: Node) -> int:
        return id(traced(node) if traced(node)._base is None else traced(node)._base)

    *_, output = module.graph.nodes
    results = [node for node in output.all_input_nodes if traced(node) is not None]
    inputs = [node for node in module.graph.nodes if node.op in ("placeholder", "get_attr")]
    # A copy would no longer share memory with the others.
    sharers = collections.Counter(owner(n) for n in inputs + results if traced(n) is not None)
    for node in results:
        value = traced(node)
        is_alone = value._base is None and sharers[id(value)] == 1
        if is_alone and value._version and (axis_order(value) or not is_dense(value)):
            with module.graph.inserting_before(output):
                output.replace_input_with(node, module.graph.call_function(copy_alike, (node,)))
            module.recompile()
