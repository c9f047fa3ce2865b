"""Scaled dot-product attention.

PyTorch would break it up by device, so it becomes one operator of ours, with one for its gradient.
Where we have no kernel for it, or a slower one than PyTorch's, it is broken up after all.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.functional_utils import is_fun, sync_functional_tensor
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils.checkpoint import CheckpointPolicy

import warpfuse as wf

from .. import _core
from .._core import Error, Expr
from ._editing import is_map
from ._grouped_heads import is_neutral, shape
from ._layouts import COMPOSITE, in_order, traced_as
from ._liveness import base_of
from ._lowering import STORED, SelfContained, is_float, lowers
from ._operators import define, needs_aten
from ._support import axis_order, example, is_view, tensors_of
from ._targets import gpu_for

SDPA = torch.ops.aten.scaled_dot_product_attention.default
CHEAP = ("aten.arange.", "aten.full.", "aten.index.", "aten._to_copy.")


def pull_back(
    attend: Callable[..., Any], primals: Sequence[Expr], known: Sequence[Expr], cotangents: Any
) -> list[Expr]:
    """The gradients through `attend`, whose values and statistics are `known` already."""
    results, pullback = wf.vjp(attend, *primals)
    return _core.with_known_results(pullback(tuple(cotangents)), results[0], known)


def broadcast_entry(table: Expr, at: Sequence[Any]) -> Expr:
    return table[tuple(0 if n == 1 else i for n, i in zip(table.shape, at, strict=True))]


def attend(q: Expr, k: Expr, v: Expr, mask: Any, seed: Any, *settings: Any) -> Any:
    causal, scale, dropout, chosen, table = settings
    rules: dict[str, Any] = {"mask": wf.masks.causal() if causal else None}
    if mask is not None:
        visible = mask != -math.inf if is_float(mask.dtype) else mask
        earlier = wf.arange(q.shape[2])[:, None] >= wf.arange(k.shape[2])
        rules["mask"] = visible & earlier if causal else visible
        if table is not None and not causal:
            shown = ~chosen, table != -math.inf
            rules["mask"] = lambda *at: (
                broadcast_entry(shown[0], at) | broadcast_entry(shown[1], at)
            )
        if is_float(mask.dtype):
            rules["score"] = lambda s, *at: s + broadcast_entry(mask, at)
    return wf.attention(q, k, v, **rules, scale=scale, return_lse=True, dropout=dropout, seed=seed)


def attend_forward(*args: Any) -> Any:
    out, _ = attend(*args)
    return out, _core.softmax_statistics(out)


def attend_backward(cotangent: Expr, out: Expr, kept: Expr, learns_mask: bool, *args: Any) -> Any:
    count = 4 if learns_mask else 3
    return pull_back(
        lambda *primals: attend(*primals, *args[count:]),
        args[:count],
        (out, kept),
        (cotangent, wf.zeros_like(kept[0])),
    )


def heads_within_tokens(like: Any, size: Any) -> Any:
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, size).transpose(1, 2)


def empty_results(q: Any, k: Any, v: Any, *rest: Any) -> Any:
    batch, heads, length, _ = q.shape
    kept = q.new_empty(2, batch, length, heads, dtype=torch.promote_types(q.dtype, torch.float32))
    return heads_within_tokens(q, v.shape[-1]), kept.mT


def empty_gradients(cotangent: Any, out: Any, kept: Any, learns_mask: bool, *args: Any) -> Any:
    found = [heads_within_tokens(x, x.shape[-1]) for x in args[:3]]
    return [*found, args[3].new_empty(args[3].shape)] if learns_mask else found


# With the last two, the mask is known to be `where(chosen, table, a finite number)`.
ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, bool causal, float? scale, "
    "float dropout, Tensor? chosen, Tensor? table"
)
attention = define("attention", f"({ARGUMENTS}) -> (Tensor, Tensor)", attend_forward, empty_results)
attention_backward = define(
    "attention_backward",
    f"(Tensor cotangent, Tensor out, Tensor kept, bool learns_mask, {ARGUMENTS}) -> Tensor[]",
    attend_backward,
    empty_gradients,
)


def save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[5:]


def backward(ctx: Any, cotangent: Any, _: Any) -> Any:
    out, kept, *tensors = ctx.saved_tensors
    learns_mask = tensors[3] is not None and ctx.needs_input_grad[3]
    found = attention_backward(cotangent, out, kept, learns_mask, *tensors, *ctx.settings)
    return *found, *[None] * (10 - len(found))


attention.register_autograd(backward, setup_context=save)


@lowers(
    " ".join(
        f"_scaled_dot_product_{kernel}_attention{part}"
        for kernel in ("cudnn", "efficient", "flash")
        for part in ("", "_backward")
    )
)
def pytorchs_kernel(*args: Any, **kwargs: Any) -> None:
    raise Error("Warpfuse has no faster kernel for this attention on this GPU")


def is_better_left(q: Any, k: Any, v: Any, trains: bool) -> bool:
    """To PyTorch. The kernel takes any rule that a tensor's mask or dropout makes."""
    if (gpu := gpu_for(q.device)) is None:
        return False
    found = []

    def ask() -> Any:
        arrays = [wf.empty([example(n) for n in x.shape], x.dtype) for x in (q, k, v)]
        needed = wf.grad(lambda *x: wf.sum(wf.attention(*x))) if trains else wf.attention
        found.append(_core.lacks_kernel(needed(*arrays), gpu))
        return wf.empty(())

    SelfContained(ask)._bind()
    return gpu.has_tcgen05 or found[0]


def as_on_a_gpu(q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any, dropout: float) -> Any:
    """PyTorch picks no kernel for meta tensors, so its most general one stands for its choice."""
    k, v = (
        x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)
        for x in (k, v)
    )
    if mask is not None:
        bias = mask if mask.is_floating_point() else q.new_zeros(()).where(mask, -math.inf)
        mask = bias.expand(*q.shape[:3], k.shape[2])
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(q, k, v, mask, True, dropout, causal, scale=scale)[0]


def scaled_dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **keywords: Any,
) -> Any:
    def as_pytorch_would() -> Any:
        return SDPA._op_dk(COMPOSITE, q, k, v, attn_mask, dropout_p, is_causal, **keywords)

    if needs_aten(q, k, v, attn_mask):
        return as_pytorch_would()
    for x in filter(is_fun, (q, k, v, attn_mask)):
        sync_functional_tensor(x)  # a view of an updated tensor is made again, which must be traced
    with disable_proxy_modes_tracing():
        expected = as_pytorch_would()  # its checks, its shape and its layout

    *batch, heads = expected.shape[:-2] or (1,)

    def four_axes(x: Any, spreads: bool) -> Any:
        x = x[(None,) * (len(batch) + 3 - x.ndim)]
        if len(batch) == 1 and not spreads:
            return x
        return x.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *x.shape[-3:])

    q4, k4, v4 = (four_axes(x, True) for x in (q, k, v))
    if k4.shape[1] != v4.shape[1]:
        k4, v4 = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k4, v4))
    q4 = q4.expand(-1, heads, -1, -1)
    mask = None if attn_mask is None else four_axes(attn_mask, False)
    settings = is_causal, keywords.get("scale"), dropout_p
    if is_better_left(q4, k4, v4, trains=expected.requires_grad):
        if not q.is_meta:
            return as_pytorch_would()
        return as_on_a_gpu(q4, k4, v4, mask, *settings).reshape(expected.shape)
    # Doubles hold this many random bits, and Warpfuse can draw those.
    seed = (
        (torch.rand((), dtype=torch.float64, device=q.device) * 2**53).long() if dropout_p else None
    )
    out, _ = attention(q4, k4, v4, mask, seed, *settings, None, None)

    out = out.reshape(expected.shape)
    return out if out.is_meta else in_order(out, axis_order(expected))  # meta stands for a GPU


def recompute_masks(joint: Graph) -> None:
    """Has the backward pass get each mask as its formula, which is faster than a kept array."""
    backwards = joint.find_nodes(
        op="call_function", target=torch.ops.warpfuse.attention_backward.default
    )
    pending = [node.args[7] for node in backwards if node.args[7] is not None]
    while pending:
        node = pending.pop()
        tags = getattr(node.target, "tags", ())
        cheap = torch.Tag.pointwise in tags or is_view(node) or str(node.target).startswith(CHEAP)
        operands = [x for source in node.all_input_nodes for x in tensors_of(source)]
        reads_floats = any(x.ndim and x.is_floating_point() for x in operands)
        if cheap and not reads_floats and "recompute" not in node.meta:
            node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
            pending += filter(tensors_of, node.all_input_nodes)


def split_masks(graph: Graph) -> None:
    """Padding for each sequence and a bias for each head are much less to search for hidden tiles
    than the mask that joins them.
    """
    ours = torch.ops.warpfuse
    for target, position in (ours.attention.default, 3), (ours.attention_backward.default, 7):
        for node in graph.find_nodes(op="call_function", target=target):
            mask = node.args[position]
            while mask is not None and is_neutral(mask):
                mask = mask.args[0]
            if mask is None or mask.target is not torch.ops.aten.where.self:
                continue
            chosen, table, fill = mask.args
            dtype = mask.meta["val"].dtype
            is_number = (
                fill.target is torch.ops.aten.scalar_tensor.default and type(fill.args[0]) is float
            )
            if not (is_number and dtype == table.meta["val"].dtype == fill.meta["val"].dtype):
                continue
            is_less = all(len(shape(x)) == 4 and shape(x) != shape(mask) for x in (chosen, table))
            if is_less and dtype.is_floating_point and abs(fill.args[0]) <= torch.finfo(dtype).max:
                node.args = (*node.args[:-2], chosen, table)


def store_kept_operands(graph: Graph) -> None:
    """Attention then reads rotated queries where the backward pass will, and not from a copy."""
    kept = set(map(base_of, graph.output_node().all_input_nodes))
    for node in graph.find_nodes(op="call_function", target=torch.ops.warpfuse.attention.default):
        for operand in kept.intersection(map(base_of, node.args[:3])):
            if is_map(operand) and (order := axis_order(operand.meta["val"])):
                operand.meta[STORED] = order


def attention_kept_whole() -> contextlib.AbstractContextManager[None]:
    return traced_as(SDPA, {COMPOSITE: scaled_dot_product_attention})
