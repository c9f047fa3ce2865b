"""The peers beyond PyTorch's own, each of which counts where it is installed."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distributions
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from runner import CORES
from timing import Contender

PACKAGES = {"FA4": "flash-attn-4", "QuACK": "quack-kernels", "FLA": "fla-core"}
FLEX_ON_FA4 = "Flex on FA4"


def is_installed(library: str) -> bool:
    return any(distributions(name=PACKAGES[library]))


def that_work(contenders: dict[str, Contender]) -> dict[str, Contender]:
    """Without the libraries that refuse the row, or whose result is not about the same as ours."""
    for name in contenders.keys() & {*PACKAGES, FLEX_ON_FA4}:
        ours = tree_leaves(contenders["warpfuse"]())
        try:
            for own, theirs in zip(ours, tree_leaves(contenders[name]()), strict=True):
                if not (own - theirs).norm() <= 0.05 * own.norm():
                    raise ValueError("its result differs from ours")
        except Exception as error:
            print(f"{name} is left out of a row: {error!r:.300}", flush=True)
            del contenders[name]
    return contenders


@cache
def tune_in_parallel() -> None:
    """Has Triton compile a kernel's candidates side by side. In turn, FLA's take three minutes."""
    import triton

    prune = triton.runtime.Autotuner.prune_configs

    def prune_and_compile(tuner: Any, options: dict[str, Any]) -> Any:
        candidates = prune(tuner, options)
        with ThreadPoolExecutor(CORES) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for each in candidates:
                tuner.fn.run(
                    *tuner.nargs.values(), **options | each.all_kwargs() | {"warmup": True}
                )
        return candidates

    triton.runtime.Autotuner.prune_configs = prune_and_compile


# Each imports its library when it is called, since that may start CUDA.


def flash_attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    from flash_attn.cute import flash_attn_func

    result, _ = flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    return result.transpose(1, 2)


def softmax(x: Any) -> Any:
    import quack

    return quack.softmax(x)


def cross_entropy(logits: Any, target: Any, reduction: str) -> Any:
    import quack

    return quack.cross_entropy(logits, target, reduction=reduction)


def residual_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    import quack

    return quack.rmsnorm(x, weight, residual=residual, eps=1e-6, prenorm=True)[::-1]


# QuACK's products run in its default configuration, since it takes minutes to tune one.


def product(x: Any, w: Any, stream: torch.Tensor | None = None) -> Any:
    from quack.gemm_interface import gemm, gemm_add

    return gemm(x, w.mT, tuned=False) if stream is None else gemm_add(x, w.mT, stream, tuned=False)


def bias_gelu(x: Any, w: Any, bias: Any) -> Any:
    from quack.gemm_interface import gemm_act

    options = {"activation": "gelu_tanh_approx", "store_preact": False, "tuned": False}
    return gemm_act(x, w.mT, bias=bias, **options)[1]


def recurrence(x: Any, g: Any) -> Any:
    from fla.ops.hgrn import fused_recurrent_hgrn

    return fused_recurrent_hgrn(x, g)[0]


def linear_attention(*arrays: Any) -> Any:
    """Of q, k, v, the log decay and perhaps beta."""
    if len(arrays) == 4:
        from fla.ops.simple_gla import chunk_simple_gla as function
    elif arrays[3].ndim == 4:
        from fla.ops.kda import chunk_kda as function
    else:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule as function

    tune_in_parallel()
    return function(*(x.transpose(1, 2) for x in arrays))[0].transpose(1, 2)
