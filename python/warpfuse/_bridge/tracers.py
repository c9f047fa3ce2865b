"""Traces a call in a compiled graph at any size, and guards the graph against the others."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import guards, source

from .. import _captures, _core
from .._closures import TakesFunctions, take_apart
from .._core import Error
from .._gradients import leaves
from .._jit import Jitted, options_in_force
from .._runs import Runs
from .._split import Split
from .._walk import Guard
from .operators import MAX_TRACES, Signature, Site, Trace, shapes_of
from .shapes import Sample, Sizes, fit, probe
from .values import Build, Recipe, RunTimeFloat


def hint(length: Any) -> int:
    value = length.node.hint if isinstance(length, torch.SymInt) else length
    if value is None:
        raise Error("a length depends on the values in a tensor, and Warpfuse traces concrete ones")
    return int(value)


class Binder(Jitted):
    """Its `_bind` takes the positional and the keyword arguments, as two."""

    runs: Runs | None = None

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return _captures.trace(self.__wrapped__, args[0], args[1], self.runs)


def binder_of(function: Any, runs: Runs | None) -> Binder:
    """Calls of one function share its traces, and so their plans. `runs` needs a new trace."""
    is_jitted = isinstance(function, Jitted)
    new = Binder(function.__wrapped__, function._constant_floats) if is_jitted else Binder(function)
    new.runs = runs
    return vars(function).setdefault("_binder", new) if is_jitted and runs is None else new


def stand_in(shape: tuple[int, ...], dtype: Any) -> Any:
    return torch.empty((), dtype=dtype, device="cpu").expand(shape)


class Tracer:
    """Traces a snapshot at any size. It outlives the compilation, and holds no tensors."""

    def __init__(self, recipe: Recipe, fakes: list[Any], integers: list[Any]) -> None:
        self.recipe = recipe
        self.autocast: Any = None  # its type, where it is on
        self.grad_enabled = torch.is_grad_enabled()
        self.shapes = [tuple(map(hint, fake.shape)) for fake in fakes]
        self.dtypes = [fake.dtype for fake in fakes]
        self.integers = list(map(hint, integers))
        self.tracked = [fake.requires_grad and self.grad_enabled for fake in fakes]
        self.places: dict[int, int] = {}  # of the tensors that were not copied, by their ids

    def build(self, inputs: tuple[int, ...] = (), lengths: tuple[int, ...] | None = None) -> Build:
        """At first, with the sizes that are being compiled."""
        shapes, integers = dict(enumerate(self.shapes)), self.integers
        if lengths is not None:
            ranks = [len(self.shapes[i]) for i in inputs]
            shapes.update(zip(inputs, shapes_of(lengths, ranks), strict=True))
            integers = list(lengths[len(lengths) - len(integers) :])
        return Build(list(map(stand_in, shapes.values(), self.dtypes)), integers, {})

    def bind(self, copies: Any, runs: Runs | None = None) -> tuple[Any, list[Any], list[Any], Any]:
        function, args, kwargs, _ = copies
        if isinstance(function, TakesFunctions):
            args = tuple(map(take_apart, args))
            kwargs = {name: take_apart(value) for name, value in kwargs.items()}
        # A later size is traced wherever a guard runs, so in other modes than the call's.
        with torch.autocast("cpu", enabled=False), torch.set_grad_enabled(self.grad_enabled):
            if self.autocast is not None:  # stand-ins lie on the CPU, so a trace sees its autocast
                torch.set_autocast_enabled("cpu", True)
                torch.set_autocast_dtype("cpu", self.autocast)
            program, arrays, scalars, form = binder_of(function, runs)._bind(args, kwargs)
        floats = leaves((args, kwargs), lambda leaf: isinstance(leaf, float)) if scalars else []
        constants = [x.place if isinstance(x, RunTimeFloat) else float(x) for x in floats]
        return program, arrays, constants, form

    def trace(self, inputs: tuple[int, ...] = (), lengths: tuple[int, ...] | None = None) -> Trace:
        build = self.build(inputs, lengths)
        program, arrays, constants, form = self.bind(self.recipe(build))
        places = self.places | {id(tensor): i for i, tensor in enumerate(build.tensors)}
        if not all(id(array) in places for array in arrays):
            raise Error("the function uses an array that a compiled graph cannot pass to it")
        used = tuple(places[id(array)] for array in arrays)
        wanted, draws = [self.tracked[i] for i in used], program.draws
        if draws:
            program, wanted = program.seeded, [*wanted, False]
        split, training = None, list[Any]()
        if any(wanted) and any("float" in spec.dtype.name for spec in program.outputs):
            split = Split.of(program, wanted)
            program = split.forward
            backward, reached = split.backward(tuple(split.halves.differentiable))
            gradients = zip(reached, (spec.dtype.name for spec in backward.outputs), strict=True)
            training = [tuple(split.constant_outputs), tuple(split.saved), tuple(gradients)]
        outputs = tuple((len(spec.shape), spec.dtype.name) for spec in program.outputs)
        signature = Signature(used, repr(form), outputs, draws, tuple(wanted), *training)
        output_lengths = [length for spec in program.outputs for length in spec.shape]
        return Trace(signature, output_lengths, form, program, split, constants)

    def guarded_site(
        self,
        name: str,
        first: Trace,
        lengths: Sequence[Any],
        shape_env: Any,
        own_options: dict[str, bool],
        captured: list[Guard],
    ) -> Site:
        """The graph that is being compiled then serves only sizes that trace as `first` does."""
        expressions = [
            length.node.expr if isinstance(length, torch.SymInt) else length for length in lengths
        ]
        symbols = sorted({s for n in expressions for s in getattr(n, "free_symbols", ())}, key=str)
        sizes = {symbol: int(shape_env.backed_var_to_val[symbol]) for symbol in symbols}
        make_trace = functools.partial(self.trace, first.signature.inputs)

        def lengths_at(sizes: Sizes) -> tuple[int, ...]:
            return tuple(n if isinstance(n, int) else int(n.xreplace(sizes)) for n in expressions)

        def sample_at(sizes: Sizes) -> Sample | None:
            with contextlib.suppress(Exception):  # the function may refuse a size in any way
                lengths = lengths_at(sizes)
                trace = make_trace(lengths)
                if trace.signature.outputs == first.signature.outputs:
                    return lengths, trace.output_lengths
            return None

        samples = [(lengths_at(sizes), first.output_lengths), *probe(sizes, sample_at)]
        outer = options_in_force()
        options = outer | own_options
        ranks = [len(self.shapes[i]) for i in first.signature.inputs] + [0] * first.signature.draws
        site = Site(first.signature, fit(samples), ranks, options, options != outer, make_trace)

        @functools.lru_cache(MAX_TRACES)
        def fits(*values: int) -> bool:
            with contextlib.suppress(Exception):  # compiling again reports it
                return bool(site.trace(lengths_at(dict(zip(symbols, values, strict=True)))))
            return False

        def is_fresh(*values: int) -> bool:
            return options_in_force() == outer and all(map(_core.holds, captured)) and fits(*values)

        values = ", ".join(shape_env.var_to_sources[symbol][0].name for symbol in symbols)
        reason = f"{name}: a captured value, an option or the form of a result has changed"

        # Dynamo calls `warpfuse_guard` when it is too late for a graph break, so look these up now.
        add_guard = guards.GuardBuilder.add_python_lambda_leaf_guard_to_root
        scope = {**guards._get_closure_vars(), "is_fresh": is_fresh}

        def warpfuse_guard(builder: Any, guard: Any) -> None:
            # What the later traces have changed, such as a counter, is a side effect and no input.
            captured[:] = filter(_core.holds, captured)
            add_guard(builder, [f"is_fresh({values})"], [reason], scope)

        guards.install_guard(source.GlobalStateSource().make_guard(warpfuse_guard))
        return site
