"""Operators of ours, for work that ATen's would state in a way that costs more."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

import warpfuse as wf

from ._lowering import lowers


def define(name: str, schema: str, lowering: Callable[..., Any], empty: Callable[..., Any]) -> Any:
    """The operator runs by itself only where the back end leaves it out of a segment."""
    function = wf.Jitted(lowering, constant_floats=True)

    def run(*args: Any) -> Any:
        out = empty(*args)
        function(*args, out=out)
        return out

    lowers(f"warpfuse::{name}")(lowering)
    operator = torch.library.custom_op(f"warpfuse::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(empty)
    return operator


def needs_aten(*tensors: Any) -> bool:
    """Tensor subclasses and `torch.func` have no rules for our operators."""
    is_transformed = torch._C._are_functorch_transforms_active()
    return is_transformed or any(map(is_traceable_wrapper_subclass, tensors))


def empty_image(like: Any, size: Any, dtype: Any = None) -> Any:
    """With other lengths for its last axes."""
    shape = [*like.shape[: -len(size)], *size]
    layout = torch._prims_common.suggest_memory_format(like)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)
