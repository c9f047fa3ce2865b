"""From Dynamo's graph to something to call. AOTAutograd makes the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from .._core import Error, deterministic, portable, recordings
from .._jit import options, options_in_force
from ._attention import attention_kept_whole
from ._decompositions import decompositions
from ._flex import mark_own_gradients
from ._layouts import composites_laid_out, keep_strides_of_updated_results, update_by_copies
from ._meta import meta_composites_broken_up
from ._partition import partition
from ._recording import recorded
from ._segments import cut_into_segments

AOT_SETTINGS = {
    # In eager code, `backward` is called outside autocast, and follows the forward pass's types.
    "backward_pass_autocast": "off",
    # With both graphs at hand, all their kernels can compile at once.
    "force_non_lazy_backward_lowering": True,
    # Or checkpointed dropout would draw from a private generator, which ignores a later seed.
    "graphsafe_rng_functionalization": False,
}


class Passes:
    """Compiles the forward and the backward graph of one function."""

    def __init__(self) -> None:
        # Any that a forward pass has had, since a backward pass runs on a thread that does not see
        # them. Each only gives up some speed.
        self.options: dict[str, bool] = {}

    def forward(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return self.compile(module, is_forward=True)

    def backward(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return self.compile(module, is_forward=False)

    def compile(self, module: GraphModule, is_forward: bool) -> Callable[..., Any]:
        outer, left_to_pytorch = cut_into_segments(module)
        forward, is_deterministic = outer.forward, torch._C._get_deterministic_algorithms

        def run(arguments: list[Any]) -> Any:
            has_options = deterministic.get(False) or portable.get(False) or is_deterministic()
            if not (has_options or self.options or recordings):
                return forward(arguments)
            chosen = {name: True for name, is_on in options_in_force().items() if is_on}
            if is_forward:
                self.options |= chosen
            else:
                chosen |= self.options
            if is_deterministic():
                chosen["deterministic"] = True
            with options(**chosen), recorded(arguments, left_to_pytorch):
                return forward(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]  # it empties the list as it goes
        return run


def backend(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
    """What `backend="warpfuse"` names."""
    if settings:
        raise Error(f"the warpfuse back end takes no mode or options, but was given {settings}")
    if isinstance(module, GraphModule):
        keep_strides_of_updated_results(module)
        update_by_copies(module)
        mark_own_gradients(module)
    passes = Passes()
    with (
        attention_kept_whole(),
        composites_laid_out(),
        meta_composites_broken_up(inputs),
        torch._functorch.config.patch(AOT_SETTINGS),
    ):
        return aot_autograd(
            fw_compiler=passes.forward,
            bw_compiler=passes.backward,
            decompositions=decompositions(),
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )(module, inputs)
