"""Turns the values that Dynamo tracks into plain Python ones, which Warpfuse can trace.

A `Snapshot` reads a call's function and arguments through Dynamo. So it sees the assignments that
Dynamo has only recorded, and Dynamo guards it by value, which lets a model's layers share a graph.
The result is a recipe, which builds copies with stand-ins of any size in place of the tensors.

How Dynamo holds a value changes from release to release. So we go by the value's Python type, and
have Dynamo evaluate plain Python, such as `getattr`, to take it apart.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch._dynamo import exc, guards, source, variables

from .._code import is_library
from .._core import Error
from .._jit import Jitted
from .._state import Attribute, blank_instance, state_of, store
from .._walk import ATOMS, Walk

# With these, code can read attributes that it does not name.
REFLECTION = {
    "__dict__",
    "asdict",
    "astuple",
    "attrgetter",
    "getattr",
    "hasattr",
    "replace",
    "vars",
}
MODULE_STATE = {"_buffers", "_modules", "_parameters", "training"}
MODULE_HOOKS = vars(torch.nn.Module()).keys() - MODULE_STATE


class RunTimeFloat(float):
    place: int


class Build(NamedTuple):
    """One use of a recipe."""

    tensors: list[Any]
    integers: list[int]
    made: dict[int, Any]  # by the id of what each is a copy of


Recipe = Callable[[Build], Any]


def constant(value: object) -> Recipe:
    return lambda build: value


def apply(tx: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Has Dynamo evaluate a call, as if the compiled code made it."""
    wrap = functools.partial(variables.VariableTracker.build, tx)
    named = {name: wrap(value) for name, value in kwargs.items()}
    return wrap(function).call_function(tx, list(map(wrap, args)), named)


def is_collection(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "__match_args__")
    return is_named_tuple or kind in (tuple, list, set, frozenset, collections.deque, torch.Size)


def defaults_of(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def is_user_object(value: object) -> bool:
    """Whether its attributes are all that there is to it."""
    plain = isinstance(value, (torch.nn.Module, SimpleNamespace))
    if not plain and (type(value) is object or is_library(type(value).__module__)):
        return False
    return blank_instance(value, False) is not None


class Snapshot:
    def __init__(self, tx: Any, names: set[str], pinned: set[int], whole: set[int]) -> None:
        """Objects are copied with the attributes in `names`: with all if their ids are in `whole`,
        and not at all if those are `pinned`.
        """
        self.tx, self.names, self.pinned, self.whole = tx, names, pinned, whole
        # Dynamo's variables for what the graph passes at run time.
        self.tensors: list[Any] = []
        self.integers: list[Any] = []
        self.floats: list[Any] = []
        self.copied: dict[int, Recipe] = {}
        self.instances: list[Any] = []  # the variables of those that have a `__dict__`

    def of(self, variable: Any, run_time_floats: bool = False) -> Recipe:
        variable = variable.realize()
        if isinstance(variable, variables.TensorVariable):
            return self.tensor(variable)
        if isinstance(variable, variables.tensor.SymNodeVariable):
            return self.number(variable, run_time_floats)
        if isinstance(variable, variables.ConstantVariable):
            return constant(variable.value)
        kind = variable.python_type()
        if is_collection(kind):
            make = tuple if kind is torch.Size else getattr(kind, "_make", kind)
            items = [self.of(item, run_time_floats) for item in self.items(variable)]
            return lambda build: make([item(build) for item in items])
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            return self.dictionary(variable, run_time_floats)
        if kind in (slice, range):
            return self.applied(kind, self.parts(variable, "start", "stop", "step"))
        if kind is MethodType:
            return self.applied(kind, self.parts(variable, "__func__", "__self__"))
        if kind is functools.partial:
            parts = self.parts(variable, "func", "args", "keywords")
            return self.applied(lambda f, args, named: functools.partial(f, *args, **named), parts)
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return self.new_function(variable)
        if isinstance(variable, variables.UserFunctionVariable):
            return self.function(variable)
        if isinstance(variable, variables.UserDefinedObjectVariable):
            return self.instance(variable)
        if variable.is_python_constant():
            return self.itself(variable, variable.as_python_constant())
        raise Error(f"a {kind.__name__} cannot reach a jitted function here")

    def items(self, variable: Any) -> list[Any]:
        return list(apply(self.tx, list, variable).items)

    def parts(self, variable: Any, *names: str) -> list[Any]:
        return [apply(self.tx, getattr, variable, name) for name in names]

    def guard(self, variable: Any, check: Any) -> None:
        guards.install_guard(variable.source.make_guard(check))

    def guard_length(self, variable: Any, name: str) -> None:
        origin = source.AttrSource(variable.source, name)
        guards.install_guard(origin.make_guard(guards.GuardBuilder.SEQUENCE_LENGTH))

    def guard_absent(self, variable: Any, names: Iterable[str]) -> None:
        for name in filter(str.isidentifier, names):
            check = guards.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT
            self.guard(variable, functools.partial(check, attr=name))

    def guard_unseen(self, walk: Walk) -> None:
        """What the trace read of the instances without Dynamo. Others may share the graph."""
        for variable in self.instances:
            own = vars(variable.value)
            self.guard_absent(variable, walk.optional_names - own.keys())
            if id(variable.value) in self.whole:
                self.guard_length(variable, "__dict__")
            for name in MODULE_HOOKS & own.keys():
                if isinstance(own[name], dict) and id(own[name]) in walk.found:
                    if own[name]:
                        self.guard(variable, guards.GuardBuilder.ID_MATCH)
                    else:
                        self.guard_length(variable, name)

    def tensor(self, variable: Any) -> Recipe:
        place = len(self.tensors)
        self.tensors.append(variable)
        return lambda build: build.tensors[place]

    def number(self, variable: Any, run_time_floats: bool) -> Recipe:
        if variable.python_type() is int:
            place = len(self.integers)
            self.integers.append(variable)
            return lambda build: build.integers[place]
        if variable.python_type() is float and run_time_floats:
            stand_in = RunTimeFloat()
            stand_in.place = len(self.floats)
            self.floats.append(variable)
            return constant(stand_in)
        return constant(variable.evaluate_expr(self.tx.output))

    def applied(self, make: Callable[..., Any], args: list[Any]) -> Recipe:
        parts = list(map(self.of, args))
        return lambda build: make(*(part(build) for part in parts))

    def dictionary(self, variable: Any, run_time_floats: bool) -> Recipe:
        pairs = map(self.items, self.items(apply(self.tx, *self.parts(variable, "items"))))
        items = [(self.of(key), self.of(value, run_time_floats)) for key, value in pairs]
        kind = variable.python_type()
        factory = ["default_factory"] if kind is collections.defaultdict else []
        first = list(map(self.of, self.parts(variable, *factory)))
        return lambda build: kind(
            *(part(build) for part in first), {key(build): value(build) for key, value in items}
        )

    def itself(self, variable: Any, value: object) -> Recipe:
        """The very object. What it leads to is guarded as outside torch.compile."""
        if variable.source is None:
            return constant(value)
        self.guard(variable, guards.GuardBuilder.ID_MATCH)
        if not type(value).__weakrefoffset__:
            return constant(value)
        reference = weakref.ref(value)  # Dynamo drops the graph when the object dies
        return lambda build: reference()

    def copy(
        self, original: object, blank: Callable[[], Any], read: Callable[[], dict[Any, Recipe]]
    ) -> Recipe:
        """Made once however many ways lead to it, and before its parts, which may lead back."""
        key = id(original)
        parts: dict[Any, Recipe] = {}

        def recipe(build: Build) -> Any:
            if key not in build.made:
                build.made[key] = blank()
                for name, part in parts.items():
                    store(build.made[key], name, part(build))
            return build.made[key]

        if key not in self.copied:
            self.copied[key] = recipe
            parts.update(read())
        return self.copied[key]

    def copies(self, function: FunctionType) -> bool:
        """Whether the function may be one of many that share their code."""
        plain = all(isinstance(default, ATOMS) for default in defaults_of(function))
        has_state = function.__closure__ is not None or not plain
        return has_state and not vars(function) and id(function) not in self.pinned

    def function(self, variable: Any) -> Recipe:
        function, effects = variable.fn, self.tx.output.side_effects
        if not variable.source or not self.copies(function):
            if function.__closure__ or defaults_of(function) or vars(function):
                return self.itself(variable, function)
            return constant(function)  # Dynamo guards its code

        def contents(place: int, cell: CellType) -> Any:
            if cell in effects:
                return effects.load_cell(effects[cell])
            origin = source.GetItemSource(source.AttrSource(variable.source, "__closure__"), place)
            origin = source.AttrSource(origin, "cell_contents")
            return variables.VariableTracker.build(self.tx, cell.cell_contents, origin)

        cells = [
            self.cell(cell, functools.partial(contents, place, cell))
            for place, cell in enumerate(function.__closure__ or ())
        ]
        defaults = self.parts(variable, "__defaults__", "__kwdefaults__")
        recipe = self.closure(function.__code__, function.__globals__, cells, *defaults)
        self.copied[id(function)] = recipe
        return recipe

    def new_function(self, variable: Any) -> Recipe:
        """One that the compiled code defines."""
        load = self.tx.output.side_effects.load_cell
        closure = variable.closure.items if variable.closure else ()
        cells = [self.cell(cell, functools.partial(load, cell)) for cell in closure]
        code, namespace = variable.get_code(), variable.f_globals
        return self.closure(code, namespace, cells, variable.defaults, variable.kwdefaults)

    def cell(self, original: object, contents: Callable[[], Any]) -> Recipe:
        return self.copy(original, CellType, lambda: {0: self.of(contents())})

    def closure(self, code: Any, namespace: Any, cells: list[Recipe], *given: Any) -> Recipe:
        defaults, named = (constant(None) if part is None else self.of(part) for part in given)

        def recipe(build: Build) -> FunctionType:
            closure = tuple(cell(build) for cell in cells)
            function = FunctionType(code, namespace, None, defaults(build), closure)
            function.__kwdefaults__ = named(build)
            return function

        return recipe

    def instance(self, variable: Any) -> Recipe:
        value = variable.value
        if isinstance(value, Jitted):
            return self.jitted(variable)
        if id(value) not in self.pinned and is_user_object(value):
            empty = blank_instance(value, False)
            blank = functools.partial(blank_instance, empty, False)
            return self.copy(value, blank, lambda: self.attributes(variable))
        if variable.source is None:
            raise Error(f"a {type(value).__name__} that the compiled code makes cannot be copied")
        return self.itself(variable, value)

    def jitted(self, variable: Any) -> Recipe:
        value = variable.value
        in_class = isinstance(getattr(variable.source, "base", None), source.TypeDictSource)
        if in_class and value._become_method():  # it was put there later: see HiddenGet
            self.tx.speculation_log.clear()
            raise exc.RestartAnalysis(restart_reason="a jitted function is a method")
        if id(value) in self.pinned:
            return self.itself(variable, value)
        wrapped = self.of(*self.parts(variable, "__wrapped__"))
        if isinstance(value.__wrapped__, FunctionType) and not self.copies(value.__wrapped__):
            return constant(value)  # with the traces that it has
        kind, constant_floats = type(value), value._constant_floats
        return lambda build: kind(wrapped(build), constant_floats)

    def attributes(self, variable: Any) -> dict[Any, Recipe]:
        value = variable.value
        state = {key.name: item for key, item in state_of(value).items()}
        assigned = self.tx.output.side_effects.store_attr_mutations.get(variable, {})
        own = dict.fromkeys((*state, *assigned))
        reflects = not REFLECTION.isdisjoint(self.names)
        # PyTorch's own modules, such as a ParameterList, have code whose names nobody collects.
        bases = (kind for kind in type(value).__mro__ if kind is not torch.nn.Module)
        reads_all = reflects or any(kind.__module__.startswith("torch.") for kind in bases)
        reads_all |= id(value) in self.whole
        parts = {}
        for name in own:
            if isinstance(assigned.get(name), variables.DeletedVariable):
                continue
            if name in MODULE_HOOKS and name in state:
                parts[Attribute(name)] = constant(state[name])
            elif reads_all or name in self.names or name in MODULE_STATE:
                parts[Attribute(name)] = self.of(*self.parts(variable, name))
        # Another instance may have an attribute that this one lacks, or takes from its class.
        if variable.source and hasattr(value, "__dict__"):
            self.instances.append(variable)
            absent = self.names - own.keys()
            self.guard_absent(variable, (n for n in absent if reflects or hasattr(type(value), n)))
        return parts
