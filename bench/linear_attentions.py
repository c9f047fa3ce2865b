"""`linear_attention` beside flash-linear-attention. Each gets the tokens in its own layout."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

import kernel_libraries
import warpfuse as wf
from runner import roomy
from table import Cells, Row, Settings, verdict
from timing import Contender, race
from training import by_time

# Of a backward pass that the peer refuses or takes minutes to tune, in times of our forward pass.
MOST_BACKWARD = 3.5


def token_loop(q: Any, k: Any, v: Any, log_decay: Any, beta: Any = None) -> Any:
    """The definition, for one key head and its value heads: each is [heads, length, ...]."""
    state, rows = v.new_zeros(len(v), k.shape[-1], v.shape[-1]), []
    for t in range(v.shape[1]):
        key, value = k[:, t, None], v[:, t, None]
        state = log_decay[:, t].exp().reshape(len(v), -1, 1) * state
        if beta is not None:
            value = beta[:, t, None, None] * (value - key @ state)
        state = state + key.mT * value
        rows.append(q[:, t, None] @ state)
    return torch.cat(rows, 1) * k.shape[-1] ** -0.5


@dataclass(frozen=True)
class Layer:
    label: str
    shape: tuple[int, int, int, int] = (4, 16, 4096, 128)  # of the values
    group: int = 1  # value heads for each key head
    by_channel: bool = False
    delta: bool = True

    @property
    def name(self) -> str:
        return f"`linear_attention`: {self.label}, {'×'.join(map(str, self.shape))}"

    def inputs(self, settings: Settings) -> list[Any]:
        torch.manual_seed(0)
        shape = (1, 2 * self.group, 20, 16) if settings.tiny else self.shape
        draw = partial(torch.randn, device=settings.device)
        q, k = functional.normalize(draw(2, shape[0], shape[1] // self.group, *shape[2:]), dim=-1)
        log_decay = functional.logsigmoid(draw(shape if self.by_channel else shape[:3])) / 16
        beta = [draw(shape[:3]).sigmoid().bfloat16()] if self.delta else []
        return [q.bfloat16(), k.bfloat16(), draw(shape).bfloat16(), log_decay, *beta]

    @roomy()
    def check(self, inputs: list[Any], results: Any, cotangent: Any = None) -> None:
        """Compares the last key head's results, or its gradients, with the token loop's."""
        wf.synchronize()

        def last(x: Any) -> Any:
            return x.detach()[-1, -(x.shape[1] // inputs[1].shape[1]) :].double()

        wide = [last(x).requires_grad_(cotangent is not None) for x in inputs]
        expected: Any = [token_loop(*wide)]
        if cotangent is not None:
            expected = torch.autograd.grad(expected, wide, last(cotangent))
        for number, (ours, right) in enumerate(zip(results, expected, strict=True)):
            error = (last(ours) - right).norm() / right.norm()
            if not error <= 2 * torch.finfo(torch.bfloat16).eps:
                raise ValueError(f"result {number} is off by {error:.3f} of its norm")


def peer_layout(inputs: list[Any]) -> list[Any]:
    """The same arrays, with the heads of each token together in memory."""
    return [x.detach().transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]


def forward(layer: Layer, target: float, settings: Settings) -> Cells:
    inputs = layer.inputs(settings)
    contenders: dict[str, Contender] = {"warpfuse": partial(wf.linear_attention, *inputs)}
    if "FLA" in settings.libraries:
        contenders["FLA"] = partial(kernel_libraries.linear_attention, *peer_layout(inputs))
    layer.check(inputs, [contenders["warpfuse"]()])
    return by_time(race(kernel_libraries.that_work(contenders), settings.timer), target)


def backward_pass(function: Any, inputs: list[Any], cotangent: Any) -> Contender:
    """Its first call also runs the forward pass."""
    variables = [x.detach().requires_grad_() for x in inputs]
    result = cache(partial(function, *variables))
    return lambda: torch.autograd.grad(result(), variables, cotangent, retain_graph=True)


def backward(layer: Layer, target: float | None, settings: Settings) -> Cells:
    inputs = layer.inputs(settings)
    cotangent = torch.randn_like(inputs[2])
    contenders = {"warpfuse": backward_pass(wf.linear_attention, inputs, cotangent)}
    if "FLA" in settings.libraries and target is not None:
        *theirs, flow = peer_layout([*inputs, cotangent])
        contenders["FLA"] = backward_pass(kernel_libraries.linear_attention, theirs, flow)
    contenders = kernel_libraries.that_work(contenders)  # first, since FLA takes long to tune
    layer.check(inputs, contenders["warpfuse"](), cotangent)
    if target is not None:
        return by_time(race(contenders, settings.timer), target)
    seconds = race(contenders | {"forward": partial(wf.linear_attention, *inputs)}, settings.timer)
    ratio = seconds["warpfuse"] / seconds.pop("forward")
    return by_time(seconds, 0) | {
        "Target": f"{MOST_BACKWARD} × forward; it takes {ratio:.2f}",
        "Holds": verdict(ratio <= MOST_BACKWARD),
    }


DELTA = Layer("gated delta rule")
GROUPED = Layer("gated delta rule, 16 key heads", (4, 64, 8192, 128), group=4)
BY_CHANNEL = Layer("delta rule, a decay for each channel", by_channel=True)
GATED = Layer("no `beta`, a decay for each head", delta=False)
ROWS = [
    *(
        Row(layer.name, partial(forward, layer, target))
        for layer, target in [(DELTA, 2), (GROUPED, 3.5), (BY_CHANNEL, 2.2), (GATED, 1.5)]
    ),
    *(
        Row(f"backward of {layer.name}", partial(backward, layer, target))
        for layer, target in [(DELTA, 1.8), (BY_CHANNEL, None), (GATED, None)]
    ),
]
