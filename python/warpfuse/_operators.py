"""What `warpfuse bench` runs: the built-in operators, at sizes that real models have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import warpfuse as wf


class Operator(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: list[wf.Spec]
    small: list[wf.Spec]  # for its check, which the CPU must compute too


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
# Each has several tiles, and ends within one.
FEW_ROWS, FEW_HEADS, FEW_KEYS = half(300, 4096), half(2, 2, 300, 128), half(2, 2, 1100, 128)
X, W = half(520, 328), half(392, 328)

OPERATORS = [
    Operator("add", lambda a, b: a + b, [ROWS] * 2, [FEW_ROWS] * 2),
    Operator("gelu", wf.nn.gelu, [ROWS], [FEW_ROWS]),
    Operator("transpose", lambda x: x.mT, [ROWS], [FEW_ROWS]),
    Operator("rope", wf.nn.rope, [half(8, 32, 4096, 128)], [FEW_HEADS]),
    Operator("column sum", lambda x: wf.sum(x, axis=0), [ROWS], [FEW_ROWS]),
    Operator("softmax", wf.nn.softmax, [ROWS], [FEW_ROWS]),
    Operator("rms_norm", wf.nn.rms_norm, [ROWS, WIDTH], [FEW_ROWS, WIDTH]),
    Operator("layer_norm", wf.nn.layer_norm, [ROWS, WIDTH, WIDTH], [FEW_ROWS, WIDTH, WIDTH]),
    Operator(
        "cross_entropy",
        wf.nn.cross_entropy,
        [half(2048, 128256), wf.spec(2048, wf.int64)],
        [half(8, 128256), wf.spec(8, wf.int64)],
    ),
    Operator(
        "linear, 16 rows", wf.nn.linear, [half(16, 4096), half(28672, 4096)], [half(16, 328), W]
    ),
    Operator("linear", wf.nn.linear, [half(8192, 4096), WEIGHT], [X, W]),
    Operator(
        "linear, bias, relu",
        lambda x, w, bias: wf.nn.relu(x @ w.mT + bias),
        [half(32768, 768), half(3072, 768), half(3072)],
        [X, W, half(392)],
    ),
    Operator(
        "swiglu",
        lambda x, gate, up: wf.nn.silu(x @ gate.mT) * (x @ up.mT),
        [half(8192, 4096), WEIGHT, WEIGHT],
        [X, W, W],
    ),
    Operator("attention, causal", causal, [HEADS] * 3, [FEW_HEADS] * 3),
    Operator("attention, window", window, [HEADS] * 3, [half(2, 1, 1300, 32)] * 3),
    Operator("attention, gradients", causal_gradients, [HEADS] * 4, [FEW_HEADS] * 4),
    Operator(
        "attention, decode",
        wf.attention,
        [half(16, 32, 1, 128), CACHE, CACHE],
        [half(2, 8, 1, 128), FEW_KEYS, FEW_KEYS],
    ),
]
