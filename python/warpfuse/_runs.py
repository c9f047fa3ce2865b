"""The code that runs during a trace, whoever wrote it and however it came to be called."""

import re
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from . import _core
from ._code import is_library, names_in, package_of

CALL, RETURN, C_CALL = 0, 3, 4  # Python's numbers for these events

# Code that only computes on its arguments, or only puts things out, reads no settings.
IGNORED_PACKAGES = {"cupy", "jax", "ml_dtypes", "numpy", "warpfuse"}
IGNORED_PACKAGES |= {"logging", "random", "traceback", "warnings"}
IGNORED_METHODS = {"__delattr__", "__setattr__", "flush", "write"}
LOGGING_GETTERS = {"getEffectiveLevel", "isEnabledFor"}
# PyTorch keeps its modes in C++. Every call checks for itself that nothing records it.
TORCH_GETTER = re.compile(r"_?(is|get)_(?!tracing)")


class Runs:
    def __init__(self) -> None:
        # All by id.
        self.code: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}  # with its globals
        self.receivers: dict[int, weakref.ref[Any]] = {}  # weak, so that temporaries drop out
        self.modules: dict[int, ModuleType] = {}  # that a call gave
        self.getters: dict[int, Callable[..., Any]] = {}
        # What was in the hands of each code that computes attributes' names.
        self.reflected: dict[tuple[int, int], dict[int, object]] = {}
        self.compared: dict[int, object] = {}  # what the variables of `Names.compared` held
        self.originals: dict[int, tuple[object, object]] = {}  # each copy, and what it stands for

    def original(self, value: Any) -> Any:
        return self.originals.get(id(value), (value, value))[1]

    def call(self, function: Callable[[], Any], entries: set[int]) -> Any:
        """`entries` has the ids of the libraries' code that the user may have handed to us."""
        # For each open frame: whether it counts, and its entry in `reflected`.
        stack: list[tuple[bool, dict[int, object] | None]] = [(False, None)]
        importing = 0  # frames deep

        def observe(frame: FrameType, event: int, value: Any) -> None:
            nonlocal importing
            if importing or (event == CALL and is_import(frame)):
                importing += (event == CALL) - (event == RETURN)
                if not importing and stack[-1][0] and issubclass(type(value), ModuleType):
                    self.modules[id(value)] = value
                return
            if event == CALL:
                counts = is_relevant(frame, stack[-1][0] or id(frame.f_code) in entries)
                stack.append((counts, self.enter(frame) if counts else None))
            counts, in_hand = stack[-1]
            if in_hand is not None:
                in_hand.update((id(item), item) for item in frame.f_locals.values())
            if event == RETURN:
                stack.pop()
                for name in names_in(frame.f_code).compared if counts else ():
                    item = self.original(frame.f_locals.get(name, frame.f_globals.get(name)))
                    if issubclass(type(item), (SimpleNamespace, tuple, list, dict)):
                        self.compared[id(item)] = item
                if (in_hand := stack[-1][1]) is not None:
                    in_hand[id(value)] = value
            elif event == C_CALL and counts and is_torch_getter(value):
                self.getters[id(value)] = value

        return _core.observe(observe, function)

    def enter(self, frame: FrameType) -> dict[int, object] | None:
        code, namespace = frame.f_code, self.original(frame.f_globals)
        key = id(code), id(namespace)
        self.code[key] = code, namespace
        if code.co_argcount:
            receiver = self.original(frame.f_locals.get(code.co_varnames[0]))
            is_code = issubclass(type(receiver), (type, FunctionType))
            if type(receiver).__weakrefoffset__ and not is_code and not _core.is_array(receiver):
                self.receivers[id(receiver)] = weakref.ref(receiver)
        if all(is_library_module(namespace.get(name)) for name in names_in(code).reflects_on):
            return None
        return self.reflected.setdefault(key, {})


def is_import(frame: FrameType) -> bool:
    return package_of(frame.f_globals.get("__name__")) == "importlib"


def is_relevant(frame: FrameType, called_by_user: bool) -> bool:
    module = frame.f_globals.get("__name__")
    if not is_library(module):
        return True
    name = frame.f_code.co_name
    ignored = package_of(module) in IGNORED_PACKAGES or name in IGNORED_METHODS
    return called_by_user and (not ignored or name in LOGGING_GETTERS)


def is_library_module(value: object) -> bool:
    return issubclass(type(value), ModuleType) and is_library(vars(value).get("__name__"))


def is_torch_getter(function: Any) -> bool:
    return package_of(function.__module__) == "torch" and bool(
        TORCH_GETTER.match(function.__name__)
    )
