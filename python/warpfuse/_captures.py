"""What a function reads from outside its arguments, and how that is kept from going stale.

Before a trace, `Captures` walks from the function to everything that its code can name: globals,
closure variables, defaults, items, attributes and other functions. It runs none of that code.
Each step becomes a guard, which every later call checks. The arrays that it finds become inputs:
the function is traced on copies of whatever leads to them, with an Expr in place of each array, so
that `1 + weight` is traced too, and not computed once by the array's own library.
"""

import copy
import dataclasses
import dis
import functools
import inspect
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from . import _core
from ._core import Error, Expr

ITEM, ATTRIBUTE, LENGTH, MEMBER = range(4)
MISSING: Any = NotImplemented


class Guard(NamedTuple):
    """`holder[key]`, `holder.key`, `len(holder)` or `key in holder` must still be `expected`."""

    kind: int
    holder: object
    key: Hashable
    expected: object


@dataclasses.dataclass(frozen=True)
class Attribute:
    """A key that no item has."""

    name: str
    inherited: bool = False  # from the object's class


# The state of these packages is not the user's to change.
LIBRARIES = {"cupy", "jax", "ml_dtypes", "numpy", "torch", "warpfuse", *sys.stdlib_module_names}
INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# Attributes that Python and torch.nn.Module read with no name in the user's code.
IMPLICIT_NAMES = {"__call__", "__getattr__", "__getitem__", "__iter__", "__wrapped__"}
IMPLICIT_NAMES |= {"forward", "_buffers", "_modules", "_parameters"}
ATOMS = (str, bytes, int, float, type(None), Expr, _core.DType)
CONTAINERS = (tuple, list, dict, set)
# Objects that only hold others, in attributes that never change.
WRAPPERS = [
    (MethodType, ("__func__", "__self__")),
    (functools.partial, ("func", "args", "keywords")),
    (staticmethod, ("__func__",)),
    (classmethod, ("__func__",)),
    (property, ("fget",)),
    (_core.Function, ("__wrapped__",)),
]
HEAP_TYPE = 1 << 9  # the flag of a class that was written in Python


@functools.cache
def is_library(module_name: object) -> bool:
    """Whether the walk stays out of this module's code, which could lead anywhere."""
    if module_name == "builtins":  # as classes made by exec() claim
        return False
    if str(module_name).partition(".")[0] in LIBRARIES:
        return True
    namespace = getattr(sys.modules.get(str(module_name)), "__dict__", {})
    installed = not INSTALL_FOLDERS.isdisjoint(str(namespace.get("__file__")).split(os.sep))
    warpfuse = sys.modules["warpfuse"]
    return installed and not any(
        value is warpfuse or issubclass(type(value), _core.Function)
        for value in list(namespace.values())
    )


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str], frozenset[str]]:
    """The globals that the code reads, the names that it may use as attributes, and those of them
    that it may ask for with getattr or hasattr.
    """
    loads = (op for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    variables = {op.argval for op in loads}
    strings = {c for c in code.co_consts if isinstance(c, str)}
    attributes = {*code.co_names, *strings}
    optional = strings if variables & {"getattr", "hasattr"} else set()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_variables, inner_attributes, inner_optional = names_in(constant)
            variables |= inner_variables
            attributes |= inner_attributes
            optional |= inner_optional
    return frozenset(variables), frozenset(attributes), frozenset(optional)


def own_attributes(value: object) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


def slots_of(kind: type) -> list[str]:
    members = (item for c in kind.__mro__ if "__slots__" in vars(c) for item in vars(c).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def blank_instance(value: object, subclass: bool) -> Any:
    """An object of the same class with no attributes, or None if it has more state than those."""
    kind = type(value)
    base: Any = next(c for c in kind.__mro__ if not c.__flags__ & HEAP_TYPE)
    if base not in (object, SimpleNamespace, ModuleType):
        return None
    try:
        if subclass or hasattr(kind, "__del__"):
            # No metaclass hears of the subclass, and a copy releases nothing when it dies.
            hooks = dict.fromkeys(("__init_subclass__", "__del__"), lambda _: None)
            quiet = type("Quiet", (), {"__slots__": (), **hooks})
            kind = type.__new__(type(kind), kind.__name__, (quiet, kind), {"__slots__": ()})
        blank = base.__new__(kind)
    except TypeError:  # an extension type
        return None
    if base is ModuleType:
        base.__init__(blank, "")
    return blank


def state_of(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, CellType):
        return {0: holder.cell_contents}
    if isinstance(holder, (list, dict)):
        return dict(enumerate(holder) if isinstance(holder, list) else holder)
    slots = {n: getattr(holder, n) for n in slots_of(type(holder)) if hasattr(holder, n)}
    attributes = (own_attributes(holder) or {}) | slots
    return {Attribute(name): item for name, item in attributes.items()}


def store(holder: Any, key: Any, item: object) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = item
    elif not isinstance(key, Attribute):
        if isinstance(holder, list):
            holder[key : key + 1] = [item]
        else:
            holder[key] = item
    elif key.inherited:  # the holder has a subclass of its own
        type.__setattr__(type(holder), key.name, item)
    elif key.name in slots_of(type(holder)):
        object.__setattr__(holder, key.name, item)
    else:
        vars(holder)[key.name] = item


class Captures:
    def __init__(
        self, function: object, arguments: list[object], capture: Callable[[Any], Any]
    ) -> None:
        """`capture` gives what stands in for an array."""
        self.function = function
        self.capture = capture
        self.argument_ids = set(map(id, arguments))
        self.guards: dict[tuple[int, int, Hashable], Guard] = {}
        self.names = set(IMPLICIT_NAMES)
        self.optional_names: set[str] = set()  # those that getattr or hasattr may ask for
        # All by id. `found` keeps the objects alive, so the ids stay theirs.
        self.found: dict[int, object] = {}
        self.children: dict[int, dict[Any, object]] = {}
        self.parents: dict[int, list[int]] = {}
        self.stand_ins: dict[int, Any] = {}
        self.copied: list[tuple[Any, Any, dict[Any, Any]]] = []  # original, copy, its first state
        self.uncopied: list[Any] = []  # what the function reaches with its real arrays inside
        self.overridden: list[Any] = []  # more of that, if any code calls super()

        self.pending = [function, *arguments]
        self.instances: list[object] = []
        searched, old_names = 0, set[str]()
        while self.pending:
            while self.pending:
                self.visit(self.pending.pop())
            # A function found later may name more attributes of an object found earlier.
            new_names = self.names - old_names
            for position in range(0 if new_names else searched, len(self.instances)):
                names = new_names if position < searched else self.names
                self.search(self.instances[position], names)
            searched, old_names = len(self.instances), set(self.names)
        for own in map(own_attributes, self.instances):
            for name in () if own is None else self.optional_names - own.keys():
                self.guard(ITEM, own, name, MISSING)

        self.leads_to_array = set(self.stand_ins)
        frontier = list(self.stand_ins)
        while frontier:
            parents = set(self.parents.get(frontier.pop(), ())) - self.leads_to_array
            self.leads_to_array |= parents
            frontier += parents

    # The walk.

    def link(self, parent: object, key: object, child: object) -> None:
        if child is not MISSING and not isinstance(child, ATOMS):
            self.children.setdefault(id(parent), {})[key] = child
            self.parents.setdefault(id(child), []).append(id(parent))
            self.pending.append(child)

    def guard(self, kind: int, holder: object, key: Hashable, expected: object) -> None:
        self.guards[kind, id(holder), key] = Guard(kind, holder, key, expected)

    def visit(self, value: Any) -> None:
        if id(value) in self.found or isinstance(value, ATOMS):
            return
        self.found[id(value)] = value
        if _core.is_array(value):
            self.stand_ins[id(value)] = self.capture(value)
        elif isinstance(value, FunctionType):
            self.visit_function(value)
        elif isinstance(value, CellType):
            try:
                contents = value.cell_contents
            except ValueError:  # not assigned yet
                contents = MISSING
            self.guard(ATTRIBUTE, value, "cell_contents", contents)
            self.link(value, "cell_contents", contents)
        elif isinstance(value, CONTAINERS):
            self.visit_container(value)
        elif parts := next((parts for kind, parts in WRAPPERS if isinstance(value, kind)), None):
            for name in parts:
                self.link(value, name, getattr(value, name))
        elif not (isinstance(value, ModuleType) and value.__name__.partition(".")[0] in LIBRARIES):
            self.instances.append(value)

    def visit_function(self, function: FunctionType) -> None:
        for name in ("__closure__", "__defaults__", "__kwdefaults__"):
            self.link(function, name, getattr(function, name))
        namespace = function.__globals__
        if function is not self.function and is_library(namespace.get("__name__")):
            return
        variables, attributes, optional = names_in(function.__code__)
        self.names |= attributes
        self.optional_names |= optional
        if id(function) not in self.argument_ids:  # or its guard would keep it alive
            self.guard(ATTRIBUTE, function, "__code__", function.__code__)
        if vars(function):
            self.instances.append(function)
        self.found[id(namespace)] = namespace  # only the named items matter
        self.link(function, "__globals__", namespace)
        for name in variables:
            self.guard(ITEM, namespace, name, namespace.get(name, MISSING))
            self.link(namespace, name, namespace.get(name))

    def visit_container(self, container: Any) -> None:
        mutable = not isinstance(container, tuple)
        if mutable:
            self.guard(LENGTH, container, None, len(container))
        if isinstance(container, set):
            for member in list(container):
                self.guard(MEMBER, container, member, True)
        else:
            items = dict.items(container) if isinstance(container, dict) else enumerate(container)
            for key, item in list(items):
                if mutable:
                    self.guard(ITEM, container, key, item)
                self.link(container, key, item)
        if type(container) not in CONTAINERS:
            self.instances.append(container)

    def search(self, value: Any, names: set[str]) -> None:
        """Follows the attributes with these names, in an object and in its classes."""
        is_class = isinstance(value, type)
        own = None if is_class else own_attributes(value)
        named = (own or {}).keys() & names
        replaceable = not isinstance(value, (type, FunctionType, tuple, set))

        def follow(key: Attribute, child: object, replace: bool = True) -> None:
            if replaceable and replace:
                self.link(value, key, child)
            else:
                self.pending.append(child)
                self.uncopied.append(child)

        for kind in (value if is_class else type(value)).__mro__:
            if not kind.__flags__ & HEAP_TYPE or is_library(kind.__module__):
                continue
            members = vars(kind)
            for name in members.keys() & names:
                member = members[name]
                if isinstance(member, MemberDescriptorType) and not is_class:
                    member = getattr(value, name, MISSING)
                    self.guard(ATTRIBUTE, value, name, member)
                    follow(Attribute(name), member)
                else:
                    self.guards[ITEM, id(kind), name] = Guard(ITEM, members, name, member)
                    named.add(name)  # the instance may come to hide it
                    if is_class or member is inspect.getattr_static(type(value), name, MISSING):
                        follow(Attribute(name, True), member, not isinstance(value, CONTAINERS))
                    else:
                        self.pending.append(member)
                        self.overridden.append(member)
        if own is None:
            return
        # The guards hold the attributes but not their owner, which so stays free to die.
        for name in named:
            self.guard(ITEM, own, name, own.get(name, MISSING))
            follow(Attribute(name), own.get(name))

    # The copies.

    def stand_in(self, value: Any) -> Any:
        """The value itself, unless it leads to an array."""
        if id(value) not in self.leads_to_array:
            return value
        if id(value) not in self.stand_ins:
            self.stand_ins[id(value)] = self.copy(value)
        return self.stand_ins[id(value)]

    def copy(self, value: Any) -> Any:
        def part(name: str) -> Any:
            return self.stand_in(getattr(value, name))

        if isinstance(value, FunctionType):
            parts = part("__globals__"), value.__name__, part("__defaults__"), part("__closure__")
            function = FunctionType(value.__code__, *parts)
            function.__kwdefaults__ = part("__kwdefaults__")
            vars(function).update(vars(value))
            return function
        if isinstance(value, MethodType):
            return MethodType(part("__func__"), part("__self__"))
        if isinstance(value, functools.partial):
            return type(value)(part("func"), *part("args"), **part("keywords"))
        if isinstance(value, _core.Function):
            return type(value)(part("__wrapped__"), False)
        if isinstance(value, (staticmethod, classmethod)):
            return type(value)(part("__func__"))
        if isinstance(value, property):
            return value.getter(part("fget"))
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))(map(self.stand_in, value))

        # The rest can be part of a cycle, so each is registered before it is filled.
        if isinstance(value, CellType):
            cell = self.stand_ins[id(value)] = CellType()
            cell.cell_contents = part("cell_contents")
            self.copied.append((value, cell, state_of(cell)))
            return cell
        children = self.children[id(value)].items()
        replaced = {key: child for key, child in children if id(child) in self.leads_to_array}
        if isinstance(value, (list, dict)):
            made = copy.copy(value)
        else:
            made = blank_instance(value, any(key.inherited for key in replaced))
            if made is None:
                self.uncopied.append(value)
                return value
            for key, item in state_of(value).items():
                store(made, key, item)
        self.stand_ins[id(value)] = made
        for key, child in replaced.items():
            store(made, key, self.stand_in(child))
        self.copied.append((value, made, state_of(made)))
        return made

    def write_back(self) -> None:
        """Repeats on the originals what the function assigned in the copies."""
        changes = [
            (original, key, item)
            for original, made, before in self.copied
            for key, item in state_of(made).items()
            if before.get(key, MISSING) is not item
        ]
        if any(isinstance(item, Expr) for _, _, item in changes):
            raise Error("the traced function stores an Expr in what it captures: return it instead")
        for original, key, item in changes:
            store(original, key, item)

    def check_uncopied(self) -> None:
        """The function could read a number from a real array, and that would be frozen."""
        seen = {key for key, made in self.stand_ins.items() if isinstance(made, FunctionType)}
        if "super" in self.names:
            self.uncopied += self.overridden
        while self.uncopied:
            value = self.uncopied.pop()
            if id(value) in seen or id(value) not in self.leads_to_array:
                continue
            seen.add(id(value))
            if _core.is_array(value):
                raise Error(
                    f"the traced function reaches a {type(value).__name__} through a class's name, "
                    "super() or an object that cannot be copied, so later calls could see a stale "
                    "copy: pass it as an argument, or hold it in an attribute of an instance"
                )
            children = dict(self.children[id(value)])
            if children.pop("__globals__", None):  # other functions name some of these
                children |= {n: value.__globals__.get(n) for n in names_in(value.__code__)[0]}
            self.uncopied += children.values()


def roots_in(nest: object) -> Iterator[object]:
    """The leaves, and the classes of the containers: a named tuple may have methods."""
    if not isinstance(nest, (tuple, list, dict)):
        yield nest
        return
    yield type(nest)
    for item in nest.values() if isinstance(nest, dict) else nest:
        yield from roots_in(item)


def trace(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, list[Guard]]:
    """Calls the function on Exprs. Returns its result, and the guards of what it could read."""
    captures = Captures(function, list(roots_in((args, kwargs))), _core.capture)
    args, kwargs = _core.map_leaves(captures.stand_in, (args, kwargs))
    function = captures.stand_in(function)
    captures.check_uncopied()
    result = function(*args, **kwargs)
    captures.write_back()
    return result, list(captures.guards.values())
