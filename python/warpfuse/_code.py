"""What a piece of code can name, from its instructions."""

import contextlib
import dis
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from . import _core

# The modules of these packages hold no settings of the user's.
LIBRARIES = {"cupy", "jax", "ml_dtypes", "numpy", "torch", "warpfuse", *sys.stdlib_module_names}
INSTALL_FOLDERS = {"site-packages", "dist-packages"}

# These reach attributes by names that need not stand in the code.
REFLECTION = {"getattr", "hasattr", "vars", "dir", "attrgetter", "methodcaller"}
REFLECTION |= {"__dict__", "__getattribute__"}


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_standard(module_name: object) -> bool:
    package = package_of(module_name)
    return package in sys.stdlib_module_names or package.startswith("namedtuple_")


@functools.cache
def is_library(module_name: object) -> bool:
    """Whether this module's code could lead anywhere, so that only what runs of it counts."""
    if module_name == "builtins":  # as classes made by exec() claim
        return False
    if package_of(module_name) in LIBRARIES or is_standard(module_name):
        return True
    namespace = getattr(sys.modules.get(str(module_name)), "__dict__", {})
    installed = not INSTALL_FOLDERS.isdisjoint(str(namespace.get("__file__")).split(os.sep))
    warpfuse = sys.modules["warpfuse"]
    return installed and not any(
        value is warpfuse or issubclass(type(value), _core.Function)
        for value in list(namespace.values())
    )


class Names(NamedTuple):
    variables: frozenset[str]  # the globals that the code reads
    attributes: frozenset[str]  # the names that it may use as attributes
    optional: frozenset[str]  # those of them whose absence it may survive
    imports: frozenset[str]  # with a dot for each level of a relative one
    # Where it may compute an attribute's name: the global that leads to the object, or else None.
    reflects_on: frozenset[str | None]


def strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield from re.split(r"[.!:}]", constant)  # as attrgetter and str.format do
    elif isinstance(constant, (tuple, frozenset)):
        for item in constant:
            yield from strings_in(item)


def constant_name(ops: list[dis.Instruction], i: int) -> object:
    """The "b" of `getattr(a, "b")`, `a.__dict__["b"]` or `"b" in a.__dict__`, or else None."""
    source = None
    if ops[i].argval in ("getattr", "hasattr"):
        # The second argument comes from the last instruction to leave two values on the stack.
        depth = 0
        for op in ops[i + 1 :]:
            depth += dis.stack_effect(op.opcode, op.arg, jump=False)
            if depth <= 0:
                break
            if depth == 2:
                source = op
    elif ops[i].argval == "__dict__" and ops[i + 1].opname == "CONTAINS_OP":
        source = ops[i - 2]
    elif ops[i].argval == "__dict__" and ops[i + 2 :] and ops[i + 2].opname.startswith("BINARY_"):
        source = ops[i + 1]
    return source.argval if source and source.opname == "LOAD_CONST" else None


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Without the code that is nested in it."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    variables = {op.argval for op in ops if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    strings = {name for name in strings_in(code.co_consts) if name.isidentifier()}
    attributes = {*code.co_names, *strings}
    optional = set[str]()
    catches = "suppress" in attributes or any("EXC_MATCH" in op.opname for op in ops)
    if catches and "AttributeError" in variables:
        optional = {op.argval for op in ops if op.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    if "globals" in variables:
        variables |= strings
    imports = {
        "." * ops[i - 2].argval + op.argval
        for i, op in enumerate(ops)
        if op.opname == "IMPORT_NAME"
    }
    if {"sys", "modules"} <= attributes:
        imports |= {constant for constant in code.co_consts if isinstance(constant, str)}

    reflects_on = set[str | None]()
    for i, op in enumerate(ops):
        if op.opname == "MATCH_CLASS":
            reflects_on.add(None)
        elif op.opcode in dis.hasname and op.argval in REFLECTION:
            if not isinstance(name := constant_name(ops, i), str):
                of_global = op.argval == "getattr" and ops[i + 1].opname == "LOAD_GLOBAL"
                reflects_on.add(ops[i + 1].argval if of_global else None)
            elif op.argval != "__dict__":
                optional.add(name)
    return Names(*map(frozenset, (variables, attributes, optional, imports, reflects_on)))


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def imported_by(code: CodeType, namespace: dict[str, Any]) -> set[str]:
    """The full names of the modules that the code imports, and of their packages."""
    names = set()
    for name in names_in(code).imports:
        with contextlib.suppress(ImportError):  # a relative name outside any package
            parts = importlib.util.resolve_name(name, namespace.get("__package__")).split(".")
            names |= {".".join(parts[: i + 1]) for i in range(len(parts))}
    return names
