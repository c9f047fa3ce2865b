"""A run of a graph's operations as one call."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

import warpfuse as wf

from .._core import Spec
from .._libraries import dense_strides, tensor_allocator
from ._lowering import SelfContained, lower
from ._partition import HAS_PADDED_ROWS, padded_strides
from ._support import attribute, axis_order, example, inverse_of, tensors_of

keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
# What inductor's code calls. It makes a tensor that autograd does not take for a view.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor


class Place(NamedTuple):
    """Where a result lies."""

    allocate: Callable[[], Any]
    reuse: Callable[[Any], Any]  # makes it in the memory of a donated tensor
    strides: Sequence[int]  # of the array that the trace returns
    updated: int | None  # which of the call's arrays it overwrites, in place of all that


def stand_in(node: Node, device: Any) -> Any:
    if not isinstance(x := node.meta["val"], torch.Tensor):
        return example(x)
    shape, traced = ([example(n) for n in lengths] for lengths in (x.shape, x.stride()))
    strides = padded_strides(shape) if HAS_PADDED_ROWS in node.meta else traced
    return torch.empty_strided(shape, strides, dtype=x.dtype, device=device)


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
        donated: Container[Node],
        device: Any,
    ) -> None:
        """`places` has the input that each update overwrites. The `donated` inputs are dead once
        the segment has read them.
        """
        super().__init__(self.trace)
        self.nodes, self.inputs, self.outputs, self.device = nodes, inputs, outputs, device
        with _disable_current_modes():
            self.like = torch.empty(0, device=device)  # since a segment may read no tensor
        # An update of an input is written in place, to this one of the call's arrays. Any other
        # result is made row-major, with its axes in their traced order.
        arrays = [None, *filter(tensors_of, inputs)]
        self.updated = [arrays.index(places[n]) if n in places else None for n in outputs]
        self.orders = [None if n in places else axis_order(n.meta["val"]) for n in outputs]
        # A byte for each array. A backward pass that may run again still needs what was saved.
        self.donated = bytes(node in donated for node in arrays)
        self.donated_if_kept = bytes(
            n is not None and n in donated and n.op != "placeholder" for n in arrays
        )

    def __repr__(self) -> str:
        return f"Segment({self.nodes[0]} to {self.nodes[-1]})"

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

    def _places(self, specs: list[Spec]) -> list[Place]:
        """For each array that `trace` returns."""

        def place(spec: Spec, node: Node | None, updated: int | None, order: Any) -> Place:
            is_padded = node is not None and HAS_PADDED_ROWS in node.meta
            strides = padded_strides(spec.shape) if is_padded else dense_strides(spec.shape)
            axes = inverse_of(order) if order else range(len(strides))
            layout = [tuple(each[axis] for axis in axes) for each in (spec.shape, strides)]
            allocate = tensor_allocator(self.device, spec.dtype, *layout)
            return Place(allocate, lambda x: reinterpret(x, *layout, 0), strides, updated)

        described = zip(self.outputs, self.updated, self.orders, strict=True)
        arrays: list[Any] = [how for how in described if tensors_of(how[0])] or [(None,) * 3]
        return [place(spec, *how) for spec, how in zip(specs, arrays, strict=True)]

    def box(self, *arguments: Any) -> list[Any]:
        return [self.like, *arguments, self.donated_if_kept if keeps_graph() else self.donated]

    def out_for(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The `out=` that gives `explain` and `profile` the plan of a call of the traced sizes."""
        arrays = [x for x in arguments if isinstance(x, torch.Tensor)]
        out = [
            stand_in(node, arrays[0].device) if HAS_PADDED_ROWS in node.meta else i and arrays[i]
            for node, i in zip(self.outputs, self.updated, strict=True)
        ]
        return None if all(x is None for x in out) else out

    def compile_ahead(self, target: str | None = None) -> None:
        """For the traced sizes."""
        arguments = [torch.empty(0, device="meta"), *(stand_in(n, "meta") for n in self.inputs)]
        with torch.cuda.device(self.device if target is None else -1):
            self.precompile(*arguments, out=self.out_for(arguments), target=target)
