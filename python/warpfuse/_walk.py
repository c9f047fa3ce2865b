"""Finds what a function can read from outside its arguments.

The walk goes from the function to everything that code can name: globals, closure variables,
defaults, items, attributes and other functions. Each step becomes a guard, which every later call
checks. Before a trace it knows only the code that the user's own names lead to. After it, it also
knows all the code that ran.
"""

import builtins
import contextlib
import contextvars
import functools
import inspect
import operator
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from . import _core
from ._code import (
    LIBRARIES,
    imported_by,
    is_library,
    is_standard,
    names_in,
    package_of,
    strings_in,
    with_nested,
)
from ._core import Error, Expr
from ._runs import IGNORED_PACKAGES, Runs, is_library_module
from ._state import (
    HEAP_TYPE,
    Attribute,
    buffer_size,
    bytes_of,
    held_in_c,
    is_dead,
    is_native_getter,
    own_attributes,
    referent,
    slots_of,
    state_of,
)  # fmt: skip

ITEM, ATTRIBUTE, LENGTH, MEMBERS, CALL, INSTANCE = range(6)
MISSING: Any = NotImplemented
MAX_BYTES = 1 << 16  # of an object that every call compares whole


class Guard(NamedTuple):
    """By its kind, `holder[key]`, `holder.key`, `len(holder)`, `tuple(holder)` or `key(holder)`
    must still be `expected`. The items of a class are its members. An INSTANCE must still have the
    class `key`, and the `__dict__` that is `expected`.
    """

    kind: int
    holder: object
    key: Any
    expected: object


# Attributes that Python and torch.nn.Module read with no name in the user's code.
IMPLICIT_NAMES = {"__call__", "__getattr__", "__getitem__", "__iter__", "__wrapped__"}
IMPLICIT_NAMES |= {"forward", "_buffers", "_modules", "_parameters"}
ATOMS = (str, bytes, int, float, type(None), Expr, _core.DType)
CONTAINERS = (tuple, list, deque, dict, set)
WEAK_REFERENCES: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes)
# Objects that only hold others, in attributes that never change.
WRAPPERS = [
    (MethodType, ("__func__", "__self__")),
    (functools.partial, ("func", "args", "keywords")),
    (staticmethod, ("__func__",)),
    (classmethod, ("__func__",)),
    (property, ("fget",)),
    (_core.Function, ("__wrapped__",)),
]


def is_atom(value: object) -> bool:
    """A subclass of the user's, such as an IntEnum, may have attributes."""
    return value is MISSING or (issubclass(type(value), ATOMS) and not is_users(type(value)))


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_users(kind: type) -> bool:
    return bool(kind.__flags__ & HEAP_TYPE) and not is_library(kind.__module__)


def in_this_thread(name: str, local: threading.local) -> object:
    return vars(local).get(name, MISSING)


class Walk:
    def __init__(
        self,
        function: object,
        arguments: list[object],
        capture: Callable[[Any], Any],
        runs: Runs | None = None,
    ) -> None:
        """`capture` gives what stands in for an array."""
        self.function = function
        self.capture = capture
        self.runs = runs or Runs()
        self.guards: dict[tuple[int, int, Hashable], Guard] = {}
        self.names = set(IMPLICIT_NAMES)
        self.library_names: set[str] = (
            set()
        )  # these lead to no method of the user's that did not run
        self.optional_names: set[str] = set()  # those whose absence some code may survive
        self.calls_super = False
        # All by id. `found` keeps the objects alive, so the ids stay theirs.
        self.found: dict[int, object] = {}
        self.children: dict[int, dict[Any, object]] = {}
        self.parents: dict[int, list[int]] = {}
        self.stand_ins: dict[int, Any] = {}
        self.entries: set[int] = set()  # the code that calling what was found would run
        self.followed: set[tuple[int, int]] = set()  # code, with its globals
        self.uncopied: list[Any] = []  # what the function reaches with its real arrays inside
        self.overridden: list[Any] = []  # more of that, if any code calls super()
        self.hidden: list[Any] = []  # more of that, by ways that no copy could take
        self.weak: set[int] = set()  # what no guard may keep alive

        self.ran = {id(code) for code, _ in self.runs.code.values()}
        self.whole = self.reflected_objects()
        for code, namespace in self.runs.code.values():
            if is_library(namespace.get("__name__")):
                self.library_names |= names_in(code).attributes
                self.optional_names |= names_in(code).optional
            else:
                self.add_names(code)
        self.pending = [function, *arguments]
        self.instances: list[object] = []
        self.searched, self.searched_names = 0, set[str]()
        self.walk()
        self.add_runs()
        self.walk()
        self.add_compared()
        self.walk()
        for value in self.instances:
            if is_users(type(value)) or not isinstance(value, CONTAINERS):
                self.guard_absent(value)
            self.guard_instance(value)

        self.leads_to_array = set(self.stand_ins)
        frontier = list(self.stand_ins)
        while frontier:
            parents = set(self.parents.get(frontier.pop(), ())) - self.leads_to_array
            self.leads_to_array |= parents
            frontier += parents
        self.uncopied += [a for a in self.arrays_in(self.hidden, set()) if not self.guard_bytes(a)]

    def walk(self) -> None:
        while self.pending or self.names != self.searched_names:
            while self.pending:
                self.visit(self.pending.pop())
            # A function found later may name more attributes of an object found earlier.
            new_names = self.names - self.searched_names
            for value in self.instances[: self.searched] if new_names else ():
                self.search(value, new_names)
            for value in self.instances[self.searched :]:
                self.search(value, self.names)
                self.search(value, self.unnamed_attributes(value))
            self.searched, self.searched_names = len(self.instances), set(self.names)

    def add_runs(self) -> None:
        """What the code that ran could read, where the walk from the function has not come."""
        for key, (code, namespace) in self.runs.code.items():
            module = namespace.get("__name__")
            if key in self.followed or is_standard(module):
                continue
            for name in names_in(code).variables:
                value = namespace.get(name, MISSING)
                is_data = not (value is MISSING or callable(value) or isinstance(value, ModuleType))
                if is_data or not is_library(module):
                    self.guard(ITEM, namespace, name, value)
                    self.hide(value)
            if not is_library(module):
                self.visit_imports(code, namespace)
        receivers = [reference() for reference in self.runs.receivers.values()]
        for value in (*receivers, *self.runs.modules.values()):
            if id(value) not in self.found:
                self.weak.add(id(value))
                self.hide(value)
        for getter in self.runs.getters.values():
            devices = [("cpu",), ("cuda",)] if "autocast" in getter.__name__ else []
            for arguments in (), *devices:
                with contextlib.suppress(Exception):  # it takes others, so it reads no mode
                    self.guard_call(
                        getter, operator.methodcaller("__call__", *arguments), arguments
                    )

    def add_compared(self) -> None:
        """The `==` and `repr` of a SimpleNamespace read all its attributes, and run no Python."""
        names = {name for code, _ in self.runs.code.values() for name in names_in(code).compared}
        pending, seen = list(self.runs.compared.values()), set[int]()
        for children in self.children.values():
            pending += (children.get(Attribute(name)) for name in names)
        while pending:
            value = self.runs.original(pending.pop())
            if id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(type(value), CONTAINERS):
                pending += dict.values(value) if isinstance(value, dict) else value
            elif issubclass(type(value), SimpleNamespace):
                pending += vars(value).values()
                self.whole.add(id(value))
                if id(value) in self.found:
                    self.search(value, self.unnamed_attributes(value))

    def reflected_objects(self) -> set[int]:
        """The objects of which any attribute may have been read, by a name that was computed."""
        whole = set()
        for key, in_hand in self.runs.reflected.items():
            code, namespace = self.runs.code[key]
            names, by_user = names_in(code), not is_library(namespace.get("__name__"))
            pending, seen = list(in_hand.values()), set[int]()
            pending += (namespace.get(name) for name in names.variables if by_user)
            while pending:
                value = self.runs.original(pending.pop())
                if type(value) in weakref.ProxyTypes:
                    value = referent(value)
                is_leaf = is_atom(value) or _core.is_array(value)
                if id(value) in seen or is_leaf or is_library_module(value):
                    continue
                seen.add(id(value))
                if isinstance(value, CONTAINERS):
                    pending += dict.values(value) if isinstance(value, dict) else value
                    continue
                # The user's code may go on from one computed name to the next.
                goes_on = by_user and (is_users(type(value)) or type(value) is SimpleNamespace)
                state = (
                    vars(value).items()
                    if isinstance(value, type)
                    else ((key.name, item) for key, item in state_of(value).items())
                )
                pending += (item for name, item in state if goes_on or name in names.attributes)
            whole |= seen
        return whole

    def link(self, parent: object, key: object, child: object) -> None:
        if not is_atom(child):
            self.children.setdefault(id(parent), {})[key] = child
            self.parents.setdefault(id(child), []).append(id(parent))
            self.pending.append(child)

    def hide(self, value: object) -> None:
        self.pending.append(value)
        self.hidden.append(value)

    def guard(self, kind: int, holder: object, key: Hashable, expected: object) -> None:
        self.guards[kind, id(holder), key] = Guard(kind, holder, key, expected)

    def guard_call(self, holder: object, read: Callable[[Any], Any], label: Hashable = None) -> Any:
        """Returns what it read."""
        guard = Guard(CALL, holder, read, read(holder))
        if _core.holds(guard):  # or each reading makes a new object
            self.guards[CALL, id(holder), label] = guard
        return guard.expected

    def guard_attribute(self, holder: object, name: str) -> object:
        """Returns its value, unless each reading makes a new object."""
        guard = Guard(ATTRIBUTE, holder, name, MISSING)
        with contextlib.suppress(Exception):
            guard = guard._replace(expected=getattr(holder, name))
        if not _core.holds(guard):
            return MISSING
        self.guard(*guard)
        return guard.expected

    def guard_bytes(self, value: object) -> bool:
        size = buffer_size(value)
        if size is None or size > MAX_BYTES:
            return False
        self.guard_call(value, bytes_of)
        return True

    def visit(self, value: Any) -> None:
        if id(value) in self.found or is_atom(value):
            return
        self.found[id(value)] = value
        if issubclass(type(value), WEAK_REFERENCES):
            self.guard_call(value, is_dead)
            target = referent(value)
            self.weak.add(id(target))
            if type(value) in WEAK_REFERENCES and not _core.is_array(target):
                self.link(value, None, target)
            else:
                self.hide(target)
        elif _core.is_array(value):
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
        elif not (isinstance(value, ModuleType) and package_of(value.__name__) in LIBRARIES):
            self.instances.append(value)
            self.entries.add(id(getattr(type(value).__call__, "__code__", None)))
            # What an iterator gives is an effect of the trace, as a counter's value is.
            if not isinstance(value, (type, threading.local, Iterator)):
                self.visit_native(value)

    def visit_native(self, value: Any) -> None:
        """The state of an object that is not in its attributes."""
        is_constant = package_of(type(value).__module__) in IGNORED_PACKAGES
        if is_constant and type(value).__name__ not in ("void", "record"):  # rows of an array
            return
        if buffer_size(value) is not None and not self.guard_bytes(value):
            raise Error(
                f"the traced function reaches a {type(value).__name__} of more than {MAX_BYTES} "
                "bytes, too many to check on every call: pass what it needs as an argument"
            )
        if isinstance(value, contextvars.ContextVar):
            self.hide(self.guard_call(value, operator.methodcaller("get", MISSING)))
        parts = held_in_c(value)
        if type(value) is functools._lru_cache_wrapper:
            parts = self.cached_results(parts)
        for part in parts:
            self.hide(part)
            if isinstance(value, (operator.attrgetter, operator.methodcaller)):
                self.names.update(strings_in(part))

    def cached_results(self, parts: list[Any]) -> list[Any]:
        """A cache never gives out its keys, such as a method's `self`, and may gain entries."""
        cache = [part for part in parts if type(part) is dict][-1]  # the others are results
        for key, entry in list(cache.items()):
            self.guard(ITEM, cache, key, entry)
        unread = {id(cache), *map(id, cache)}
        return [part for part in (*parts, *cache.values()) if id(part) not in unread]

    def add_names(self, code: CodeType) -> None:
        # Each constructor names all its attributes, so one counts only if it runs.
        self.names |= names_in(code).attributes - {"__init__"}
        self.optional_names |= names_in(code).optional | names_in(code).tried

    def visit_function(self, function: FunctionType) -> None:
        self.entries.add(id(function.__code__))
        for name in ("__closure__", "__defaults__", "__kwdefaults__"):
            self.link(function, name, getattr(function, name))
        namespace = function.__globals__
        module = namespace.get("__name__")
        if function is not self.function and is_library(module):
            return
        if package_of(module) == "warpfuse":  # whose globals never change
            self.add_names(function.__code__)
            return
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.guard_attribute(function, name)
        self.instances.append(function)
        self.found[id(namespace)] = namespace  # only the named items matter
        self.link(function, "__globals__", namespace)
        for code in with_nested(function.__code__):
            self.followed.add((id(code), id(namespace)))
            self.add_names(code)
            self.calls_super |= "super" in code.co_names
            self.visit_imports(code, namespace)
            for name in names_in(code).variables:
                self.guard(ITEM, namespace, name, namespace.get(name, MISSING))
                self.link(namespace, name, namespace.get(name))
                if name not in namespace and not callable(value := vars(builtins).get(name, len)):
                    self.guard(ITEM, vars(builtins), name, value)
                    self.hide(value)
            if "globals" in names_in(code).variables:  # and may compute their names
                for name, value in list(namespace.items()):
                    if isinstance(value, (int, float)):
                        self.guard(ITEM, namespace, name, value)

    def visit_imports(self, code: CodeType, namespace: dict[str, Any]) -> None:
        for name in imported_by(code, namespace) & sys.modules.keys():
            if package_of(name) not in LIBRARIES:
                self.guard(ITEM, sys.modules, name, sys.modules[name])
                self.hide(sys.modules[name])

    def visit_container(self, container: Any) -> None:
        mutable = not isinstance(container, tuple)
        is_keyed = isinstance(container, (dict, set))
        if isinstance(container, set) or (is_keyed and len(container) > 1):
            self.guard(MEMBERS, container, None, tuple(container))
        elif mutable:
            self.guard(LENGTH, container, None, len(container))
        for key in list(container) if is_keyed else ():
            if not (is_atom(key) or isinstance(key, type) or _core.is_array(key)):
                self.hide(key)
        if not isinstance(container, set):
            items = dict.items(container) if isinstance(container, dict) else enumerate(container)
            for key, item in list(items):
                if mutable:
                    self.guard(ITEM, container, key, item)
                self.link(container, key, item)
        if type(container) not in CONTAINERS:
            self.instances.append(container)

    def unnamed_attributes(self, value: Any) -> set[str]:
        """Those that were used with no name in the user's code, as `len` uses `__len__`."""
        names, idle, is_whole = set[str](), set[str](), id(value) in self.whole
        kinds = (value if isinstance(value, type) else type(value)).__mro__ if self.ran else ()
        for kind in filter(is_users, kinds):
            for name, member in vars(kind).items():
                function: Any = member.fget if type(member) is property else member
                if type(function) in (staticmethod, classmethod):
                    function = function.__func__
                if type(function) is FunctionType:
                    is_used = id(function.__code__) in self.ran
                    idle.add(name)
                else:
                    is_used = is_whole and not is_special(name)
                if is_used:
                    names.add(name)
        if is_whole and not isinstance(value, type):
            if isinstance(value, threading.local):
                names.update(self.guard_call(value, lambda local: tuple(vars(local))))
            elif (own := own_attributes(value)) is not None:
                self.guard(MEMBERS, own, None, tuple(own))
                names.update(name for name in list(own) if not is_special(str(name)))
            names.update(slots_of(type(value)))
        return names | (self.library_names - idle.difference(own_attributes(value) or ()))

    def search(self, value: Any, names: set[str]) -> None:
        """Follows the attributes with these names, in an object and in its classes."""
        is_class = isinstance(value, type)
        is_local = isinstance(value, threading.local)
        own = None if is_class else vars(value) if is_local else own_attributes(value)
        named = (own or {}).keys() & names
        replaceable = not isinstance(value, (type, FunctionType, tuple, set))

        def follow(key: Attribute, child: object, replace: bool = True) -> None:
            if replaceable and replace:
                self.link(value, key, child)
            else:
                self.pending.append(child)
                self.uncopied.append(child)

        kinds = (value if is_class else type(value)).__mro__
        for position, kind in enumerate(kinds):
            members, package = vars(kind), package_of(kind.__module__)
            if package in IGNORED_PACKAGES and not is_users(kind):
                continue
            # What these packages' classes compute in C, such as a type's size, is constant.
            has_getters = package not in ("builtins", "torch") or "__slots__" in members
            has_getters = not is_class and (has_getters or is_users(kind))
            is_open = kind.__flags__ & HEAP_TYPE and not is_standard(package)
            for name in members.keys() & names:
                member = members[name]
                is_data = not (hasattr(type(member), "__get__") or is_special(name))
                if has_getters and is_native_getter(member) and not is_special(name):
                    child = self.guard_attribute(value, name)
                    if name in slots_of(kind):
                        follow(Attribute(name), child)
                    else:
                        self.hide(child)
                elif is_users(kind) or (is_open and is_data):
                    self.guard(ITEM, kind, name, member)
                    # A subclass or the instance may come to hide it.
                    for subclass in filter(is_users, kinds[:position]):
                        self.guard(ITEM, subclass, name, vars(subclass).get(name, MISSING))
                    named.add(name)
                    if is_class or member is inspect.getattr_static(type(value), name, MISSING):
                        follow(Attribute(name, True), member, not isinstance(value, CONTAINERS))
                    else:
                        self.pending.append(member)
                        self.overridden.append(member)
        if own is None:
            return
        # The guards hold the attributes but not their owner, which so stays free to die.
        for name in named:
            if is_local:
                self.hide(self.guard_call(value, functools.partial(in_this_thread, name), name))
            else:
                self.guard(ITEM, own, name, own.get(name, MISSING))
                follow(Attribute(name), own.get(name))

    def guard_instance(self, value: Any) -> None:
        is_plain = not isinstance(value, (type, threading.local, *CONTAINERS))
        if is_plain and type(value).__flags__ & HEAP_TYPE and id(value) not in self.weak:
            own = own_attributes(value) if type(value).__dictoffset__ else None
            if _core.holds(guard := Guard(INSTANCE, value, type(value), own)):
                self.guard(*guard)

    def guard_absent(self, value: Any) -> None:
        own = own_attributes(value)
        kind = value if isinstance(value, type) else type(value)
        for name in self.optional_names:
            if isinstance(value, threading.local):
                self.guard_call(value, functools.partial(in_this_thread, name), name)
            elif own is not None and name not in own:
                self.guard(ITEM, own, name, MISSING)
            for base in filter(is_users, kind.__mro__):
                self.guard(ITEM, base, name, vars(base).get(name, MISSING))

    def arrays_in(self, values: list[Any], seen: set[int]) -> Iterator[Any]:
        pending = list(values)
        while pending:
            value = pending.pop()
            if id(value) in seen or id(value) not in self.leads_to_array:
                continue
            seen.add(id(value))
            if _core.is_array(value):
                yield value
                continue
            children = dict(self.children[id(value)])
            if children.pop("__globals__", None):  # other functions name some of these
                for code in with_nested(value.__code__):
                    children |= {n: value.__globals__.get(n) for n in names_in(code).variables}
            pending += children.values()
