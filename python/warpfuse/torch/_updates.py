"""Which results can lie in the input that they update, such as a cache.

A traced graph computes an input's new values apart, and copies the last of them back at its end.
Where PyTorch or a later segment reads one, that would take two copies of the whole input.
"""

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from ._liveness import has_read, readers
from ._support import is_view

aten = torch.ops.aten


def lies_alike(a: Any, b: Any) -> bool:
    """Comparing symbolic lengths as text adds no guard."""

    def layout(x: Any) -> str:
        signs = x.is_conj(), x.is_neg()
        return str((x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), signs))

    return isinstance(a, torch.Tensor) and layout(a) == layout(b)


class Updates:
    def __init__(self, nodes: list[Node], refused: Container[Node]) -> None:
        self.refused = refused
        self.copies: dict[Node, Node] = {}  # each input's `copy_`, by the input
        self.targets: dict[Node, Node] = {}  # the input that a node is a new value of
        self.holders: dict[Node, Node] = {}  # the value that an input's memory holds by now
        for node in nodes:
            if node.target is aten.copy_.default and node not in refused:
                self.add(node)

    def add(self, copy: Node) -> None:
        target, value = copy.args[:2]
        self.copies[target], self.holders[target] = copy, target
        # Back along the first operands, which is where a scatter has what it updates.
        chain = []
        while value.op == "call_function" and value.all_input_nodes:
            chain.append(value)
            value = value.all_input_nodes[0]
        if all(map(is_view, chain)):
            return
        is_chain = value is target
        for value in chain if is_chain else chain[:1]:
            is_made_here = value not in self.refused and (value is chain[0] or not is_view(value))
            dies_in_time = all(reader <= copy for reader in readers(value))
            if is_made_here and dies_in_time and lies_alike(value.meta["val"], target.meta["val"]):
                self.targets[value] = target

    def place(self, outputs: list[Node], following: Node) -> dict[Node, Node]:
        """The input that each of a segment's outputs overwrites, for those that do."""
        places = {node: node.args[0] for node in outputs if node.target is aten.copy_.default}
        for node in reversed(outputs):
            target = self.targets.get(node)
            if target is None or target in places.values():
                continue
            holder, copy = self.holders[target], self.copies[target]
            others = (reader for reader in readers(holder) if reader is not copy)
            if all(has_read(reader, following, self.refused) for reader in others):
                places[node], self.holders[target] = target, node
        return places

    def is_done(self, node: Node) -> bool:
        """Whether it is a `copy_` whose value lies in its target already."""
        return node.target is aten.copy_.default and self.holders.get(node.args[0]) is node.args[1]
