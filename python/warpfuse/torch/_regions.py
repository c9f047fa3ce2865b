"""The parts of Dynamo's graph that may be attention: all that lies between two products."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

PRODUCTS = {"baddbmm", "bmm", "einsum", "matmul", "mm"}
WHOLE = "multi_head_attention_forward"  # Dynamo does not look inside it
# What the kernel can do as it reads an operand.
ARRANGING = """
    contiguous expand flatten getattr getitem mT numpy_T permute repeat_interleave reshape size t
    transpose unflatten unsqueeze view
"""
HALVES = torch.float16, torch.bfloat16
MAX_NODES = 64


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def is_plain_call(node: Node) -> bool:
    """Of PyTorch's own, so with no hook, switch of modes or gradient rule in it."""
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    is_own = node.op == "call_function" and package in ("torch", "_operator", "builtins", "math")
    is_graph = isinstance(node.target, torch._ops.HigherOrderOperator)
    has_value = isinstance(value_of(node), (FakeTensor, torch.SymInt, torch.SymFloat, int, tuple))
    return has_value and (node.op == "call_method" or (is_own and not is_graph))


def was_updated(node: Node) -> bool:
    return isinstance(value := value_of(node), torch.Tensor) and value._version > 0


def may_update(node: Node) -> bool:
    return was_updated(node) and any(value_of(node) is value_of(x) for x in node.all_input_nodes)


def needs_gradient(node: Node) -> bool:
    return bool(getattr(value_of(node), "requires_grad", False))


def widens(node: Node) -> bool:
    before, after = value_of(node.all_input_nodes[0]), value_of(node)
    is_tracked = before.requires_grad == after.requires_grad
    return is_tracked and before.dtype in HALVES and after.dtype == torch.float32


def is_product(node: Node) -> bool:
    return is_plain_call(node) and name_of(node) in PRODUCTS


@dataclasses.dataclass
class Region:
    """Nodes that can all run where the last one stands."""

    nodes: list[Node]  # in the graph's order
    outputs: list[Node]
    dtype: Any  # of both products, if they have the same

    @property
    def inputs(self) -> list[Node]:
        own = set(self.nodes)
        return list({x: 0 for node in self.nodes for x in node.all_input_nodes if x not in own})

    @property
    def tensors(self) -> list[Node]:
        return [x for x in self.inputs if isinstance(value_of(x), FakeTensor)]

    @property
    def integers(self) -> list[Node]:
        return [x for x in self.inputs if isinstance(value_of(x), (int, torch.SymInt))]

    def with_sources(self, has_masks: bool) -> "Region":
        """With copies of the nodes that arrange its operands, and of those that make its masks."""
        scores = [x.shape[-2:] for x in map(value_of, self.nodes[:1]) if isinstance(x, FakeTensor)]

        def is_part_of_mask(node: Node) -> bool:
            tensors = map(value_of, (node, *node.all_input_nodes))
            floats = [x for x in tensors if isinstance(x, FakeTensor) and x.is_floating_point()]
            is_cheap = all(x.ndim == 0 or str(x.shape[-2:]) in map(str, scores) for x in floats)
            return is_cheap and not needs_gradient(node) and isinstance(value_of(node), FakeTensor)

        found, pending = set(self.nodes), self.inputs
        while pending and len(found) < len(self.nodes) + MAX_NODES:
            node = pending.pop(0)
            if node in found or not is_plain_call(node) or isinstance(value_of(node), torch.SymInt):
                continue
            sources = node.all_input_nodes
            tensors = sum(isinstance(value_of(x), FakeTensor) for x in sources)
            arranges = name_of(node) in ARRANGING.split() and tensors == 1
            is_scale = isinstance(value_of(node), torch.SymFloat) and tensors == 0
            is_wanted = arranges or is_scale or (has_masks and is_part_of_mask(node))
            is_wanted |= name_of(node) in ("float", "to") and widens(node)
            has_parts = any(type(value_of(x)) is tuple for x in sources)
            # A view that was taken under `no_grad` says that it needs a gradient, but passes none.
            is_cut = needs_gradient(node) and value_of(node).grad_fn is None
            if (
                is_wanted
                and not (has_parts or is_cut)
                and not any(map(was_updated, (node, *sources)))
            ):
                found.add(node)
                pending += sources
        return dataclasses.replace(self, nodes=sorted(found))


def region_of(nodes: list[Node], dtype: Any) -> Region | None:
    own = set(nodes)
    outputs = [node for node in nodes if not own.issuperset(node.users)]
    is_read_early = any(x < nodes[-1] for node in outputs for x in node.users if x not in own)
    are_tensors = all(isinstance(value_of(node), FakeTensor) for node in outputs)
    return Region(nodes, outputs, dtype) if outputs and are_tensors and not is_read_early else None


def between_products(first: Node) -> Region | None:
    """Up to the next product that reads what comes of this one, and a division after that."""
    nodes, node = [first], first
    for _ in range(MAX_NODES):
        node = node.next
        if node.op == "placeholder" or (node.op == "get_attr" and value_of(node) is not None):
            continue
        is_inside = any(x in nodes for x in node.all_input_nodes)
        if not is_plain_call(node) or (may_update(node) and not is_inside):
            return None
        nodes += [node] * is_inside
        if is_inside and is_product(node):
            break
    else:
        return None
    dtype = value_of(node).dtype
    if not needs_gradient(node) or dtype not in HALVES:
        return None
    return region_of(
        nodes + late_division(nodes), dtype if value_of(first).dtype == dtype else None
    )


def late_division(nodes: list[Node]) -> list[Node]:
    """Of the last by something that comes of the others, such as the sum that follows it."""
    product = nodes[-1]
    for division in (user for user in product.users if user.target is operator.truediv):
        tail = sorted({product.next, division})
        sources = {x for node in tail for x in node.all_input_nodes}
        is_next = division in (product.next, product.next.next)
        if is_next and all(map(is_plain_call, tail)) and sources <= {*nodes, *tail}:
            return tail
    return []


def whole_layer(node: Node) -> Region | None:
    """With no weights to return, it calls `scaled_dot_product_attention`."""
    if not is_plain_call(node) or (results := value_of(node))[1] is None:
        return None
    is_half = results[0].requires_grad and results[0].dtype in HALVES
    return region_of([node, *sorted(node.users)], results[0].dtype) if is_half else None


def regions(graph: Graph) -> Iterator[Region]:
    """The graph may be edited between one and the next."""
    for node in graph.nodes:
        find = whole_layer if name_of(node) == WHOLE else between_products
        if (find is whole_layer or is_product(node)) and (region := find(node)):
            yield region
