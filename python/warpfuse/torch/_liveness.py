"""When a graph is done with a tensor's memory, so that a plan may write over it."""

import collections
import operator
from collections.abc import Container, Iterator, Sequence

import torch
from torch.fx import Graph, Node

from ._support import example, is_view, maker_of, tensors_of

IS_SHARED = "warpfuse_is_shared"  # a key of the `meta` of a backward pass's input


def base_of(node: Node) -> Node:
    """What a chain of views starts from."""
    maker = maker_of(node)
    return base_of(maker.args[0]) if is_view(maker) else node


def storages_of(node: Node) -> set[int]:
    """Traced values share their memory as the real ones do."""
    return {x.untyped_storage()._cdata for x in tensors_of(node) if x.layout == torch.strided}


def unshared(nodes: Sequence[Node]) -> set[Node]:
    """The tensors among them whose memory is no other's."""
    sharers = collections.Counter(key for node in nodes for key in storages_of(node))
    return {node for node in nodes if [sharers[key] for key in storages_of(node)] == [1]}


def readers(node: Node) -> Iterator[Node]:
    """Of its memory, views included."""
    for user in node.users:
        yield user
        is_item = user.target is operator.getitem
        if is_view(user) or is_item or storages_of(user) & storages_of(node):
            yield from readers(user)


def is_aten(node: Node) -> bool:
    maker = maker_of(node)
    return isinstance(maker.target, torch._ops.OpOverload) and maker.target.namespace == "aten"


def has_read(reader: Node, following: Node, refused: Container[Node]) -> bool:
    """Once all before `following` is queued. Another library's operator, such as a collective, may
    still be reading on a stream of its own.
    """
    return reader < following and (reader not in refused or is_aten(reader))


def is_fresh(node: Node, refused: Container[Node]) -> bool:
    """Whether the graph itself allocates its memory."""
    if node.op != "call_function" or (node in refused and not is_aten(node)):
        return False
    maker = maker_of(node)
    shares = any(storages_of(node) & storages_of(source) for source in maker.all_input_nodes)
    return not (shares or is_view(maker))


def mark_shared(forward: Graph, backward: Graph) -> None:
    """AOTAutograd judges by traced values, which miss that a view's base has been replaced."""
    results = [node for node in forward.output_node().args[0] if isinstance(node, Node)]
    sharers = collections.Counter(map(base_of, results))
    sharers.update(forward.find_nodes(op="placeholder"))
    shared = {node.name for node in results if sharers[base_of(node)] > 1}
    for node in backward.find_nodes(op="placeholder"):
        node.meta[IS_SHARED] = node.name in shared


def take_donated(backward: Graph) -> set[Node]:
    """The inputs that only this backward pass can see. AOTAutograd then forgets them, since it
    would refuse `retain_graph=True`, where a segment just leaves them as they are.
    """
    context = torch._guards.TracingContext.try_get()  # only Dynamo makes one
    numbers = (context and context.fw_metadata.bw_donated_idxs) or []
    inputs = backward.find_nodes(op="placeholder")
    saved = unshared(inputs) & {inputs[i] for i in numbers if not inputs[i].meta.get(IS_SHARED)}
    donated = {node for node in saved if example(node.meta["val"].storage_offset()) == 0}
    numbers.clear()
    return donated
