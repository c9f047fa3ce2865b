"""The GPU that a graph is compiled for, which decides what is better left to PyTorch."""

from typing import Any

from torch._dynamo import guards, source

from .._core import Gpu, known_gpu, named_gpu, recordings


def recorded_target() -> str | None:
    return next((each.target for each in reversed(recordings) if each.target), None)


def gpu_for(device: Any) -> Gpu | None:
    """Meta tensors stand for the target of `record`."""
    if device.type == "cuda":
        return known_gpu(device.index)
    target = recorded_target()
    return named_gpu(target) if target and device.type == "meta" else None


def guard_target() -> None:
    """Has Dynamo compile the graph again for another target."""
    target = recorded_target()
    scope = {"is_same_target": lambda: recorded_target() == target}

    def warpfuse_target_guard(builder: Any, guard: Any) -> None:
        reason = "the target of warpfuse.torch.record has changed"
        builder.add_python_lambda_leaf_guard_to_root(["is_same_target()"], [reason], scope)

    guards.install_guard(source.GlobalStateSource().make_guard(warpfuse_target_guard))
