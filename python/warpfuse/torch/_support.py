"""Which nodes of a graph Warpfuse can take, judged from the values that PyTorch traced."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map

import warpfuse as wf

from .._core import Error
from .._libraries import to_dtype
from ._lowering import SelfContained, lower, lowering_of

aten = torch.ops.aten

# Stands in for a length that depends on data, while a lowering is tried.
UNKNOWN_LENGTH = 8


def tensors_of(node: Node) -> list[Any]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def attribute(node: Node) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


def is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def example(value: Any) -> Any:
    """A symbolic number as it was when traced. Asking adds no guard."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    known = value.node.expr.xreplace(value.node.shape_env.backed_var_to_val)
    unknown = dict.fromkeys(getattr(known, "free_symbols", ()), UNKNOWN_LENGTH)
    return value.node.pytype(known.xreplace(unknown) if unknown else known)


def axes_by_stride(tensor: Any) -> list[int]:
    """Those longer than one, the outermost first."""
    long = [axis for axis, length in enumerate(tensor.shape) if example(length) > 1]
    return sorted(long, key=lambda axis: -example(tensor.stride(axis)))


def axis_order(value: Any) -> list[int] | None:
    """The permutation that makes a tensor row-major, or None if it needs none."""
    axes = axes_by_stride(value) if isinstance(value, torch.Tensor) else []
    if axes == sorted(axes):
        return None
    return [axis for axis in range(value.ndim) if axis not in axes] + axes


def inverse_of(order: list[int]) -> list[int]:
    return sorted(order, key=order.__getitem__)


def is_dense(tensor: Any) -> bool:
    stride = 1
    for axis in reversed(axes_by_stride(tensor)):
        if example(tensor.stride(axis)) != stride:
            return False
        stride *= example(tensor.shape[axis])
    return bool(example(tensor.storage_offset()) == 0)


def may_overlap(tensor: Any) -> bool:
    reach = 1
    for axis in reversed(axes_by_stride(tensor)):
        if example(tensor.stride(axis)) < reach:
            return True
        reach += example(tensor.stride(axis)) * (example(tensor.shape[axis]) - 1)
    return False


def stand_in(node: Node) -> Any:
    def of(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return wf.empty([example(n) for n in value.shape], value.dtype)
        # A segment gets a float as a run-time value.
        return wf.add(example(value), 0.0) if isinstance(value, torch.SymFloat) else example(value)

    if "val" in node.meta:
        return tree_map(of, node.meta["val"])
    if node.op != "get_attr":
        raise Error("PyTorch traced no value for an operand")
    return attribute(node)


def check(node: Node, device: Any, storage_is_read: bool) -> None:
    """Raises the reason why Warpfuse cannot take the node."""
    if lowering_of(node.target) is None:
        raise Error("Warpfuse has no such operation")
    results = tensors_of(node)
    operands = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    for tensor in (*results, *operands):
        to_dtype(tensor.dtype)
        if tensor.layout != torch.strided:
            raise Error(f"a tensor is {tensor.layout}")
    is_scalar = [x.ndim == 0 and x.device.type == "cpu" for x in operands]
    placed = [*results, *(x for x, scalar in zip(operands, is_scalar, strict=True) if not scalar)]
    if others := {str(tensor.device) for tensor in placed} - {str(device)}:
        raise Error(f"a tensor is on {others.pop()}, and the rest of the graph on {device}")
    if node.kwargs.get("pin_memory"):
        raise Error("its result is pinned")
    if node.target is aten.copy_.default and (results[0].is_neg() or may_overlap(results[0])):
        raise Error("its target is lazily negated, or may overlap itself")
    if storage_is_read and not is_view(node) and not all(map(is_dense, results)):
        raise Error("its result has gaps, which as_strided may read")
    lower(node, stand_in)


def refusals(nodes: list[Node], device: Any) -> dict[Node, str | None]:
    """The nodes that PyTorch runs, each with the reason, or with None if it is only plumbing."""
    storage_is_read = any("as_strided" in str(node.target) for node in nodes)
    refused: dict[Node, str | None] = {}

    def try_each() -> Any:
        for node in nodes:
            if node.target is operator.getitem:
                if node.args[0] in refused:
                    refused[node] = None
            elif node.op != "call_function" or not (tensors_of(node) or reads_data(node)):
                refused[node] = None
            elif str(node.target).startswith("warpfuse.") and lowering_of(node.target) is None:
                refused[node] = None  # a jitted function
            else:
                try:
                    check(node, device, storage_is_read)
                except Error as error:
                    refused[node] = str(error)
        return wf.empty(())

    SelfContained(try_each)._bind()
    return refused


def reads_data(node: Node) -> bool:
    """For a node that gives no tensor: a size is only plumbing, but `item` is not."""
    measures = str(node.target).startswith(("aten.sym_", "aten._assert_tensor_metadata"))
    return not measures and any(map(tensors_of, node.all_input_nodes))
