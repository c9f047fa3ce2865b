"""A trace whose key has an object's address goes when that object does."""

import functools
import gc
import sys
import weakref
from typing import Any


class Life:
    """Dies in place of an object that cannot be weakly referenced."""


class Pin:
    """The one reference that all traces have to such an object, which keeps its address taken."""

    def __init__(self, value: object) -> None:
        self.value, self.address = value, id(value)
        self.life: Life | None = Life()

    def references(self) -> int:
        return sys.getrefcount(self.value)


UNUSED = Pin(object()).references()
pins = weakref.WeakValueDictionary[int, Pin]()


def release() -> None:
    """Lets go of the objects that only their pins hold. Their traces may have held more of them."""
    while unused := [
        pin for reference in pins.valuerefs() if (pin := reference()) and pin.references() == UNUSED
    ]:
        for pin in unused:
            pins.pop(pin.address, None)
            pin.life = pin.value = None


def after_collection(phase: str, details: dict[str, int]) -> None:
    if phase == "stop" and details["generation"] == 2:
        release()


def tie(traces: dict[bytes, Any], key: bytes, objects: list[object]) -> list[object]:
    """What the trace must hold for that."""
    release()
    forget = functools.partial(traces.pop, key)
    held: list[object] = []
    for value in objects:
        if value is None or isinstance(value, (bool, type)):
            held.append(value)
        elif type(value).__weakrefoffset__:
            held.append(weakref.ref(value, forget))
        else:
            if after_collection not in gc.callbacks:
                gc.callbacks.append(after_collection)
            pin = pins.setdefault(id(value), Pin(value))
            held += pin, weakref.ref(pin.life, forget)
    return held
