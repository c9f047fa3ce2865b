"""A trace whose key has an object's address goes when that object does."""

import collections
import functools
import gc
import sys
import weakref
from types import FrameType, ModuleType
from typing import Any

from . import _core

MAX_REFERENCES = 100_000  # that one search for cycles follows


class Life:
    """Dies in place of an object that cannot be weakly referenced."""


class Pin:
    """The one reference that all traces have to such an object, which keeps its address taken."""

    def __init__(self, value: object) -> None:
        self.value, self.address = value, id(value)
        self.life: Life | None = Life()

    def references(self) -> int:
        return sys.getrefcount(self.value)


class Tie:
    """One trace, and the addresses in its key."""

    def __init__(self, traces: dict[bytes, Any], key: bytes) -> None:
        self.traces, self.key = traces, key
        self.addresses: set[int] = set()


UNUSED = Pin(object()).references()
pins = weakref.WeakValueDictionary[int, Pin]()
ties = weakref.WeakValueDictionary[int, Tie]()


def release() -> None:
    """Lets go of the objects that only their pins hold. Their traces may have held more of them."""
    while unused := [
        pin for reference in pins.valuerefs() if (pin := reference()) and pin.references() == UNUSED
    ]:
        for pin in unused:
            pins.pop(pin.address, None)
            pin.life = pin.value = None


def held_only_by(roots: list[Any]) -> set[int]:
    """The ids of what nothing else leads to, found as the garbage collector does: an object with
    more references than the search has met is in use, with all that it holds.
    """
    found: dict[int, Any] = {0: object()}  # with one that has only the search's own references
    parts: dict[int, list[int]] = {}
    pending, budget = collections.deque(roots), MAX_REFERENCES
    while pending and budget > 0:
        value = pending.popleft()
        is_shared = issubclass(type(value), (type, ModuleType, FrameType, Tie))
        if id(value) in found or is_shared or (type(value) is dict and "__builtins__" in value):
            continue
        found[id(value)], referents = value, gc.get_referents(value)[:budget]
        parts[id(value)] = list(map(id, referents))
        pending += filter(gc.is_tracked, referents)
        budget -= len(referents)
    value, referents, pending = None, [], collections.deque()

    met = collections.Counter(part for held in parts.values() for part in held)
    others = {key: sys.getrefcount(item) - met[key] for key, item in found.items()}
    unused = parts.keys() - set(map(id, roots))
    used = [key for key in unused if others[key] > others[0]]
    while used:
        if (key := used.pop()) in unused:
            unused.remove(key)
            used += parts[key]
    return unused


def break_cycles() -> None:
    """A trace's guards hold an object's attributes, which may refer back to the object."""
    tied = [tie for reference in ties.valuerefs() if (tie := reference())]
    unused = held_only_by([tie.traces.get(tie.key) for tie in tied])
    for tie in tied:
        if not unused.isdisjoint(tie.addresses):
            tie.traces.pop(tie.key, None)


def collect(phase: str) -> None:
    (break_cycles if phase == "start" else release)()


on_collection = functools.partial(_core.on_full_collection, collect)


def tie(traces: dict[bytes, Any], key: bytes, objects: list[object]) -> list[object]:
    """What the trace must hold for that."""
    release()
    forget = functools.partial(traces.pop, key)
    tied = Tie(traces, key)
    held: list[object] = [tied]
    for value in objects:
        if value is None or isinstance(value, (bool, type)):
            held.append(value)
            continue
        tied.addresses.add(id(value))
        ties[id(tied)] = tied
        if on_collection not in gc.callbacks:
            gc.callbacks.append(on_collection)
        if type(value).__weakrefoffset__:
            held.append(weakref.ref(value, forget))
        else:
            pin = pins.setdefault(id(value), Pin(value))
            held += pin, weakref.ref(pin.life, forget)
    return held
