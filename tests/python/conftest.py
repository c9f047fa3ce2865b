import ctypes
import gc
import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest

import emulator
import warpfuse as wf

HAS_GPU = wf.gpu_count() > 0
wf.seed(0)

# A background job inherits an ignored SIGINT, and Python then raises no KeyboardInterrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests leave the user's own kernel cache alone.
os.environ.setdefault("WARPFUSE_CACHE_DIR", str(Path(__file__).parents[2] / "build/kernel-cache"))
# JAX would take most of the GPU's memory, in each of the processes that share it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not HAS_GPU:
    # Calls run on the CPU, but their kernels must still compile, each for one of these.
    os.environ.setdefault("WARPFUSE_ALSO_COMPILE", "a100|h100|b200|rtx5090")
if "WARPFUSE_PLAN_DUMPS" in os.environ:
    ctypes.CDLL(emulator.LIBRARY)


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=50, help="how many random programs to run")
    parser.addoption("--samples", type=int, default=1, help="OpInfo samples of each type; 0: all")
    parser.addoption("--every-target", action="store_true", help="compile each tile for all GPUs")
    parser.addoption("--first-seed", type=int, default=0, help="the first random program's seed")


def pytest_generate_tests(metafunc):
    paths = ["portable"] * bool(metafunc.definition.get_closest_marker("both_paths"))
    targets = {mark.args[0] for mark in metafunc.definition.iter_markers("emulate_as")}
    paths += [f"portable-{target}" for target in sorted(targets)]
    if paths:
        own = pytest.param("", id=pytest.HIDDEN_PARAM)
        metafunc.parametrize("kernel_path", [own, *paths], indirect=True)


def is_wanted(item):
    """A GPU runs every case on both paths. The emulator is slow, and runs those that are named."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    path = given.get("kernel_path")
    if not path:
        return True
    if item.get_closest_marker("gpu"):
        return path == "portable"
    return given.get("device", given.get("place", "emulator")) == "emulator" and any(
        path == f"portable-{mark.args[0]}" and all(given[k] == v for k, v in mark.kwargs.items())
        for mark in item.iter_markers("emulate_as")
    )


def pytest_collection_modifyitems(items):
    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that PyTorch and transformers define


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(autouse=True)
def kernel_path(request):
    path = getattr(request, "param", "")
    emulator.limits = path.partition("-")[2]
    with wf.options(portable=True) if path == "portable" else nullcontext():
        yield path


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
