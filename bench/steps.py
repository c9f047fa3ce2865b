"""A model with its inputs, the step that is timed, and the check of that step's results."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

# Weights in `bfloat16`; in `float32` under autocast; and no backward pass.
MODES = ("training", "autocast", "inference")


@dataclass(frozen=True)
class Case:
    """`build` makes a model in `float32` and its arguments. It takes whether they are tiny."""

    name: str
    kind: str  # cases of one kind share a mean
    mode: str
    build: Callable[[bool], tuple[Any, dict[str, Any]]]
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = False
    cost: float = 1  # to compile, roughly, so that the slow ones start first

    def step(self, device: str, tiny: bool = False) -> "Step":
        torch.manual_seed(0)
        with torch.device(device):
            model, arguments = self.build(tiny)
        with torch.no_grad():
            for weight in model.parameters():
                # Scales and biases start as constants, and zeros would hide whole branches.
                weight += torch.randn_like(weight) * (0.1 if weight.ndim == 1 else 0.002)
        model.to(device).train(self.mode != "inference")
        step = Step(model, arguments, self.mode)
        if self.channels_last:
            model.to(memory_format=torch.channels_last)
            for name, x in arguments.items():
                if isinstance(x, torch.Tensor) and x.ndim == 4:
                    arguments[name] = x.contiguous(memory_format=torch.channels_last)
        return step if self.mode == "autocast" else step.astype(self.dtype)


def forward(model: Any, arguments: dict[str, Any]) -> Any:
    """The libraries' models give their loss first, if they have one."""
    result = model(**arguments)
    return result if isinstance(result, torch.Tensor) else result[0]


@dataclass
class Step:
    model: Any
    arguments: dict[str, Any]
    mode: str
    cotangent: Any = None

    def __post_init__(self) -> None:
        self.tensors = [x for x in self.arguments.values() if isinstance(x, torch.Tensor)]
        leaves = [*self.model.named_parameters(), *self.arguments.items()]
        self.leaves = {name: x for name, x in leaves if getattr(x, "requires_grad", False)}

    def astype(self, dtype: torch.dtype) -> "Step":
        """It converts the model in place, and gives up autocast."""
        arguments = {
            name: x.detach().to(dtype).requires_grad_(x.requires_grad)
            if isinstance(x, torch.Tensor) and x.is_floating_point()
            else x
            for name, x in self.arguments.items()
        }
        mode = "training" if self.mode == "autocast" else self.mode
        return Step(torch.nn.Module.to(self.model, dtype), arguments, mode, self.cotangent)

    def __call__(self, function: Callable[..., Any] = forward) -> dict[str, Any]:
        """The result and the gradients, by name. `function` is `forward`, compiled."""
        if self.mode == "inference":
            with torch.no_grad():
                return {"the result": function(self.model, self.arguments)}
        autocast = partial(torch.autocast, self.tensors[0].device.type, torch.bfloat16)
        with autocast() if self.mode == "autocast" else nullcontext():
            result = function(self.model, self.arguments)
        if self.cotangent is None:
            self.cotangent = (torch.randn_like if result.ndim else torch.ones_like)(result)
        gradients = torch.autograd.grad(
            result, list(self.leaves.values()), self.cotangent.to(result.dtype), allow_unused=True
        )
        named = zip(self.leaves, gradients, strict=True)
        return {"the result": result.detach()} | {name: x for name, x in named if x is not None}

    def exact(self) -> dict[str, Any]:
        """Eager's results in the next wider type."""
        types = {x.dtype for x in (*self.tensors, *self.model.parameters())}
        is_narrow = self.mode == "autocast" or torch.bfloat16 in types
        twin = Step(copy.deepcopy(self.model), self.arguments, self.mode, self.cotangent)
        return twin.astype(torch.float32 if is_narrow else torch.float64)()


def errors(found: dict[str, Any], exact: dict[str, Any]) -> dict[str, float]:
    """Of each result, relative to its norm."""
    return {
        name: float((found.get(name, 0) - right).norm() / right.norm().clamp(min=1e-30))
        for name, right in exact.items()
    }


def fault(ours: dict[str, float], eager: dict[str, float]) -> str | None:
    """The result and each gradient may be twice as far from the exact ones as eager's are."""
    for name, usual in eager.items():
        # Some gradients are zero but for rounding, such as that of a bias before a batch norm.
        most = 2 * usual + 1e-3 if usual < 1 else torch.finfo(torch.float64).max
        if not ours[name] <= most:
            return f"{name} is off by {ours[name]:.2g}, and eager's by {usual:.2g}"
    return None
