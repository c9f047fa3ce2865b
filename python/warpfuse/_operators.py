"""What `warpfuse bench` runs: the built-in operators, at sizes that real models have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import warpfuse as wf


class Operator(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: list[wf.Spec]


def half(*shape: int) -> wf.Spec:
    return wf.spec(shape, wf.bfloat16)


def causal(q: Any, k: Any, v: Any) -> Any:
    return wf.attention(q, k, v, mask=wf.masks.causal())


def window(q: Any, k: Any, v: Any) -> Any:
    return wf.attention(q, k, v, mask=wf.masks.sliding_window(1024))


def causal_gradients(q: Any, k: Any, v: Any, cotangent: Any) -> Any:
    return wf.vjp(causal, q, k, v)[1](cotangent)


ROWS, WIDTH, WEIGHT = half(32768, 4096), half(4096), half(4096, 4096)
HEADS = half(2, 16, 4096, 128)
CACHE = half(16, 8, 8192, 128)

OPERATORS = [
    Operator("add", lambda a, b: a + b, [ROWS, ROWS]),
    Operator("gelu", wf.nn.gelu, [ROWS]),
    Operator("transpose", lambda x: x.mT, [ROWS]),
    Operator("rope", wf.nn.rope, [half(8, 32, 4096, 128)]),
    Operator("column sum", lambda x: wf.sum(x, axis=0), [ROWS]),
    Operator("softmax", wf.nn.softmax, [ROWS]),
    Operator("rms_norm", wf.nn.rms_norm, [ROWS, WIDTH]),
    Operator("layer_norm", wf.nn.layer_norm, [ROWS, WIDTH, WIDTH]),
    Operator("cross_entropy", wf.nn.cross_entropy, [half(2048, 128256), wf.spec(2048, wf.int64)]),
    Operator("linear, 16 rows", wf.nn.linear, [half(16, 4096), half(28672, 4096)]),
    Operator("linear", wf.nn.linear, [half(8192, 4096), WEIGHT]),
    Operator(
        "swiglu",
        lambda x, gate, up: wf.nn.silu(x @ gate.mT) * (x @ up.mT),
        [half(8192, 4096), WEIGHT, WEIGHT],
    ),
    Operator("attention, causal", causal, [HEADS] * 3),
    Operator("attention, window", window, [HEADS] * 3),
    Operator("attention, gradients", causal_gradients, [HEADS] * 4),
    Operator("attention, decode", wf.attention, [half(16, 32, 1, 128), CACHE, CACHE]),
]
