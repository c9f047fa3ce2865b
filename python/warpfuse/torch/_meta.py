"""Tracing tensors on the meta device as if they were a GPU's."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._decomp import global_decomposition_table
from torch._subclasses.fake_tensor import fake_tensor_tls

from ._layouts import COMPOSITE, traced_as

Key = torch._C.DispatchKey


def has_meta(inputs: Sequence[Any]) -> bool:
    return any(isinstance(x, torch.Tensor) and x.is_meta for x in inputs)


@contextlib.contextmanager
def meta_literals_allowed() -> Iterator[None]:
    """While tracing, `torch.tensor(..., device="meta")` gives a tensor that is not a fake one."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


@contextlib.contextmanager
def meta_composites_broken_up(inputs: Sequence[Any]) -> Iterator[None]:
    """A composite operation with a meta kernel in Python, such as `nll_loss`, would stay whole, and
    no gradient would flow through it.
    """
    tables = global_decomposition_table.values() if has_meta(inputs) else ()
    ops = {op for table in tables for op in table}
    with contextlib.ExitStack() as stack:
        for op in ops:
            is_composite = Key.Meta in op.py_kernels and op.has_kernel_for_dispatch_key(COMPOSITE)
            if is_composite and not op.has_kernel_for_dispatch_key(Key.Autograd):
                stack.enter_context(traced_as(op, {Key.AutogradMeta: op.decompose}))
        yield
