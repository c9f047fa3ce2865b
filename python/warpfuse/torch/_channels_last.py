"""Gives convolutions their operands with the channels last, and keeps that layout between them.

cuDNN's tensor-core kernels take no other, so it would transpose every operand and result. A node
that changes its layout gets a *twin* with the new one, and itself becomes a copy of that twin.
The copy survives only if the caller or one of PyTorch's kernels needs the traced strides.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ._convolution import BACKWARD, FORWARD, Convolution
from ._editing import add_call, add_node, become, laid_out, shape_of, traced_value
from ._lowering import lowering_of
from ._support import axes_by_stride, axis_order, example, inverse_of, is_dense, is_view, tensors_of

aten = torch.ops.aten
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
# With the pointwise operations, these leave each axis its meaning.
KEEP_AXES = (
    *("_to_copy", "convert_element_type", "copy", "rand_like", "randn_like", "full_like"),
    *("cat", "flip", "index", "_unsafe_index", "slice_scatter"),
)


def value(node: Any) -> Any:
    return node.meta.get("val")


def looks(node: Node) -> Any:
    return [(list(map(example, x.shape)), axis_order(x)) for x in tensors_of(node)]


def operand_count(convolution: Node) -> int:
    """The weight is the last of them."""
    return 2 if convolution.target is FORWARD else 3


def gains(node: Node) -> bool:
    traced = Convolution.of(node)
    width = example(traced.weight.shape[1])
    if traced.groups == 1 or width == 1:
        return traced.has_tensor_cores or traced.is_filter
    return traced.is_narrow and width in (4, 8, 16, 32)  # cuDNN's other groups are slow this way


def has_channels_last(x: Any) -> bool:
    axes = axes_by_stride(x)
    return x.ndim in FORMATS and axes[-1:] == [1] and axes != sorted(axes) and is_dense(x)


def keeps_axes(node: Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    name = node.target.overloadpacket.__name__
    is_resampling = any(word in name for word in ("pool", "upsample", "_pad"))
    return torch.Tag.pointwise in node.target.tags or name in KEEP_AXES or is_resampling


def last_order(x: Any) -> list[int]:
    return [0, *range(2, x.ndim), 1]


def as_on_a_gpu(result: Node, before: Node) -> Node:
    """On meta tensors, a convolution's result is always row-major."""
    if Convolution.of(result).mixes_channels:
        result.meta["val"] = traced_value(result, laid_out, result, last_order(value(result)))
        return result
    batch, channels, *lengths = shape_of(result, before)
    flat = add_call(before, aten.view.default, result, [batch, *lengths, channels])
    return add_call(before, aten.permute.default, flat, [0, -1, *range(1, len(lengths) + 1)])


class Propagation:
    def __init__(self) -> None:
        self.twins: dict[Node, Node] = {}
        self.copies: dict[Node, Node] = {}  # made for convolutions

    def twin(self, node: Node) -> Node:
        return self.twins.get(node, node)

    def follow_result(self, cotangent: Node, before: Node) -> None:
        """It arrives with its result's traced strides, and will meet what has the twin's."""
        for result in cotangent.graph.output_node().all_input_nodes:
            if result in self.twins and looks(result) == looks(cotangent):
                order = axis_order(value(self.twins[result]))
                turned = traced_value(cotangent, laid_out, cotangent, order)
                self.twins[cotangent] = add_node(before, turned, aten.clone.default, cotangent)
                return

    def visit(self, node: Node) -> None:
        for source in node.all_input_nodes:
            if str(source.target).startswith("tangents") and source not in self.twins:
                self.follow_result(source, node)
        if node.target in (FORWARD, BACKWARD):
            traced = Convolution.of(node)
            (self.ours if traced.is_filter or traced.embeds_patches else self.convolution)(node)
        elif node.target is operator.getitem or is_view(node):
            self.view(node)
        elif lowering_of(node.target) is not None and not depends_on_strides(node):
            self.computation(node)

    def channels_last(self, node: Node, before: Node) -> Node:
        """An image of one row stands for a sequence, which PyTorch would make row-major."""
        if node not in self.copies:
            x = self.twin(node)
            x = add_call(before, aten.unsqueeze.default, x, 2) if value(x).ndim == 3 else x
            wanted = {"memory_format": FORMATS[value(x).ndim]}
            is_ready = value(x).is_contiguous(**wanted)
            self.copies[node] = x if is_ready else add_call(before, aten.clone.default, x, **wanted)
        return self.copies[node]

    def ours(self, node: Node) -> None:
        """A convolution that takes its operands as they lie."""
        node.args = map_arg(node.args, self.twin)
        traced = Convolution.of(node)
        order = axis_order(traced.x)
        if node.target is FORWARD and traced.embeds_patches:
            order = last_order(traced.x)
        for old in [node] if node.target is FORWARD else [n for n in node.users if n.args[1] == 0]:
            self.reorder(old, order)

    def convolution(self, node: Node) -> None:
        count = operand_count(node)
        is_1d = value(node.args[0]).ndim == 3
        operands = [self.channels_last(x, node) for x in node.args[:count]]
        bias, stride, padding, dilation, transposed, extra, *rest = node.args[count:]
        if is_1d:
            stride, padding = [1, *stride], [0, *padding]
            dilation, extra = [1, *dilation], [0, *extra]
        settings = bias, stride, padding, dilation, transposed, extra, *rest
        twin = add_call(node, node.target, *operands, *settings)
        if node.target is FORWARD and value(twin).is_meta:
            twin = as_on_a_gpu(twin, node)
        for old in [node] if node.target is FORWARD else list(node.users):
            new = twin if old is node else add_call(old, operator.getitem, twin, old.args[1])
            if is_1d and value(new).ndim == 4:
                new = add_call(old, aten.squeeze.dim, new, 2)
            is_weight = old is not node and old.args[1] == 1
            if is_weight and value(new).is_contiguous() and axis_order(value(old)) is None:
                # Only the strides of axes of length one differ.
                flat = add_call(old, aten.view.default, new, [-1])
                become(old, aten.view.default, flat, shape_of(new, old))
            else:
                self.replace(old, new)

    def view(self, node: Node) -> None:
        source = self.twins.get(node.args[0])
        if source is None or node in self.twins or depends_on_strides(node):
            return
        if node.target is aten.view.default:
            reshaped = traced_value(node, aten.reshape.default, source, *node.args[1:])
            if not torch._C._is_alias_of(reshaped, value(source)):
                return
        self.twins[node] = add_call(node, node.target, source, *node.args[1:], **node.kwargs)

    def leader(self, node: Node, result: Any) -> Node | None:
        """The operand whose layout the result takes."""
        for source in node.all_input_nodes if keeps_axes(node) else ():
            x = value(self.twin(source))
            if isinstance(x, torch.Tensor) and (source in self.twins or has_channels_last(x)):
                spread = [axis for axis in axes_by_stride(x) if example(x.stride(axis))]
                if x.ndim == result.ndim and set(spread) >= set(axes_by_stride(result)):
                    return self.twin(source)
        return None

    def computation(self, node: Node) -> None:
        is_tuple = isinstance(value(node), (tuple, list))
        results = list(node.users) if is_tuple else [node]
        is_plain = results and all(isinstance(value(x), torch.Tensor) for x in results)
        leader = self.leader(node, value(results[0])) if is_plain else None
        node.args, node.kwargs = map_arg((node.args, node.kwargs), self.twin)
        if leader is None or not all(is_dense(value(x)) for x in results):
            return
        order = axis_order(value(leader))
        if axes_by_stride(value(leader)) == axes_by_stride(value(results[0])):
            return
        if node.target is aten.clone.default:
            return self.replace(node, leader)
        if is_tuple:
            node.meta["val"] = [traced_value(node, laid_out, x, order) for x in value(node)]
        for old in results:
            self.reorder(old, order)

    def reorder(self, old: Node, order: list[int] | None) -> None:
        """A segment lays out its results as their traced values lie."""
        new_value = traced_value(old, laid_out, old, order)
        self.replace(old, add_node(old, new_value, old.target, *old.args, **old.kwargs))

    def replace(self, old: Node, new: Node) -> None:
        order = axis_order(value(old))
        if order == axis_order(value(new)) and old.target is not aten.clone.default:
            old.replace_all_uses_with(new)
            return
        self.twins[old] = new
        rows = {"memory_format": torch.contiguous_format}
        if order is None:
            return become(old, aten.clone.default, new, **rows)
        copy = add_call(old, aten.permute.default, new, order)
        copy = add_call(old, aten.clone.default, copy, **rows)
        # The caller may update a result in place, which autograd refuses for a view.
        become(
            old, aten.clone.default, add_call(old, aten.permute.default, copy, inverse_of(order))
        )


def depends_on_strides(node: Node) -> bool:
    is_known = node.target is operator.getitem or lowering_of(node.target) is not None
    return "as_strided" in str(node.target) or not is_known


def put_channels_last(graph: Graph) -> None:
    """For all of a graph's convolutions or none, since each change of layout costs a pass."""
    convolutions = [node for node in graph.nodes if node.target in (FORWARD, BACKWARD)]
    if not convolutions or not all(map(gains, convolutions)):
        return
    propagation = Propagation()
    for node in list(graph.nodes):
        if node.op == "call_function" and node not in propagation.twins:
            propagation.visit(node)
