"""`with emulated(): f(x)` runs calls on CPU arrays as the generated kernels."""

import ctypes
import os
import re
from contextlib import contextmanager
from pathlib import Path

from warpfuse import _core

BUILD = Path(_core.__file__).parents[2]
LIBRARY = str(BUILD / "tests/libwarpfuse_emulator.so")
limits = ""  # the named target whose portable kernels are emulated; see `emulate_as` in conftest.py


@contextmanager
def emulated(seed=0):
    """The seed decides the order of blocks and threads."""
    library = ctypes.CDLL(LIBRARY)
    library.warpfuse_start_emulating(seed, limits.encode())
    try:
        yield
    finally:
        library.warpfuse_stop_emulating()


@contextmanager
def compiled_for(targets):
    """Stands in for WARPFUSE_ALSO_COMPILE."""
    library = ctypes.CDLL(LIBRARY)
    names = (ctypes.c_char_p * len(targets))(*map(str.encode, targets))
    library.warpfuse_push_targets(names, len(names))
    try:
        yield
    finally:
        library.warpfuse_pop_targets()


def uncompiled():
    """For a test with too many programs to compile each."""
    return compiled_for([])


def compiled_for_each_target():
    """Compiles every kernel for all the targets of WARPFUSE_ALSO_COMPILE, not for one of them."""
    return compiled_for(re.findall("[^,|]+", os.environ.get("WARPFUSE_ALSO_COMPILE", "")))
