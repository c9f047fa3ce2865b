"""What a piece of code can name, from its instructions."""

import contextlib
import dis
import functools
import importlib.util
import itertools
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
ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}

Ops = list[dis.Instruction]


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
    tried: frozenset[str]  # more of those, where it catches any exception
    compared: frozenset[str]  # see `compared_names`
    imports: frozenset[str]  # with a dot for each level of a relative one
    # Where it may compute an attribute's name: the global that leads to the object, or else None.
    reflects_on: frozenset[str | None]


def strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield from re.split(r"[.!:}]", constant)  # as attrgetter and str.format do
    elif isinstance(constant, (tuple, frozenset)):
        for item in constant:
            yield from strings_in(item)


def effect(op: dis.Instruction) -> int:
    return dis.stack_effect(op.opcode, op.arg, jump=False)


def arguments(ops: Ops, i: int) -> list[Ops]:
    """The instructions of each argument of the function that `ops[i]` loads, unless they branch."""
    ends = dict[int, int]()  # each argument ends with the last instruction to leave it on top
    depth = 0
    for j, op in enumerate(ops[i + 1 :], i + 1):
        if op.opcode in dis.hasjrel or op.opcode in dis.hasjabs:
            return []
        if (depth := depth + effect(op)) <= 0:
            break
        ends = {n: ends.get(n, j + 1) for n in range(1, depth)} | {depth: j + 1}
    return [ops[start:end] for start, end in itertools.pairwise([i + 1, *ends.values()])]


def operands(ops: Ops, i: int, count: int) -> Ops:
    """The instructions that make the values on top of the stack before `ops[i]`."""
    start = i
    while start and count > 0:
        start -= 1
        count -= effect(ops[start])
    return ops[start:i]


def constant_name(ops: Ops, i: int) -> object:
    """The "b" of `getattr(a, "b")`, `a.__dict__["b"]` or `"b" in a.__dict__`, or else None."""
    source = []
    if ops[i].argval in ("getattr", "hasattr") and (given := arguments(ops, i))[1:]:
        source = given[1]
    elif ops[i].argval == "__dict__" and ops[i + 1].opname == "CONTAINS_OP":
        source = operands(ops, i + 1, 2)[:-2]
    elif ops[i].argval == "__dict__" and ops[i + 2 :] and ops[i + 2].opname.startswith("BINARY_"):
        source = [ops[i + 1]]
    return source[0].argval if [op.opname for op in source] == ["LOAD_CONST"] else None


def global_object(ops: Ops, i: int) -> str | None:
    """The "a" of `getattr(a.b, name)`, if it is a global."""
    given = arguments(ops, i) if ops[i].argval == "getattr" else []
    kinds = [op.opname for op in given[0]] if given else []
    is_path = kinds == ["LOAD_GLOBAL", *["LOAD_ATTR"] * (len(kinds) - 1)]
    return given[0][0].argval if is_path else None


def compared_names(ops: Ops) -> Iterator[str]:
    """Those of the variables and attributes that the code compares, or turns into text."""
    for i, op in enumerate(ops):
        if op.opname == "CONTAINS_OP" or (op.opname == "COMPARE_OP" and op.argval in ("==", "!=")):
            used = [] if ops[i - 1].opname == "LOAD_CONST" else operands(ops, i, 2)
        elif op.opname.startswith("FORMAT_"):
            used = operands(ops, i, 1)
        elif op.opname == "LOAD_GLOBAL" and op.argval in ("format", "repr", "str"):
            used = list(itertools.chain(*arguments(ops, i)))
        else:
            continue
        for load, after in itertools.pairwise([*used, op]):
            if load.opname.startswith("LOAD_") and load.opname != "LOAD_CONST":
                names = load.argval if isinstance(load.argval, tuple) else (load.argval,)
                yield from names[:-1] if after.opname in ATTRIBUTE_LOADS else names


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Without the code that is nested in it."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    variables = {op.argval for op in ops if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    strings = {name for name in strings_in(code.co_consts) if name.isidentifier()}
    attributes = {*code.co_names, *strings}
    loaded = {op.argval for op in ops if op.opname in ATTRIBUTE_LOADS}
    kinds = " ".join(op.opname for op in ops)
    caught = variables if "suppress" in attributes or "EXC_MATCH" in kinds else set()
    optional = set(loaded if "AttributeError" in caught else ())
    # A bare `except` drops the exception, which was three values before Python 3.11.
    is_bare = "PUSH_EXC_INFO POP_TOP" in kinds or "POP_TOP POP_TOP POP_TOP" in kinds
    tried = loaded if is_bare or caught & {"BaseException", "Exception"} else set()
    if {"sys", "modules", "__name__"} <= attributes:  # its own module
        variables |= {"globals", *loaded}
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
        if op.opname == "MATCH_CLASS" and op.arg:  # with positional patterns
            reflects_on.add(None)
        elif op.opcode in dis.hasname and op.argval in REFLECTION:
            if not isinstance(name := constant_name(ops, i), str):
                reflects_on.add(global_object(ops, i))
            elif op.argval != "__dict__":
                optional.add(name)
    parts = variables, attributes, optional, tried, compared_names(ops), imports, reflects_on
    return Names(*map(frozenset, parts))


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
