"""From Dynamo's graph to something to call. AOTAutograd makes the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from .. import _core
from .._core import Error
from .._jit import options
from ._attention import attention_kept_whole
from ._decompositions import decompositions
from ._recording import recordings
from ._segments import cut_into_segments


class Passes:
    """Compiles the forward and the backward graph of one function."""

    def __init__(self) -> None:
        # Those of the last forward pass. The backward runs on a thread that does not see them.
        self.options: dict[str, bool] = {}

    def forward(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return self.compile(module, is_forward=True)

    def backward(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return self.compile(module, is_forward=False)

    def compile(self, module: GraphModule, is_forward: bool) -> Callable[..., Any]:
        outer, left_to_pytorch = cut_into_segments(module)

        def run(arguments: list[Any]) -> Any:
            if is_forward:
                chosen = _core.deterministic, _core.portable
                self.options = {option.name: True for option in chosen if option.get(False)}
            strict = {"deterministic": True} if torch.are_deterministic_algorithms_enabled() else {}
            for recording in recordings:
                recording.left_to_pytorch.update(left_to_pytorch)
            with options(**(self.options | strict)):
                return outer.forward(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]  # it empties the list as it goes
        return run


def backend(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
    """What `backend="warpfuse"` names."""
    if settings:
        raise Error(f"the warpfuse back end takes no mode or options, but was given {settings}")
    passes = Passes()
    with attention_kept_whole():
        return aot_autograd(
            fw_compiler=passes.forward,
            bw_compiler=passes.backward,
            decompositions=decompositions(),
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )(module, inputs)
