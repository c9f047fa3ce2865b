"""Backward passes through PyTorch's autograd, with their peers and the checks of their results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch.nn import functional

import products
import warpfuse as wf
from attentions import Attention
from kernel_libraries import that_work
from runner import roomy
from table import Settings
from timing import Contender
from workload import Workload

ROWS_PER_BLOCK = 64


def check_close(name: str, ours: torch.Tensor, right: torch.Tensor) -> None:
    """Compares blocks of rows by their norms, since single elements are sums that may cancel."""
    if ours.shape != right.shape:
        raise ValueError(f"{name} has shape {ours.shape}, not {right.shape}")
    ours, right = torch.atleast_1d(ours.detach(), right.detach())
    padding = (0, -len(right) % ROWS_PER_BLOCK)
    errors, sizes = (
        functional.pad(x.reshape(len(x), -1).norm(dim=1), padding).view(-1, ROWS_PER_BLOCK)
        for x in (ours - right, right)
    )
    worst = (errors.norm(dim=1) / sizes.norm(dim=1)).max().item()
    if not worst <= 4 * torch.finfo(torch.bfloat16).eps:
        raise ValueError(f"a block of {name} has a relative error of {worst:.3f}")


def needing_gradients(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x for x in inputs if x.requires_grad]


@dataclass(frozen=True)
class Backward:
    """The backward pass alone. Its inputs are the forward pass's, and then the cotangent."""

    forward: Workload

    def inputs(self, settings: Settings) -> list[torch.Tensor]:
        inputs = self.forward.inputs(settings)
        for x in inputs[: len(self.forward.arrays)]:
            x.requires_grad_(x.is_floating_point())
        return [*inputs, torch.randn_like(inputs[0])]

    def contenders(self, inputs: list[torch.Tensor], settings: Settings) -> dict[str, Contender]:
        *primals, cotangent = inputs
        wanted = needing_gradients(primals)
        backward = partial(torch.autograd.grad, retain_graph=True)
        forwards = self.forward.contenders(primals, settings).items()
        # Or a compiled backward pass could overwrite what was kept for it, and so run only once.
        with torch._functorch.config.patch(donated_buffer=False):
            results = {name: forward() for name, forward in forwards}
        return that_work(
            {name: partial(backward, y, wanted, cotangent) for name, y in results.items()}
        )

    @roomy()
    def check(self, inputs: list[torch.Tensor], gradients: Any) -> None:
        """Compares every gradient with that of PyTorch's formula in float32."""
        wf.synchronize()
        *primals, cotangent = inputs
        wide = [x.detach().float().requires_grad_() if x.requires_grad else x for x in primals]
        result = self.forward.theirs(*wide)
        expected = torch.autograd.grad(result, needing_gradients(wide), cotangent.float())
        for i, (ours, right) in enumerate(zip(gradients, expected, strict=True)):
            check_close(f"gradient {i}", ours, right)


@dataclass(frozen=True)
class AttentionBackward(Backward):
    forward: Attention

    def contenders(self, inputs: list[torch.Tensor], settings: Settings) -> dict[str, Contender]:
        if settings.device == "cpu":  # where Flex has no backward pass
            settings = replace(settings, peers=[p for p in settings.peers if p != "inductor"])
        return super().contenders(inputs, settings)

    @roomy()
    def check(self, inputs: list[torch.Tensor], gradients: Any) -> None:
        """Compares the first head and the last with the definition in float64."""
        wf.synchronize()
        q, k, v, *tables, cotangent = inputs
        if not all(x.isfinite().all() for x in gradients):
            raise ValueError("the gradients are not all finite")
        mask, score = self.forward.variant.rules(torch, *tables)
        batch, heads, length, size = q.shape
        j = torch.arange(length, device=q.device)
        for b, h in (0, 0), (batch - 1, heads - 1):
            head = [x[b, h].detach().double().requires_grad_() for x in (q, k, v)]
            s = head[0] @ head[1].T / size**0.5
            s = score(s, b, h, j[:, None], j) if score else s
            weights = (s.where(mask(b, h, j[:, None], j), -torch.inf) if mask else s).softmax(-1)
            expected = torch.autograd.grad(weights @ head[2], head, cotangent[b, h].double())
            for name, ours, right in zip("qkv", gradients, expected, strict=True):
                check_close(f"the gradient of {name} in head {b, h}", ours[b, h], right)


class LinearCrossEntropy(Backward):
    """Both passes."""

    def inputs(self, settings: Settings) -> list[torch.Tensor]:
        x, w, target = self.forward.inputs(settings)
        w /= w.shape[1] ** 0.5  # or each softmax would be nearly one-hot
        return [x.requires_grad_(), w.requires_grad_(), target, torch.ones((), device=x.device)]

    def contenders(self, inputs: list[torch.Tensor], settings: Settings) -> dict[str, Contender]:
        def both_passes(forward: Contender) -> Any:
            return torch.autograd.grad(forward(), needing_gradients(inputs))

        forwards = self.forward.contenders(inputs[:-1], settings)
        return {name: partial(both_passes, forward) for name, forward in forwards.items()}


def linear_cross_entropy(m: int, n: int, k: int) -> LinearCrossEntropy:
    product = products.cross_entropy(m, n, k)
    return LinearCrossEntropy(
        replace(product, label="linear + cross entropy", ours=wf.nn.linear_cross_entropy)
    )
