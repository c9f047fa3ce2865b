"""Attention and its variants, each written once for Warpfuse and for PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import warpfuse as wf
from kernel_libraries import FLEX_ON_FA4, flash_attention, that_work
from runner import roomy
from table import Settings
from timing import Contender
from workload import PEERS, Array, Formula, Workload

TOKENS = 32768  # in a batch
WIDTH = 2048  # heads × head size
SAMPLED_HEADS = 8
SAMPLED_QUERIES = 128


@dataclass(frozen=True)
class Variant:
    label: str
    # From the array library and the tables, to a mask and a score.
    rules: Callable[..., tuple[Any, Any]]
    # From q, to the arrays that the rules index.
    tables: Callable[[torch.Tensor], list[torch.Tensor]] = lambda q: []
    is_plain: bool = False  # the fixed kernels can do it
    flash: dict[str, Any] | None = None  # the options with which FlashAttention-4 does it


def slopes(q: torch.Tensor) -> list[torch.Tensor]:
    heads = q.shape[1]
    return [torch.exp2(-8 * torch.arange(1, heads + 1, device=q.device) / heads)]


def seven_documents(q: torch.Tensor) -> list[torch.Tensor]:
    batch, _, length, _ = q.shape
    ends = torch.tensor([0.09, 0.30, 0.35, 0.52, 0.77, 0.88], device=q.device) * length
    ids = torch.bucketize(torch.arange(length, device=q.device), ends, out_int32=True)
    return [ids.repeat(batch, 1)]


causal = wf.masks.causal()
UNMASKED = Variant("unmasked", lambda xp: (None, None), is_plain=True, flash={})
CAUSAL = Variant("causal", lambda xp: (causal, None), is_plain=True, flash={"causal": True})
ALIBI = Variant(
    "causal, ALiBi",
    lambda xp, slope: (causal, lambda s, b, h, i, j: s + slope[h] * (j - i)),
    slopes,
)
SOFT_CAP = Variant(
    "causal, soft cap 30",
    lambda xp: (causal, lambda s, b, h, i, j: 30 * xp.tanh(s / 30)),
    flash={"causal": True, "softcap": 30.0},
)
WINDOW = Variant(
    "causal, window 1024",
    lambda xp: (wf.masks.sliding_window(1024), None),
    flash={"causal": True, "window_size": (1023, 0)},
)
DOCUMENTS = Variant(
    "causal, seven documents",
    lambda xp, ids: (wf.masks.both(causal, wf.masks.documents(ids)), None),
    seven_documents,
)


@dataclass(frozen=True)
class Attention(Workload):
    """Its inputs are q, k, v and the variant's tables."""

    variant: Variant = UNMASKED

    @property
    def shape(self) -> list[int]:
        (batch, heads, _, size), (_, _, keys, _) = (array.shape for array in self.arrays[:2])
        return [batch, heads, keys, size]

    def inputs(self, settings: Settings) -> list[torch.Tensor]:
        q, k, v = super().inputs(settings)
        if settings.tiny:  # which shrinks the two numbers of heads out of proportion
            q = q[:, : k.shape[1]]
        return [q, k, v, *self.variant.tables(q)]

    def our_call(self, inputs: list[torch.Tensor]) -> Contender:
        return partial(wf.jit(self.ours), *inputs)

    def contenders(self, inputs: list[torch.Tensor], settings: Settings) -> dict[str, Contender]:
        q, k, v, *tables = inputs
        mask, score = self.variant.rules(torch, *tables)
        contenders = {"warpfuse": self.our_call(inputs)}
        if self.variant.is_plain and "eager" in settings.peers:
            if q.is_cuda:
                contenders["cuDNN"] = partial(self.theirs, SDPBackend.CUDNN_ATTENTION, q, k, v)
            contenders["Flash"] = partial(self.theirs, SDPBackend.FLASH_ATTENTION, q, k, v)
        has_fa4 = "FA4" in settings.libraries
        if has_fa4 and self.variant.flash is not None:
            contenders["FA4"] = partial(flash_attention, q, k, v, **self.variant.flash)
        if not self.variant.is_plain and "inductor" in settings.peers:
            blocks = create_block_mask(mask, None, None, q.shape[2], k.shape[2], q.device)
            flex = contenders["Flex"] = partial(
                PEERS["inductor"](flex_attention), q, k, v, score, blocks
            )
            if has_fa4:
                contenders[FLEX_ON_FA4] = partial(flex, kernel_options={"BACKEND": "FLASH"})
        return that_work(contenders)

    def flops(self, inputs: list[torch.Tensor]) -> int:
        """Each mask here is the same in every batch entry and head."""
        q, k, _, *tables = inputs
        mask, _ = self.variant.rules(torch, *tables)
        i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        visible = mask(0, 0, i[:, None], j).sum().item() if mask else len(i) * len(j)
        return int(4 * q[:, :, 0].numel() * visible)

    def cache_bytes(self, inputs: list[torch.Tensor], contender: str) -> int:
        return int(inputs[1].nbytes + inputs[2].nbytes)

    @roomy()
    def check(self, inputs: list[torch.Tensor], result: Any) -> None:
        """Compares a sample of the heads and queries with the definition in float64."""
        wf.synchronize()
        q, k, v, *tables = inputs
        if result.shape != q.shape or not result.isfinite().all():
            raise ValueError(f"the result has shape {result.shape}, or is not all finite")
        mask, score = self.variant.rules(torch, *tables)
        batch, heads, queries, size = q.shape
        i = torch.linspace(0, queries - 1, SAMPLED_QUERIES, device=q.device).long().unique()
        j = torch.arange(k.shape[2], device=q.device)
        for pair in torch.linspace(0, batch * heads - 1, SAMPLED_HEADS).long().tolist():
            b, h = divmod(pair, heads)
            keys, values = (x[b, h * k.shape[1] // heads].double() for x in (k, v))
            s = q[b, h, i].double() @ keys.T / size**0.5
            s = score(s, b, h, i[:, None], j) if score else s
            weights = (s.where(mask(b, h, i[:, None], j), -torch.inf) if mask else s).softmax(-1)
            right = weights @ values
            # The result is rounded to the inputs' type, and so is each weight.
            sizes = right.abs() + 2 * (weights.square() @ values.square()).sqrt()
            wrong = (result[b, h, i] - right).abs() > torch.finfo(q.dtype).eps * sizes
            if wrong.any():
                raise ValueError(f"{wrong.sum()} sampled elements of head {b, h} are wrong")


@dataclass(frozen=True)
class Paged(Attention):
    """We read shuffled pages, and the peers read the same keys in order."""

    slots: int = 16

    def paged(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """q, the pages of keys and of values, their table and the lengths."""
        q, k, v = inputs
        batch, key_heads, length, size = k.shape
        slots = self.slots if length % self.slots == 0 else 1
        order = torch.randperm(batch * length // slots, device=q.device)
        pages = [x.transpose(1, 2).reshape(-1, slots, key_heads, size)[order] for x in (k, v)]
        table = order.argsort().view(batch, -1).int()
        lengths = torch.full([batch], length, dtype=torch.int32, device=q.device)
        return [q, *(x.contiguous() for x in pages), table, lengths]

    def our_call(self, inputs: list[torch.Tensor]) -> Contender:
        attend = wf.jit(lambda q, *cache: wf.paged_attention(q[:, :, 0], *cache)[:, :, None])
        return partial(attend, *self.paged(inputs))


@dataclass(frozen=True)
class PagedFloat8(Paged):
    """Our pages are FP8. The peers and the check read just the same values in 16 bits."""

    @staticmethod
    def scales(k: torch.Tensor) -> torch.Tensor:
        """A power of two for each key head, so that scaling rounds nothing."""
        return torch.exp2(-4 - torch.arange(k.shape[1], device=k.device) % 3)

    def stored(self, x: torch.Tensor) -> torch.Tensor:
        return (
            (x / self.scales(x).to(x.dtype)[:, None, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        )

    def inputs(self, settings: Settings) -> list[torch.Tensor]:
        q, k, v = super().inputs(settings)
        scales = self.scales(k).to(q.dtype)[:, None, None]
        return [q, *(self.stored(x).to(q.dtype) * scales for x in (k, v))]

    def cache_bytes(self, inputs: list[torch.Tensor], contender: str) -> int:
        return super().cache_bytes(inputs, contender) // (2 if contender == "warpfuse" else 1)

    def our_call(self, inputs: list[torch.Tensor]) -> Contender:
        @wf.jit
        def attend(q: Any, *cache: Any, scale: Any) -> Any:
            scales = {"key_scale": scale, "value_scale": scale}
            return wf.paged_attention(q[:, :, 0], *cache, **scales)[:, :, None]

        q, k, v = inputs
        return partial(
            attend, *self.paged([q, self.stored(k), self.stored(v)]), scale=self.scales(k)
        )


def fixed_kernel(backend: SDPBackend, q: Any, k: Any, v: Any, is_causal: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def formulas(variant: Variant) -> tuple[Formula, Formula]:
    def ours(q: Any, k: Any, v: Any, *tables: Any) -> Any:
        return wf.attention(q, k, v, *variant.rules(wf, *tables))

    return ours, partial(fixed_kernel, is_causal=variant is CAUSAL)


def prefill(variant: Variant, length: int, size: int, batch: int | None = None) -> Attention:
    array = Array([batch or TOKENS // length, WIDTH // size, length, size])
    return Attention(variant.label, *formulas(variant), [array] * 3, variant)


def decode(batch: int, keys: int, slots: int | None = None, fp8: bool = False) -> Attention:
    arrays = [Array([batch, 32, 1, 128]), *[Array([batch, 8, keys, 128])] * 2]
    if slots is None:
        return Attention("decode", *formulas(UNMASKED), arrays)
    label = f"decode, {'FP8 ' if fp8 else ''}pages of {slots}"
    return (PagedFloat8 if fp8 else Paged)(label, *formulas(UNMASKED), arrays, slots=slots)
