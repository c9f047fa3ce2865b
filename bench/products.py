"""Matrix products and their epilogues, each as a user would write it in Warpfuse and in PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import bfloat16, float32, int64
from torch.nn import functional

import kernel_libraries
import warpfuse as wf
from runner import roomy
from workload import Array, Formula, Workload


@dataclass(frozen=True)
class Product(Workload):
    """Its first two arrays are `x`, M×K, and `w`, N×K."""

    count: int = 1  # of products
    other_peers: Mapping[str, Formula] = field(default_factory=dict)

    @property
    def shape(self) -> list[int]:
        (m, k), (n, _) = (array.shape for array in self.arrays[:2])
        return [m, n, k]


def operands(m: int, n: int, k: int, dtype: torch.dtype = bfloat16) -> list[Array]:
    return [Array([m, k], dtype), Array([n, k], dtype)]


def plain(m: int, n: int, k: int) -> Product:
    return Product(
        "`x @ w.mT`",
        lambda x, w: x @ w.mT,
        lambda x, w: x @ w.mT,
        operands(m, n, k),
        by_library={"QuACK": kernel_libraries.product},
    )


def residual(m: int, n: int, k: int) -> Product:
    return Product(
        "residual add",
        lambda x, w, stream: stream + x @ w.mT,
        lambda x, w, stream: torch.addmm(stream, x, w.mT),
        [*operands(m, n, k), Array([m, n])],
        by_library={"QuACK": kernel_libraries.product},
    )


def swiglu(m: int, n: int, k: int) -> Product:
    return Product(
        "`silu(x @ g.mT) * (x @ u.mT)`",
        lambda x, g, u: wf.nn.silu(x @ g.mT) * (x @ u.mT),
        lambda x, g, u: functional.silu(x @ g.mT) * (x @ u.mT),
        [*operands(m, n, k), Array([n, k])],
        count=2,
    )


def bias_gelu(
    m: int, n: int, k: int, form: Literal["tanh", "erf"] = "tanh", dtype: torch.dtype = bfloat16
) -> Product:
    def by_cublas(x: Any, w: Any, bias: Any) -> Any:
        return torch._addmm_activation(bias, x, w.mT, use_gelu=True)

    approximate: Literal["tanh", "none"] = "tanh" if form == "tanh" else "none"
    return Product(
        f"bias + {form} GELU",
        lambda x, w, bias: wf.nn.gelu(x @ w.mT + bias, approximate=approximate),
        lambda x, w, bias: functional.gelu(functional.linear(x, w, bias), approximate=approximate),
        [*operands(m, n, k, dtype), Array([n], dtype)],
        other_peers={"cuBLASLt": by_cublas} if form == "tanh" else {},
        by_library={"QuACK": kernel_libraries.bias_gelu} if form == "tanh" else {},
    )


def cross_entropy(m: int, n: int, k: int) -> Product:
    return Product(
        "`cross_entropy(x @ w.mT, target)`",
        lambda x, w, target: wf.nn.cross_entropy(x @ w.mT, target),
        lambda x, w, target: functional.cross_entropy(x @ w.mT, target),
        [*operands(m, n, k), Array([m], int64, below=n)],
    )


def capped_cross_entropy(m: int, n: int, k: int) -> Product:
    def loss(xp: Any, nn: Any, x: Any, w: Any, target: Any) -> Any:
        return nn.cross_entropy(30 * xp.tanh(x @ w.mT / 30), target, reduction="none")

    return Product(
        "soft-capped cross entropy of each row",
        lambda *arrays: loss(wf, wf.nn, *arrays),
        lambda *arrays: loss(torch, functional, *arrays),
        [*operands(m, n, k), Array([m], int64, below=n)],
    )


class Nearest(Product):
    @roomy()
    def check(self, inputs: list[torch.Tensor], result: Any) -> None:
        """Either side of a near tie is right, so this compares distances and not indices."""
        wf.synchronize()
        x, centroids = (array.double() for array in inputs)
        distances = torch.addmm(centroids.square().sum(1), x, centroids.mT, alpha=-2)
        least, nearest = distances.min(1)
        excess = distances.gather(1, result[:, None])[:, 0] - least
        # What rounding the two products may cost.
        sizes = sum((x * centroids[i]).sum(1).abs() for i in (result, nearest))
        wrong = excess > sizes * torch.finfo(inputs[0].dtype).eps
        if wrong.any():
            raise ValueError(f"{wrong.sum()} of {len(wrong)} rows have a nearer centroid")


def nearest_centroid(m: int, n: int, k: int) -> Product:
    def ours(x: Any, c: Any) -> Any:
        norms = wf.sum(wf.square(wf.astype(c, wf.float32)), axis=1)
        return wf.argmin(norms - 2 * (x @ c.mT), axis=1)

    def theirs(x: Any, c: Any) -> Any:
        return torch.argmin(c.to(float32).square().sum(1) - 2 * (x @ c.mT), dim=1)

    return Nearest("nearest centroid", ours, theirs, operands(m, n, k))
