"""A jitted call in a compiled graph joins the plan around it."""

from collections.abc import Sequence
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

import warpfuse as wf

from .._bridge.operators import Trace, find, lengths_of, shapes_of
from .._core import Error, Expr
from ._lowering import lowers


def trace_of(handle: str, lengths: Sequence[int]) -> Trace:
    site = find(handle)
    if site.has_own_options:
        raise Error("the call has options of its own, and so a plan of its own")
    with _disable_current_modes():  # or its stand-ins would be fake tensors
        trace = site.trace(tuple(lengths))
    if trace.program.communicates:
        raise Error("the call has collectives, and so a plan of its own")
    return trace


@lowers("warpfuse::call warpfuse::call_with_floats")
def call(inputs: list[Expr], floats: list[Expr], integers: list[int], handle: str) -> list[Expr]:
    trace = trace_of(handle, lengths_of(inputs, integers))
    return trace.program.inline(inputs, trace.scalars(floats))


@lowers("warpfuse::call_backward warpfuse::call_backward_with_floats")
def call_backward(
    saved: list[Expr],
    cotangents: list[Expr | None],
    floats: list[Expr],
    lengths: list[int],
    handle: str,
) -> list[Any]:
    site, trace = find(handle), trace_of(handle, lengths)
    assert trace.split
    found = trace.split.run_backward(saved, cotangents, trace.scalars(floats), inline=True)
    shapes = shapes_of(lengths, site.input_ranks)
    return [
        wf.zeros(shapes[i], dtype) if found[i] is None else found[i]
        for i, dtype in site.signature.gradients
    ]
