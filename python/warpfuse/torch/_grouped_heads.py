"""Gives attention the keys and values from before a model repeated them for each head."""

import dataclasses
from typing import Any

import torch
from torch.fx import Graph, Node

from ._editing import add_call, become, traced_value
from ._support import example

aten = torch.ops.aten
REPLAYED = aten.permute.default, aten._to_copy.default
NEUTRAL = aten.alias.default, aten.clone.default, aten.expand.default, aten.view.default


def shape(node: Any) -> list[int]:
    return [example(n) for n in node.meta["val"].shape]


def is_neutral(node: Any) -> bool:
    return node.target in NEUTRAL and shape(node) == shape(node.args[0])


def splits(whole: Node, parts: Any, axis: int) -> bool:
    """Whether `parts` has two axes in place of that one."""
    outer, inner = shape(whole), shape(parts)
    return (inner[:axis], inner[axis + 2 :]) == (outer[:axis], outer[axis + 1 :])


@dataclasses.dataclass
class Route:
    """The casts and permutations between attention and an array whose heads are in groups."""

    steps: list[Any]
    end: Node
    axis: int  # of the members of a group, in `end`
    groups: int

    def replayed(self, x: Node, before: Node) -> Node:
        for step in self.steps:
            x = add_call(before, step.target, x, *step.args[1:], **step.kwargs)
        return x


def from_repeats(node: Any) -> Route | None:
    steps, axis = list[Node](), 1
    while node.target in REPLAYED or is_neutral(node):
        steps = [node, *steps] if node.target in REPLAYED else steps
        axis = node.args[1][axis] % 4 if node.target is aten.permute.default else axis
        node = node.args[0]
    if node.target is not aten.view.default or len(shape(source := node.args[0])) != 5:
        return None
    while source.target is aten.clone.default:
        source = source.args[0]
    repeats = splits(node, source, axis) and example(source.meta["val"].stride(axis + 1)) == 0
    return Route(steps, source, axis + 1, shape(source)[axis]) if repeats else None


def to_sum(node: Any, groups: int) -> Route | None:
    """For a gradient that nothing reads but its sum over each group."""

    def reader(node: Node) -> Any:
        return next(iter(node.users)) if len(node.users) == 1 else node.graph.output_node()

    steps, axis = list[Node](), 1
    while (user := reader(node)).target in REPLAYED or is_neutral(user):
        steps += [user] if user.target in REPLAYED else []
        if user.target is aten.permute.default:
            axis = [n % 4 for n in user.args[1]].index(axis)
        node = user
    if user.target is not aten.view.default or not splits(node, user, axis):
        return None
    total = reader(user)
    is_sum = total.target is aten.sum.dim_IntList and total.args[1:] == ([axis + 1], True)
    is_right = is_sum and not total.kwargs and shape(total)[axis] == groups
    return Route(steps, total, axis + 1, groups) if is_right else None


def fold(node: Node, first: int) -> None:
    """The keys are that argument, and the values the next."""
    keys, values = (from_repeats(x) for x in node.args[first : first + 2])
    if keys is None or values is None or keys.groups != values.groups:
        return
    is_backward = first > 1
    gradients = [user for user in node.users if is_backward and user.args[1] in (1, 2)]
    sums = [route for gradient in gradients if (route := to_sum(gradient, keys.groups))]
    if len(sums) < len(gradients):
        return
    for position, route in enumerate((keys, values), first):
        one = add_call(node, aten.select.int, route.end, route.axis, 0)
        node.update_arg(position, route.replayed(one, node))
    node.meta["val"] = traced_value(node, node.target, *node.args)
    for gradient, route in zip(gradients, sums, strict=True):
        gradient.meta["val"] = node.meta["val"][gradient.args[1]]
        become(route.end, aten.unsqueeze.default, route.replayed(gradient, route.end), route.axis)


def fold_repeated_heads(graph: Graph) -> None:
    ours = torch.ops.warpfuse
    for target, first in (ours.attention.default, 1), (ours.attention_backward.default, 5):
        for node in graph.find_nodes(op="call_function", target=target):
            fold(node, first)
