"""A call on tensors that require gradients, as one node of PyTorch's autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _core
from .._core import Error
from .._jit import options, options_in_force
from .._split import Split


class WarpfuseCall(torch.autograd.Function):  # type: ignore[misc]
    """What is kept is among its outputs, so that second derivatives flow back through that too."""

    @staticmethod
    def forward(ctx: Any, split: Split, scalars: list[float], *inputs: Any) -> tuple[Any, ...]:
        outputs, saved = split.run_forward(inputs, scalars)
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*(outputs[i] for i in split.constant_outputs))
        ctx.set_materialize_grads(False)
        # The backward pass runs on another thread, which does not see these.
        ctx.options = {name: True for name, is_set in options_in_force().items() if is_set}
        ctx.split, ctx.scalars = split, scalars
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        with options(**ctx.options):
            return None, None, *ctx.split.run_backward(ctx.saved_tensors, cotangents, ctx.scalars)


def record(
    program: _core.Program, wanted: list[bool], inputs: list[Any], scalars: list[float]
) -> Sequence[Any]:
    """The program's outputs, and then what it keeps."""
    for array in inputs:
        if not isinstance(array, torch.Tensor):
            raise Error(
                f"autograd cannot keep a {type(array).__name__} beside tensors that require "
                "gradients: convert it with torch.from_dlpack"
            )
    outputs: Sequence[Any] = WarpfuseCall.apply(Split.of(program, wanted), scalars, *inputs)
    return outputs
