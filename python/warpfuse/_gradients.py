"""Gradients, as in JAX. Arguments and results may be nests of tuples, lists and dicts."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import _core
from ._core import Error, Expr, ops
from ._creation import zeros_like
from ._jit import Jitted
from ._split import Split

Function = Callable[..., Any]

# A custom rule is traced at once, so one that calls its own function must stop somewhere.
MAX_ORDER = 3
rules_being_traced = contextvars.ContextVar[tuple[object, ...]]("rules", default=())


def is_traced(leaf: object) -> bool:
    return isinstance(leaf, Expr)


def is_value(leaf: object) -> bool:
    return is_traced(leaf) or _core.is_array(leaf)


def is_primal(leaf: object) -> bool:
    return is_value(leaf) or isinstance(leaf, (int, float))


def is_output(leaf: object) -> bool:
    return leaf is ...


def leaves(nest: Any, chosen: Callable[[Any], bool] = is_value) -> list[Any]:
    found: list[Any] = []
    _core.map_leaves(found.append, nest)
    return [leaf for leaf in found if chosen(leaf)]


def refilled(nest: Any, values: Iterable[Any], chosen: Callable[[Any], bool] = is_value) -> Any:
    supply = iter(values)
    return _core.map_leaves(lambda leaf: next(supply) if chosen(leaf) else leaf, nest)


def matched(nest: Any, given: Any, what: str) -> list[Any]:
    """What `given` has in the place of each array. None stands for a whole nest of None."""
    if not isinstance(nest, (tuple, list, dict)):
        return [given] if is_value(nest) else []
    keys = list(nest) if isinstance(nest, dict) else range(len(nest))
    if given is None:
        return [None for _ in leaves(nest)]
    if isinstance(nest, dict):
        fits = isinstance(given, dict) and given.keys() == nest.keys()
    else:
        fits = isinstance(given, (tuple, list)) and len(given) == len(nest)
    if not fits:
        raise Error(f"{what} must have the form {refilled(nest, iter(lambda: ..., None))}")
    return [leaf for key in keys for leaf in matched(nest[key], given[key], what)]


def or_zeros(given: list[Any], like: list[Any]) -> list[Any]:
    return [zeros_like(x) if y is None else y for y, x in zip(given, like, strict=True)]


def split_aux(operation: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise Error(f"{operation}: with has_aux, the function must return a pair")
    return result[0], result[1]


def value_and_grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Jitted:
    """The function that gives `fn`'s value, one float, and its gradients.

    Those are with respect to the positional arguments `argnums`, and have their form. With
    `has_aux`, `fn` returns a pair, of which only the first is differentiated.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @functools.wraps(fn, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        places = {p % len(args) for p in positions if -len(args) <= p < len(args)}
        if len(places) != len(positions):
            raise Error(f"grad: argnums={argnums} must be distinct, among {len(args)} arguments")
        primals, results = [args[p] for p in positions], []

        def traced(variables: list[Expr]) -> Any:
            given = list(args)
            for p, argument in zip(positions, refilled(primals, variables, is_primal), strict=True):
                given[p] = argument
            results.append(fn(*given, **kwargs))
            value, _ = split_aux("grad", results[0], has_aux)
            if isinstance(value, (tuple, list, dict)) or value is None:
                raise Error(f"grad: the function must give one float, not {type(value).__name__}")
            return value, leaves(results[0], is_traced)

        restated, flat = _core.gradients(traced, leaves(primals, is_primal))
        result, found = (
            refilled(results[0], restated, is_traced),
            refilled(primals, flat, is_primal),
        )
        return result, found[0] if isinstance(argnums, int) else tuple(found)

    return Jitted(both)


def grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Jitted:
    """`value_and_grad` without the value. With `has_aux`, it gives the gradients and that."""
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def gradients(*args: Any, **kwargs: Any) -> Any:
        result, found = both(*args, **kwargs)
        return (found, result[1]) if has_aux else found

    return Jitted(gradients)


def vjp(fn: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn`'s result and its pullback, and then the auxiliary result if it `has_aux`.

    The pullback takes a cotangent in the form of the result, and gives a gradient for each primal.
    """
    result, flat_pullback = (traced_vjp if _core.is_tracing() else later_vjp)(fn, primals, has_aux)
    value, aux = split_aux("vjp", result, has_aux)

    def pullback(cotangent: Any) -> Any:
        given = or_zeros(matched(value, cotangent, "vjp: the cotangent"), leaves(value))
        return refilled(primals, flat_pullback(given), is_primal)

    return (value, pullback, aux) if has_aux else (value, pullback)


def traced_vjp(fn: Function, primals: tuple[Any, ...], has_aux: bool) -> tuple[Any, Function]:
    results = []

    def traced(variables: list[Expr]) -> Any:
        results.append(fn(*refilled(primals, variables, is_primal)))
        return leaves(split_aux("vjp", results[0], has_aux)[0]), leaves(results[0], is_traced)

    restated, pullback = _core.vjp(traced, leaves(primals, is_primal))
    return refilled(results[0], restated, is_traced), pullback


def later_vjp(fn: Function, primals: tuple[Any, ...], has_aux: bool) -> tuple[Any, Function]:
    """Outside a trace, the two passes are separate runs."""
    flat = leaves(primals, is_primal)
    for x in flat:
        if not is_value(x) or "float" not in str(x.dtype):
            raise Error(f"vjp: outside jit, primals must be arrays of floats, not {x!r:.40}")
    program, arrays, scalars, form = (fn if isinstance(fn, Jitted) else Jitted(fn))._bind(*primals)
    split = Split.of(program, [i < len(flat) for i in range(len(arrays))])
    outputs, saved = split.run_forward(arrays, scalars)
    # Nothing would notice if the caller changed a primal or a result before the pullback.
    shown = len(arrays) + len(leaves(form, is_output))
    saved = [copied(x) if place < shown else x for place, x in zip(split.saved, saved, strict=True)]

    def pullback(cotangents: list[Any]) -> list[Any]:
        for i, (given, output) in enumerate(zip(cotangents, outputs, strict=False)):
            if not is_value(given) or given.dtype != output.dtype:
                given = cotangents[i] = typed_like(given, output)
            if given.shape != output.shape:
                found, expected = list(given.shape), list(output.shape)
                raise Error(f"vjp: cotangent {i} has shape {found}, not {expected}")
        return or_zeros(split.run_backward(saved, cotangents, scalars)[: len(flat)], flat)

    return refilled(form, outputs, is_output), pullback


@Jitted
def copied(x: Expr) -> Expr:
    return x


@Jitted
def typed_like(cotangent: Any, output: Expr) -> Any:
    return ops.astype(cotangent, output.dtype)


def checkpoint(fn: Function) -> Jitted:
    """`fn`, whose backward pass keeps only its arguments, and makes its other values again."""
    if not callable(fn):
        raise Error(f"checkpoint: it takes a function, not {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        results = []

        def traced(arrays: list[Expr]) -> list[Any]:
            given, named = refilled((args, kwargs), arrays)
            results.append(fn(*given, **named))
            return leaves(results[0])

        values = _core.checkpoint(traced, leaves((args, kwargs)))
        return refilled(results[0], values)

    return Jitted(call)


class CustomVjp(Jitted):
    """What `custom_vjp` returns."""

    rules: list[Function]

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """`fwd(*args)` gives the result and any residuals. `bwd(residuals, cotangent)` gives a
        tuple with a gradient, or None, for each argument.
        """
        self.rules[:] = fwd, bwd


def custom_vjp(fn: Function, nondiff_argnums: Sequence[int] = ()) -> CustomVjp:
    """`fn`, with the gradient rule that `defvjp` gives it.

    The arguments `nondiff_argnums` get no gradient, and `bwd` takes them first.
    """
    rules: list[Function] = []
    token = object()

    @functools.wraps(fn, updated=())
    def call(*args: Any) -> Any:
        if not rules:
            raise Error("custom_vjp: call defvjp(fwd, bwd) before the function")
        outer = rules_being_traced.get()
        fwd, bwd = rules if outer.count(token) < MAX_ORDER else (lambda *a: (fn(*a), None), None)
        reset = rules_being_traced.set((*outer, token))
        try:
            return apply_custom_rule(fwd, bwd, args, nondiff_argnums)
        finally:
            rules_being_traced.reset(reset)

    custom = CustomVjp(call)
    custom.rules = rules
    return custom


def apply_custom_rule(
    fwd: Function, bwd: Function | None, args: tuple[Any, ...], nondiff_argnums: Sequence[int]
) -> Any:
    if not all(-len(args) <= i < len(args) for i in nondiff_argnums):
        raise Error(f"custom_vjp: nondiff_argnums={nondiff_argnums}, for {len(args)} arguments")
    nondiff_argnums = [i % len(args) for i in nondiff_argnums]
    fixed = [args[i] for i in nondiff_argnums]
    primals = tuple(x for i, x in enumerate(args) if i not in nondiff_argnums)
    forms: list[Any] = []

    def forward(variables: list[Expr]) -> tuple[list[Any], list[Any]]:
        others = iter(refilled(primals, variables))
        given = (
            _core.map_leaves(constant, x) if i in nondiff_argnums else next(others)
            for i, x in enumerate(args)
        )
        pair = fwd(*given)
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise Error("custom_vjp: fwd must return a pair: the result and the residuals")
        forms.extend(pair)
        return leaves(pair[0]), leaves(pair[1])

    def constant(leaf: Any) -> Any:
        return ops.stop_gradient(leaf) if is_value(leaf) else leaf

    def backward(residuals: list[Expr], cotangents: list[Expr]) -> list[Any]:
        assert bwd
        found = bwd(*fixed, refilled(forms[1], residuals), refilled(forms[0], cotangents))
        return or_zeros(matched(primals, found, "custom_vjp: what bwd returns"), leaves(primals))

    values = _core.custom_vjp(forward, bwd and backward, leaves(primals))
    return refilled(forms[0], values)
