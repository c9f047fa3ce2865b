"""Reads and writes the state of any object, with none of its own code."""

import contextlib
import dataclasses
import gc
import weakref
from collections import deque
from types import (
    CellType,
    FrameType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

HEAP_TYPE = 1 << 9  # the flag of a class that was written in Python


@dataclasses.dataclass(frozen=True)
class Attribute:
    """A key that no item has."""

    name: str
    inherited: bool = False  # from the object's class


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
    if isinstance(holder, (list, deque, dict)):
        return dict(holder if isinstance(holder, dict) else enumerate(holder))
    slots = {n: getattr(holder, n) for n in slots_of(type(holder)) if hasattr(holder, n)}
    attributes = (own_attributes(holder) or {}) | slots
    return {Attribute(name): item for name, item in attributes.items()}


def store(holder: Any, key: Any, item: object) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = item
    elif not isinstance(key, Attribute):
        if isinstance(holder, (list, deque)) and key >= len(holder):
            holder.append(item)
        else:
            holder[key] = item
    elif key.inherited:  # the holder has a subclass of its own
        type.__setattr__(type(holder), key.name, item)
    elif key.name in slots_of(type(holder)):
        object.__setattr__(holder, key.name, item)
    else:
        vars(holder)[key.name] = item


def is_native_getter(member: object) -> bool:
    """Whether the attribute comes from code that is written in C."""
    if isinstance(member, property):
        return not hasattr(member.fget, "__code__")
    return isinstance(member, (GetSetDescriptorType, MemberDescriptorType))


def held_in_c(value: object) -> list[Any]:
    """What the garbage collector sees in an object besides its attributes, short of modules."""
    shown = {id(own_attributes(value)), *map(id, state_of(value).values())}
    return [
        part
        for part in gc.get_referents(value)
        if id(part) not in shown
        and not issubclass(type(part), (type, FrameType))
        and not (type(part) is dict and "__spec__" in part)
    ]


def referent(reference: Any) -> object:
    """Of a weak reference or proxy. None once it is dead."""
    if type(reference) not in weakref.ProxyTypes:
        return weakref.ref.__call__(reference)
    with contextlib.suppress(ReferenceError):
        return reference.__getattribute__.__self__
    return None


def is_dead(reference: object) -> bool:
    return referent(reference) is None


def buffer_size(value: Any) -> int | None:
    """In bytes. None for an object that shows no memory."""
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(value) as memory:
        return memory.nbytes
    return None


def bytes_of(value: Any) -> bytes:
    return memoryview(value).tobytes()
