"""A time loop that runs on the GPU."""

from collections.abc import Callable
from typing import Any

from . import _core
from ._closures import higher_order_operation, put_together
from ._core import Error, Expr
from ._gradients import is_primal, leaves, matched, refilled


@higher_order_operation
def iterate(
    step: Callable[..., Any],
    state: Any,
    count: int,
    *,
    with_number: bool = False,
    has_records: bool = False,
) -> Any:
    """`state = step(state)`, `count` times. The state is an array, or a nest of them.

    With `with_number`, `step` also takes its number, from 0. With `has_records`, it returns a pair:
    the state, and a nest of small arrays. So does `iterate`, with those stacked over the steps.
    """
    function, forms = put_together(step), []
    if not callable(function):
        raise Error(f"iterate: the step must be a function, not {type(function).__name__}")

    if not hasattr(count, "__index__"):
        raise Error(f"iterate: the count must be an integer, not {type(count).__name__}")

    def flat_step(arrays: list[Expr], number: Expr) -> tuple[list[Any], list[Any]]:
        given = refilled(state, arrays, is_primal)
        result = function(given, number) if with_number else function(given)
        if has_records and (not isinstance(result, (tuple, list)) or len(result) != 2):
            raise Error("iterate: with has_records, the step must return a pair")
        following, records = result if has_records else (result, None)
        forms.append(records)
        flat = matched(refilled(state, arrays, is_primal), following, "iterate: the step's result")
        if not all(map(is_primal, flat)):
            raise Error("iterate: the step must return an array for each one of the state")
        return flat, leaves(records, is_primal)

    results = iter(_core.iterate(flat_step, leaves(state, is_primal), count))
    last = refilled(state, results, is_primal)
    return (last, refilled(forms[0], results, is_primal)) if has_records else last
