"""What the rewrites share: new nodes in a graph that has been traced already."""

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.node import map_arg

from ._lowering import lowering_of
from ._support import inverse_of, tensors_of

CASTS = torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default

# What a node's notes say of its value. The rest say which pass, checkpoint and line it is from.
OF_THE_VALUE = ("val", "tensor_meta", "unbacked_bindings", "eager_input_vals", "desc")


def is_map(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in CASTS
    return is_pointwise and lowering_of(node.target) is not None


def laid_out(like: Any, order: list[int] | None) -> Any:
    order = order or list(range(like.ndim))
    return like.new_empty([like.shape[axis] for axis in order]).permute(inverse_of(order))


def traced_value(like: Node, target: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
    with enable_python_dispatcher(), tensors_of(like)[0].fake_mode:
        return target(*args, **kwargs)


def add_node(before: Node, value: Any, target: Any, /, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: note for key, note in before.meta.items() if key not in OF_THE_VALUE}
    node.meta["val"] = value
    return node


def add_call(before: Node, target: Any, /, *args: Any, **kwargs: Any) -> Node:
    return add_node(before, traced_value(before, target, *args, **kwargs), target, *args, **kwargs)


def shape_of(x: Node, before: Node) -> list[Any]:
    return [
        n if isinstance(n, int) else add_node(before, n, torch.ops.aten.sym_size.int, x, axis)
        for axis, n in enumerate(x.meta["val"].shape)
    ]


def become(node: Node, target: Any, /, *args: Any, **kwargs: Any) -> None:
    """Makes the node's value in another way."""
    node.target, node.args, node.kwargs = target, args, kwargs
