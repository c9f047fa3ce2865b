"""PyTorch's own rules for restating an operation, which keep the table of operations small."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.utils._pytree import tree_map

# These fill the table.
from . import _flex, _indexing, _loops, _math, _products, _strided  # noqa: F401
from ._convolution import convolution, convolution_backward
from ._layouts import with_eager_strides
from ._lowering import lowering_of
from ._norms import (
    folded_batch_norm,
    folded_batch_norm_backward,
    native_group_norm,
    native_group_norm_backward,
    widened,
)
from ._pooling import adaptive_max_rules

aten = torch.ops.aten

# PyTorch counts these among its core operations, but knows how to break them up.
BEYOND_CORE = """
    _log_softmax _softmax _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update_functional
    native_batch_norm native_batch_norm_backward batch_norm_backward
    native_layer_norm elu hardtanh leaky_relu index_select diagonal_copy
    dist std_mean amin amax aminmax  lerp linalg_vector_norm repeat
"""
# What optimisers apply to lists of tensors.
FOR_EACH = "abs add addcdiv addcmul div lerp maximum mul neg norm pow reciprocal sign sqrt sub"

# In the graphs of a scan that trains, each view is an operation that copies.
VIEWS = "detach.default permute.default select.int slice.Tensor split.Tensor unbind.int"


def with_exact_count(rule: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's rule for a mean loss rounds the count to 16 bits first. Its kernels do not."""

    def apply(x: Any, target: Any, weight: Any, reduction: int, ignore_index: int) -> Any:
        if reduction != 1 or x.dtype.itemsize > 2:
            losses, total = rule(x, target, weight, reduction, ignore_index)
            return losses.contiguous(), total
        losses, _ = rule(x, target, weight, 0, ignore_index)
        counts = target.flatten() != ignore_index
        shares = counts if weight is None else weight[target.flatten() * counts] * counts
        total = shares.sum(dtype=torch.float32)
        return (losses.sum(dtype=torch.float32) / total).to(x.dtype), total.to(x.dtype)

    return apply


def nll_loss_backward(
    cotangent: Any,
    x: Any,
    target: Any,
    weight: Any,
    reduction: int,
    ignore_index: int,
    total_weight: Any,
) -> Any:
    """By comparison, which fuses. PyTorch's rule scatters into zeros as large as the logits."""
    target = target.unsqueeze(-1)
    share = -(cotangent / total_weight if reduction == 1 else cotangent).unsqueeze(-1)
    counts = target != ignore_index
    if weight is not None:
        share = share * weight[torch.where(counts, target, 0)]
    classes = torch.arange(x.shape[-1], device=x.device)
    return torch.where(classes == target, torch.where(counts, share, 0), 0)


def native_dropout(x: Any, p: float, train: bool | None) -> Any:
    """PyTorch's rule draws in the type of `x`, and bfloat16 has too few values for a small `p`."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand_like(x, dtype=torch.float32) >= p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def bernoulli(x: Any, p: Any = None, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    draws = torch.rand_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    return (draws < (x if p is None else p)).to(x.dtype)


def detach(x: Any) -> Any:
    """A flex score is traced on scalars and differentiated later, so theirs must stay."""
    return aten.alias(x) if x.ndim else NotImplemented


def index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    """PyTorch's rule writes in place when `x` is not row-major, which a traced graph must not."""
    rows = x if x.ndim else x[None]
    value = value.to(x) if isinstance(value, torch.Tensor) else x.new_full((), value)
    filled = aten.index_put(rows, [*[None] * (dim % rows.ndim), index.reshape(-1)], value)
    return filled if x.ndim else filled[0].clone()


# Some kernels round a number to a 16-bit type where PyTorch's rules do not, or the reverse.


def hardtanh_backward(cotangent: Any, x: Any, low: float, high: float) -> Any:
    return torch.where((widened(x) <= low) | (widened(x) >= high), 0, cotangent)


def is_at_most(x: Any, threshold: Any) -> Any:
    if not x.is_floating_point():
        return x <= torch.sym_int(threshold)
    return (x if not x.is_cpu or threshold == 0 else widened(x)) <= threshold


def threshold(x: Any, threshold: Any, value: Any) -> Any:
    return torch.where(is_at_most(x, threshold), x.new_full((), value), x)


def threshold_backward(cotangent: Any, x: Any, threshold: Any) -> Any:
    return torch.where(is_at_most(x, threshold), 0, cotangent)


def with_rounded_bounds(logit: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Any, eps: float | None = None) -> Any:
        if eps is None or eps < 0 or not (x.is_cpu and x.is_floating_point()):
            return logit(x, eps)
        return logit(torch.where(x < eps, eps, x.clamp(max=1 - eps)))

    return apply


def with_rounded_numbers(rule: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Any, y: Any) -> Any:
        like = x if isinstance(x, torch.Tensor) else y
        if like.is_floating_point():
            x, y = (z if isinstance(z, torch.Tensor) else like.new_full((), z) for z in (x, y))
        return rule(x, y)

    return apply


def for_each(name: str) -> Callable[..., Any]:
    """The rule for `_foreach_NAME`, whose arguments are lists or else shared by all the items."""
    renamed: dict[str, Callable[..., Any]] = {
        "maximum": torch.clamp_min,
        "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
        "pow": operator.pow,
    }
    function = renamed.get(name) or getattr(torch, name)

    def apply(*args: Any, **kwargs: Any) -> Any:
        count = next(len(x) for x in args if isinstance(x, (list, tuple)))
        lists = [x if isinstance(x, (list, tuple)) else [x] * count for x in args]
        if name.startswith("addc") and len(lists) == 4:
            return [function(*items[:3], value=items[3]) for items in zip(*lists, strict=True)]
        return [function(*items, **kwargs) for items in zip(*lists, strict=True)]

    return apply


def copy_of(view: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
        return tree_map(copy, view(*args, **kwargs))

    return apply


def for_floats(rule: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any, dtype: Any = None, **kwargs: Any) -> Any:
        is_float = dtype is None or dtype.is_floating_point
        return rule(*args, dtype=dtype, **kwargs) if is_float else NotImplemented

    return apply


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(aten, name) for name in BEYOND_CORE.split()])
    rules = {**_core_aten_decompositions_post_autograd(), **more}
    rules |= adaptive_max_rules(2) | adaptive_max_rules(3)
    for rule in nll_loss_backward, native_dropout, hardtanh_backward, threshold, threshold_backward:
        rules[getattr(aten, rule.__name__).default] = rule
    rules |= dict.fromkeys([aten.bernoulli.default, aten.bernoulli.p], bernoulli)
    rules[aten.index_fill.int_Scalar] = rules[aten.index_fill.int_Tensor] = index_fill
    for name in FOR_EACH.split():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            packs_scalars = name.startswith("addc") and overload == "Tensor"
            if not overload.endswith("out") and not packs_scalars:
                rules[getattr(packet, overload)] = for_each(name)
    for name, overload in (view.split(".") for view in VIEWS.split()):
        rules[getattr(getattr(aten, f"{name}_copy"), overload)] = copy_of(getattr(aten, name))
    rules[aten.view_copy.default] = copy_of(aten.reshape)
    for op in aten.nll_loss_forward.default, aten.nll_loss2d_forward.default:
        rules[op] = with_exact_count(rules[op])
    rules[aten.logit.default] = with_rounded_bounds(rules[aten.logit.default])
    rules[aten.native_group_norm.default] = native_group_norm
    rules[aten.native_group_norm_backward.default] = native_group_norm_backward
    for op in aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training:
        rules[op.default] = folded_batch_norm(rules[op.default])
    backward = aten.native_batch_norm_backward.default
    rules[backward] = folded_batch_norm_backward(rules[backward])
    for op in rules:
        # These round integers otherwise than PyTorch's kernels do.
        if op.overloadpacket in (aten.linspace, aten.logspace):
            rules[op] = for_floats(rules[op])
        elif op.overloadpacket in (aten.xlogy, aten.special_xlog1py) and not op._schema.is_mutable:
            rules[op] = with_rounded_numbers(rules[op])
    needed = {op: rule for op, rule in rules.items() if lowering_of(op) is None}
    for own in detach, convolution, convolution_backward:
        needed[getattr(aten, own.__name__).default] = own
    return with_eager_strides(needed)
