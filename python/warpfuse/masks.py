"""Common masks for `attention`. Each is a function that a user could have written."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from ._core import Error, Expr
from ._jit import Array

__all__ = [
    "Combinable", "Mask", "both", "causal", "documents", "key_padding", "prefix", "sliding_window",
]  # fmt: skip

# Whether query `i` sees key `j`, in batch entry `b` and query head `h`: mask(b, h, i, j).
Mask: TypeAlias = Callable[[Expr, Expr, Expr, Expr], Expr | bool]


# A named tuple, since Dynamo follows all the operators of one, and only some of a plain class's.
class Combinable(NamedTuple):
    """A mask that takes `&`, `|` and `~`. The other side may be any mask, or a bool array."""

    function: Mask

    def __call__(self, b: Expr, h: Expr, i: Expr, j: Expr) -> Any:
        return self.function(b, h, i, j)

    def __and__(self, other: Mask | Array) -> "Combinable":
        return both(self, other)

    def __or__(self, other: Mask | Array) -> "Combinable":
        first, second = self.function, as_function(other)
        return Combinable(lambda b, h, i, j: first(b, h, i, j) | second(b, h, i, j))

    def __rand__(self, other: Mask | Array) -> "Combinable":
        return self & other

    def __ror__(self, other: Mask | Array) -> "Combinable":
        return self | other

    def __invert__(self) -> "Combinable":
        mask = self.function

        def hidden(b: Expr, h: Expr, i: Expr, j: Expr) -> Expr | bool:
            shown = mask(b, h, i, j)
            return not shown if isinstance(shown, bool) else ~shown

        return Combinable(hidden)


# So that NumPy leaves `array & mask` to us.
Combinable.__array_ufunc__ = None  # type: ignore[attr-defined]


def as_function(mask: Mask | Array) -> Mask:
    if callable(mask):
        return mask.function if isinstance(mask, Combinable) else mask
    if getattr(mask, "ndim", 5) > 4:
        raise Error(
            "a mask combines with a function, or with a bool array of at most 4 axes, "
            f"not {type(mask).__name__}{list(getattr(mask, 'shape', ())) or ''}"
        )

    def element(*indices: Expr) -> Any:
        axes = zip(indices[4 - mask.ndim :], mask.shape, strict=True)
        return mask[tuple(0 if length == 1 else index for index, length in axes)]

    return element


def causal(offset: Array = 0) -> Combinable:
    """Query i sees keys up to i + offset. An offset of keys - queries aligns the two ends."""
    return Combinable(lambda b, h, i, j: j <= i + offset)


def sliding_window(width: Array, offset: Array = 0) -> Combinable:
    """The last `width` of the keys that `causal` shows."""
    return Combinable(lambda b, h, i, j: (j <= i + offset) & (i + offset - j < width))


def prefix(length: Array) -> Combinable:
    """Causal, but that all see the first `length` keys: a scalar, or one for each batch entry."""
    return Combinable(
        lambda b, h, i, j: (j <= i) | (j < (length[b] if getattr(length, "ndim", 0) else length))
    )


def documents(ids: Array) -> Combinable:
    """A query sees the keys of its own document. `ids` is [batch, length]."""
    return Combinable(lambda b, h, i, j: ids[b, i] == ids[b, j])


def key_padding(lengths: Array) -> Combinable:
    """Hides the keys from `lengths[b]` on."""
    return Combinable(lambda b, h, i, j: j < lengths[b])


def both(first: Mask | Array, second: Mask | Array) -> Combinable:
    """`first & second`, which two plain functions cannot spell."""
    first, second = as_function(first), as_function(second)
    return Combinable(lambda b, h, i, j: first(b, h, i, j) & second(b, h, i, j))
