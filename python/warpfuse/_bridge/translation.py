"""A jitted call inside torch.compile: one `warpfuse::call` in Dynamo's graph.

Dynamo runs `translate` as it reads the call. The function is traced on a snapshot of what it can
reach. The tensors that it uses, captured ones included, become the operator's inputs, and guards
keep the rest from going stale.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import eval_frame, exc, source, types, variables
from torch._dynamo.comptime import comptime as comptime

from .. import _core
from .._captures import Captures, roots_in
from .._code import is_standard, names_in, package_of
from .._core import Error
from .._gradients import is_output, leaves, matched, refilled
from .._jit import Jitted, options_in_force
from .._runs import Runs
from .._state import own_attributes
from .._walk import Guard
from .operators import Trace, lengths_of, operator_for, register, shapes_of
from .tracers import Tracer, stand_in
from .values import Build, Recipe, Snapshot, apply


def skip_frame(function: Any, offers_frame: bool = False) -> None:
    """Has Dynamo compile a function only as a part of its callers. All jitted functions share it,
    so it would soon use up its recompilations.
    """
    skip = inside = types.FrameAction.SKIP
    if offers_frame and hasattr(eval_frame, "set_fullgraph_compiled_frame_count"):
        inside = types.FrameAction.DEFAULT
    # Dynamo may be compiling this very code now, and would then overwrite its strategy.
    function.__code__ = function.__code__.replace()
    eval_frame.set_code_exec_strategy(function.__code__, types.FrameExecStrategy(skip, inside))


def at_compile_time(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """For `comptime`. If the hook fails, the graph breaks, and the code runs outside it."""
    restart = exc.RestartAnalysis

    def run(context: Any) -> None:
        try:
            hook(context._i_will_not_complain_if_bc_breaks_InstructionTranslator())
        except restart:
            raise
        except Exception as error:
            context.graph_break(f"a Warpfuse call cannot join the graph: {error!r}")

    return run


def option_blocks(tx: Any) -> list[dict[str, bool]]:
    """The `with options(...)` blocks of the compiled code that are open."""
    blocks: list[dict[str, bool]] = vars(tx.output).setdefault("warpfuse_options", [])
    return blocks


@at_compile_time
def enter_options(tx: Any) -> None:
    given = {name: tx.symbolic_locals[name].as_python_constant() for name in options_in_force()}
    option_blocks(tx).append({name: bool(on) for name, on in given.items() if on is not None})


@at_compile_time
def leave_options(tx: Any) -> None:
    option_blocks(tx).pop()


@at_compile_time
def translate(tx: Any) -> None:
    given = tx.symbolic_locals
    result = Translation(tx, given["function"], given["args"], given["kwargs"]).emit()
    given["results"].call_method(tx, "append", [result], {})


def captures_of(copies: Any, runs: Runs | None = None) -> Captures:
    function, args, kwargs, _ = copies
    function = function.__wrapped__ if isinstance(function, Jitted) else function
    return Captures(function, list(roots_in((args, kwargs))), lambda array: array, runs)


def names_in_runs(runs: Runs) -> set[str]:
    """Without those of PyTorch's code, for which a snapshot provides anyway."""
    names: set[str] = set()
    for key, (code, namespace) in runs.code.items():
        module = namespace.get("__name__")
        if package_of(module) != "torch" and (key in runs.reflected or not is_standard(module)):
            names |= names_in(code).attributes
    return names


def fake_of(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


class Translation:
    def __init__(self, tx: Any, function: Any, args: Any, kwargs: Any) -> None:
        self.tx, function = tx, function.realize()
        real = getattr(function, "value", None)
        floats = not getattr(real, "_constant_floats", False)
        self.name = getattr(real, "__name__", "function")
        self.apply = functools.partial(apply, tx)

        # What is copied decides which code is reached, and that code names what to copy.
        names, pinned, whole = set[str](), set[int](), set[int]()
        while True:
            self.snapshot = Snapshot(tx, names, pinned, whole)
            recipe = self.read(function, args, kwargs, floats)
            self.tracer = Tracer(
                recipe,
                *(list(map(fake_of, x)) for x in (self.snapshot.tensors, self.snapshot.integers)),
            )
            self.build = self.tracer.build()
            self.copies = recipe(self.build)
            captures = captures_of(self.copies)
            # A copy would not be identical to the original that a global leads to.
            met_twice = captures.found.keys() & self.snapshot.copied.keys()
            if captures.names <= names and met_twice <= pinned:
                runs, failure = Runs(), None
                try:
                    arrays = self.first_trace(runs)
                except Exception as error:  # it may have missed an attribute that was not copied
                    failure = error
                traced = captures_of(self.copies, runs)
                read_whole = {
                    key for key, made in self.build.made.items() if id(made) in traced.whole
                }
                if names_in_runs(runs) <= names and read_whole <= whole:
                    break
                names, whole = names | names_in_runs(runs), whole | read_whole
            names, pinned = names | captures.names, pinned | met_twice
        if failure:
            raise failure
        self.refuse_unseen_assignments(traced)
        self.snapshot.guard_unseen(traced)
        self.captured = self.guards(captures, traced)
        for array in arrays:
            if not any(array is tensor for tensor in self.build.tensors):
                self.add_uncopied(array)

    def read(self, function: Any, args: Any, kwargs: Any, floats: bool) -> Recipe:
        of = self.snapshot.of
        parts = of(function), of(args, floats), of(kwargs, floats)

        def recipe(build: Build) -> tuple[Any, ...]:
            function, args, kwargs = (part(build) for part in parts)
            out = kwargs.pop("out", None)
            return function, args, kwargs, out

        return recipe

    def first_trace(self, runs: Runs) -> list[Any]:
        """Returns the arrays that it uses."""
        self.tensors = list(self.snapshot.tensors)
        arguments = leaves(self.copies[1:3])
        kind = self.fake(arguments[0]).device.type if arguments else "meta"
        if kind != "meta" and torch.is_autocast_enabled(kind):
            self.tracer.autocast = torch.get_autocast_dtype(kind)
        return self.tracer.bind(self.copies, runs)[1]

    def guards(self, before: Captures, after: Captures) -> list[Guard]:
        """Copies never change. They are new in each build, so their guards drop out here."""
        other = captures_of(self.tracer.recipe(self.tracer.build()))
        of_copies = before.guards.keys() - other.guards.keys()
        copied = {id(own_attributes(made)) for made in self.build.made.values()}
        return [
            guard
            for key, guard in after.guards.items()
            if key not in of_copies and id(guard.holder) not in copied
        ]

    def variable(self, stand_in: Any) -> Any:
        places = {id(tensor): i for i, tensor in enumerate(self.build.tensors)}
        return self.tensors[places[id(stand_in)]]

    def fake(self, stand_in: Any) -> Any:
        return fake_of(self.variable(stand_in))

    def refuse_unseen_assignments(self, captures: Captures) -> None:
        """Dynamo only records assignments, so what was not copied still has its old values."""
        effects = self.tx.output.side_effects
        names = {guard.key for guard in captures.guards.values()} | captures.names
        for key, variable in effects.id_to_variable.items():
            is_global = isinstance(
                variable, (variables.NewGlobalVariable, variables.PythonModuleVariable)
            )
            if (is_global or key in captures.found) and effects.is_modified(variable):
                assigned = effects.store_attr_mutations.get(variable, {})
                if not assigned or not names.isdisjoint(assigned):
                    raise Error(
                        f"the compiled code changes {', '.join(assigned) or 'a container'}, which "
                        "the function reaches through a global: pass it as an argument"
                    )

    def add_uncopied(self, array: Any) -> None:
        """A tensor that a global or a class leads to. A guard sees that it still does."""
        if not isinstance(array, torch.Tensor):
            raise Error(f"a compiled graph cannot pass on a {type(array).__name__}")
        name = self.tx.output.install_global_by_id("__warpfuse_captured", array)
        variable = variables.VariableTracker.build(self.tx, array, source.GlobalSource(name))
        variable = variable.realize()
        fake, tracer = fake_of(variable), self.tracer
        tracer.places[id(array)] = len(self.tensors)
        tracer.shapes.append(tuple(map(int, fake.shape)))  # which makes them static
        tracer.dtypes.append(fake.dtype)
        tracer.tracked.append(fake.requires_grad and torch.is_grad_enabled())
        self.tensors.append(variable)

    def emit(self) -> Any:
        first = self.tracer.trace()
        signature = first.signature
        inputs = [self.tensors[i] for i in signature.inputs]
        targets = self.targets(first)
        placed = [*inputs, *(target for target in targets if target is not None)]
        for tensor in placed:
            is_plain = tensor.python_type() in (torch.Tensor, torch.nn.Parameter, torch.nn.Buffer)
            if not is_plain or type(tensor) is not variables.TensorVariable:
                raise Error(f"a compiled graph cannot pass on a {tensor.python_type().__name__}")
        devices = {fake_of(tensor).device for tensor in placed}
        if len(devices) != 1 or not (inputs or signature.draws):
            raise Error(f"a call's tensors must lie on one device, and these lie on {len(devices)}")
        if signature.draws:
            inputs.append(self.apply(torch.randint, 2**62, (), device=devices.pop()))

        fakes = list(map(fake_of, inputs))
        own_options = {name: on for block in option_blocks(self.tx) for name, on in block.items()}
        lengths = lengths_of(fakes, list(map(fake_of, self.snapshot.integers)))
        site = self.tracer.guarded_site(
            self.name, first, lengths, self.tx.output.shape_env, own_options, self.captured
        )
        # As tensors, floats stay run-time values in PyTorch's compilers too.
        one = functools.partial(self.apply, torch.ones, (), dtype=torch.float64, device="cpu")
        floats = [self.apply(torch.mul, one(), number) for number in self.snapshot.floats]
        handle = register(self.name, site)
        operator = operator_for("call", floats)
        outputs = self.apply(operator, inputs, floats, self.snapshot.integers, handle).items
        results = [
            output if target is None else self.write(target, output)
            for target, output in zip(targets, outputs, strict=False)
        ]
        return variables.VariableTracker.build(self.tx, refilled(first.form, results, is_output))

    def targets(self, trace: Trace) -> list[Any]:
        """The tensor that `out=` has for each output, or None."""
        ranks = [rank for rank, _ in trace.signature.outputs]
        shapes = shapes_of(trace.output_lengths, ranks)
        types = [getattr(torch, dtype) for _, dtype in trace.signature.outputs]
        results = refilled(trace.form, map(stand_in, shapes, types), is_output)
        targets = []
        for result, out in zip(
            leaves(results), matched(results, self.copies[3], "out="), strict=True
        ):
            if out is not None:
                if not _core.is_array(out) or (out.shape, out.dtype) != (
                    result.shape,
                    result.dtype,
                ):
                    raise Error(f"out= does not fit a result of {result.dtype}{list(result.shape)}")
                if trace.split or (self.fake(out).requires_grad and torch.is_grad_enabled()):
                    raise Error("out= cannot take part in autograd: call under torch.no_grad()")
            targets.append(None if out is None else self.variable(out))
        return targets

    def write(self, target: Any, output: Any) -> Any:
        # The comparison becomes a guard, so that `copy_` never broadcasts.
        if fake_of(target).shape != fake_of(output).shape:
            raise Error("out= does not fit the result")
        target.call_method(self.tx, "copy_", [output], {})
        return target
