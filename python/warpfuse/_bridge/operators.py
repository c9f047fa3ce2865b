"""`warpfuse::call` and `warpfuse::call_backward`: a jitted call as PyTorch's compilers see it."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .. import _core
from .._core import Error
from .._jit import options_in_force, set_options
from .._split import Split
from .shapes import Formula

MAX_TRACES = 1024  # of each site


class Signature(NamedTuple):
    """All that a compiled graph assumes about a call, but for the lengths."""

    inputs: tuple[int, ...]  # which of the tensors that the function can reach it uses
    form: str  # of its result
    outputs: tuple[tuple[int, str], ...]  # ranks and types; those that are only kept come last
    draws: bool
    wanted: tuple[bool, ...]  # the inputs that need gradients
    constant_outputs: tuple[int, ...] = ()
    saved: tuple[int, ...] = ()  # places among the inputs and then the outputs
    gradients: tuple[tuple[int, str], ...] = ()  # their inputs and types


class Trace(NamedTuple):
    """Of one size."""

    signature: Signature
    output_lengths: list[int]
    form: Any  # the result, with `...` in place of each output
    program: _core.Program
    split: Split | None
    constants: list[float | int]  # each scalar, or else its place among the call's `floats`

    def scalars(self, floats: Sequence[Any]) -> list[Any]:
        return [floats[c] if isinstance(c, int) else c for c in self.constants]


def shapes_of(lengths: Iterable[Any], ranks: Iterable[int]) -> list[tuple[Any, ...]]:
    supply = iter(lengths)
    return [tuple(itertools.islice(supply, rank)) for rank in ranks]


def lengths_of(inputs: Sequence[Any], integers: Sequence[Any]) -> tuple[Any, ...]:
    return (*(length for x in inputs for length in x.shape), *integers)


@dataclasses.dataclass
class Site:
    """One call in one compiled graph."""

    signature: Signature
    formulas: list[Formula]
    input_ranks: list[int]
    options: dict[str, bool]
    has_own_options: bool  # other than those around the compiled code
    make_trace: Callable[[tuple[int, ...]], Trace]

    def __post_init__(self) -> None:
        self.trace = functools.lru_cache(MAX_TRACES)(self.checked_trace)

    def own_options(self) -> contextlib.AbstractContextManager[None]:
        in_force = options_in_force() == self.options
        return contextlib.nullcontext() if in_force else set_options(**self.options)

    def checked_trace(self, lengths: tuple[int, ...]) -> Trace:
        trace = self.make_trace(lengths)
        expected = [formula.of(lengths) for formula in self.formulas]
        if (trace.signature, trace.output_lengths) != (self.signature, expected):
            raise Error(f"the compiled graph does not fit a call with the lengths {lengths}")
        return trace


sites: dict[str, Site] = {}
name_counts = collections.Counter[str]()


def register(name: str, site: Site) -> str:
    """The site's handle. PyTorch keeps graphs on disk, by a key that includes it. So a handle that
    another process gave to another function must imply the same graph, and the digest sees to that.
    """
    facts = repr((site.signature, site.formulas, site.input_ranks))
    name = f"{name}:{hashlib.sha256(facts.encode()).hexdigest()[:16]}"
    name_counts[name] += 1
    handle = f"{name}:{name_counts[name]}"
    sites[handle] = site
    return handle


def find(handle: str) -> Site:
    if handle not in sites:
        raise Error(f"the graph that calls {handle} was compiled in another process")
    return sites[handle]


def call(inputs: list[Any], floats: list[Any], integers: list[int], handle: str) -> list[Any]:
    site = find(handle)
    trace = site.trace(lengths_of(inputs, integers))
    with site.own_options():
        return trace.program(inputs, trace.scalars([x.item() for x in floats]))


def fake_call(inputs: list[Any], floats: list[Any], integers: list[Any], handle: str) -> list[Any]:
    site, lengths = find(handle), lengths_of(inputs, integers)
    ranks, types = zip(*site.signature.outputs, strict=True)
    shapes = shapes_of((formula.of(lengths) for formula in site.formulas), ranks)
    return [
        inputs[0].new_empty(shape, dtype=getattr(torch, dtype))
        for shape, dtype in zip(shapes, types, strict=True)
    ]


def call_backward(
    saved: list[Any], cotangents: list[Any], floats: list[Any], lengths: list[int], handle: str
) -> list[Any]:
    site = find(handle)
    trace = site.trace(tuple(lengths))
    assert trace.split
    with site.own_options():
        scalars = trace.scalars([x.item() for x in floats])
        found = trace.split.run_backward(saved, cotangents, scalars)
    gradients = [found[i] for i, _ in site.signature.gradients]
    if all(gradient is not None for gradient in gradients):
        return gradients
    blanks = fake_call_backward(saved, cotangents, floats, lengths, handle)
    return [blank.zero_() if g is None else g for g, blank in zip(gradients, blanks, strict=True)]


def fake_call_backward(
    saved: list[Any], cotangents: list[Any], floats: list[Any], lengths: list[Any], handle: str
) -> list[Any]:
    site = find(handle)
    shapes = shapes_of(lengths, site.input_ranks)
    like = next(cotangent for cotangent in cotangents if cotangent is not None)
    return [
        like.new_empty(shapes[i], dtype=getattr(torch, dtype))
        for i, dtype in site.signature.gradients
    ]


def save(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    tensors, floats, integers, ctx.handle = inputs
    signature = find(ctx.handle).signature
    if any(x.requires_grad > wanted for x, wanted in zip(tensors, signature.wanted, strict=True)):
        raise Error(f"{ctx.handle} was compiled for fewer inputs that require gradients")
    arrays = [*tensors, *output]
    ctx.save_for_backward(*(arrays[place] for place in signature.saved), *floats)
    ctx.mark_non_differentiable(*(output[i] for i in signature.constant_outputs))
    ctx.set_materialize_grads(False)
    ctx.lengths = lengths_of(tensors, integers)


def backward(ctx: Any, cotangents: list[Any]) -> tuple[Any, ...]:
    signature = find(ctx.handle).signature
    tensors, count = list(ctx.saved_tensors), len(signature.saved)
    saved, floats = tensors[:count], tensors[count:]
    gradients = [None] * len(signature.wanted)
    if signature.gradients and any(cotangent is not None for cotangent in cotangents):
        operator = operator_for("call_backward", floats)
        found = operator(saved, cotangents, floats, ctx.lengths, ctx.handle)
        for (i, _), gradient in zip(signature.gradients, found, strict=True):
            gradients[i] = gradient
    # PyTorch takes an empty list of integers for a list of tensors.
    has_integers = len(ctx.lengths) > sum(find(ctx.handle).input_ranks)
    return gradients, [None] * len(floats), None if has_integers else [], None


def refuse_second_derivative(ctx: Any, cotangents: list[Any]) -> None:
    raise Error("a call inside torch.compile has no second derivatives")


def operator_for(name: str, floats: Sequence[Any]) -> Any:
    """The host reads run-time floats, so a CUDA graph would replay the values that it captured.
    A call that has any goes through a twin operator, which inductor keeps out of its graphs.
    """
    return getattr(torch.ops.warpfuse, f"{name}_with_floats" if floats else name).default


def define(name: str, parameters: str, real: Any, fake: Any, derivative: Any, setup: Any) -> None:
    for twin, tags in (name, []), (f"{name}_with_floats", [torch.Tag.cudagraph_unsafe]):
        schema, full_name = f"{twin}({parameters}, str handle) -> Tensor[]", f"warpfuse::{twin}"
        library.define(schema, tags=[torch.Tag.pt2_compliant_tag, *tags])
        library.impl(twin, real, "CompositeExplicitAutograd")
        torch.library.register_fake(full_name, fake, lib=library)
        torch.library.register_autograd(full_name, derivative, setup_context=setup, lib=library)


library = torch.library.Library("warpfuse", "FRAGMENT")
define(
    "call", "Tensor[] inputs, Tensor[] floats, SymInt[] integers", call, fake_call, backward, save
)
define(
    "call_backward",
    "Tensor[] saved, Tensor?[] cotangents, Tensor[] floats, SymInt[] lengths",
    call_backward,
    fake_call_backward,
    refuse_second_derivative,
    None,
)
