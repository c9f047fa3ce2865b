"""What Warpfuse needs from each array library: its memory, its stream and its allocator.

A library is imported only once one of its arrays has been seen.
"""

import functools
import importlib
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from ._core import DType, Error, Spec

# What a call does with an array. See `Use` in arrays.hpp.
Use = Literal["inspect", "read", "write", "fill"]
Allocate = Callable[[], Any]

DLPACK_CUDA_DEVICES = (2, 13)  # ordinary and managed memory
LEGACY_STREAM = 1
OLDEST_RELEASES = {"jax": "0.8", "torch": "2.10", "transformers": "5.4"}  # as in pyproject.toml


def require_supported(name: str) -> None:
    """Imports the library, and raises if it is too old."""
    found, oldest = importlib.import_module(name).__version__, OLDEST_RELEASES[name]
    numbers, least = (list(map(int, re.findall(r"\d+", text))) for text in (found, oldest))
    if numbers < least:
        raise Error(f"Warpfuse needs {name} {oldest} or later, and this is {found}")


class Memory(NamedTuple):
    owner: object
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: list[int]  # in elements
    device: int  # -1 for the CPU
    read_only: bool


class Library:
    """Any DLPack producer. Results come from its array namespace, or else from NumPy."""

    # Without streams, a GPU call runs on the default stream and waits for it.
    has_streams = False

    def __init__(self, name: str) -> None:
        self.name = name

    def export(self, array: Any, use: Use) -> object:
        """A DLPack capsule, or a `Memory`."""
        on_gpu = array.__dlpack_device__()[0] in DLPACK_CUDA_DEVICES
        stream = {"stream": LEGACY_STREAM} if on_gpu else {}
        try:
            return array.__dlpack__(**stream, max_version=(1, 1))
        except TypeError:  # how producers from before DLPack 1.0 answer
            return array.__dlpack__(**stream)

    def allocator(self, like: Any, spec: Spec) -> Allocate:
        if hasattr(like, "__array_namespace__"):
            namespace = like.__array_namespace__()
            dtype = getattr(namespace, spec.dtype.name)
            return functools.partial(namespace.empty, spec.shape, dtype=dtype, device=like.device)
        if like.__dlpack_device__()[0] in DLPACK_CUDA_DEVICES:
            raise Error(f"{self.name} has no array namespace to allocate results: pass out=")
        return allocator(None, spec)


class NumPy(Library):
    """Read by address, since its DLPack export refuses some strides and types."""

    def export(self, array: Any, use: Use) -> Memory:
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(array, masked.MaskedArray):
            raise Error("a masked array would lose its mask: pass array.filled(...)")
        dtype = to_dtype(array.dtype)
        read_only = not array.flags.writeable
        if not (array.flags.aligned and array.dtype.isnative):
            if use == "write":
                raise Error("out= must have aligned elements in this machine's byte order")
            array = array.astype(array.dtype.newbyteorder("="))
        address = array.__array_interface__["data"][0]
        return Memory(array, address, dtype, array.shape, element_strides(array), -1, read_only)

    def allocator(self, like: Any, spec: Spec) -> Allocate:
        import numpy

        return functools.partial(numpy.empty, spec.shape, numpy_dtype(spec.dtype))


class CuPy(Library):
    has_streams = True

    def export(self, array: Any, use: Use) -> Memory:
        dtype, strides = to_dtype(array.dtype), element_strides(array)
        return Memory(array, array.data.ptr, dtype, array.shape, strides, array.device.id, False)

    def current_stream(self, device: int) -> int:
        import cupy

        return int(cupy.cuda.get_current_stream(device).ptr)

    def allocator(self, like: Any, spec: Spec) -> Allocate:
        import cupy

        shape, dtype, device = spec.shape, numpy_dtype(spec.dtype), like.device.id

        def allocate() -> Any:
            with cupy.cuda.Device(device):
                return cupy.empty(shape, dtype)

        return allocate


class Jax(Library):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        require_supported(name)

    def export(self, array: Any, use: Use) -> object:
        import jax

        if isinstance(array, jax.core.Tracer):
            raise Error("a JAX tracer has no memory: call Warpfuse outside jax.jit, grad and vmap")
        if use == "write":
            raise Error("JAX arrays are read-only, so they cannot be passed as out=")
        return super().export(array, use)

    def allocator(self, like: Any, spec: Spec) -> Allocate:
        import jax

        shape, dtype = spec.shape, numpy_dtype(spec.dtype)
        # Every run of an executable gives a buffer that no other array shares.
        empty = jax.jit(lambda: jax.numpy.empty(shape, dtype))
        (device,) = like.devices()

        def allocate() -> Any:
            with jax.default_device(device), jax.enable_x64(True):  # or it narrows 64-bit types
                # Nothing is copied. Waiting makes a lack of memory show here.
                return jax.device_put(empty(), device).block_until_ready()

        return allocate


class Torch(Library):
    """C++ reads tensors and streams, and allocates workspaces, through `exchange_api`."""

    has_streams = True

    def __init__(self, name: str) -> None:
        import torch

        super().__init__(name)
        require_supported(name)
        self.exchange_api = torch.Tensor.__dlpack_c_exchange_api__
        self.forward_ad = torch.autograd.forward_ad
        self.mark_written = torch.autograd.graph.increment_version
        self.is_grad_enabled = torch.is_grad_enabled
        self.is_autocasting = torch._C._is_any_autocast_enabled
        self.is_tracing = torch._C._is_tracing
        self.dispatch_modes = torch._C._len_torch_dispatch_stack

    def autocast_type(self, like: Any) -> Any:
        import torch

        kind = like.device.type
        is_on = not like.is_meta and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if is_on else None

    def describe(self, tensor: Any) -> tuple[DType, Sequence[int], Sequence[int]]:
        """For a tensor on the meta device, which DLPack refuses."""
        return to_dtype(tensor.dtype), tensor.shape, tensor.stride()

    def draw_seed(self, like: Any) -> Any:
        import torch

        return torch.randint(2**62, (), device=like.device)

    def refuse_recording(self) -> None:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if self.is_tracing() or get_proxy_mode() is not None:
            raise Error("torch.jit.trace and make_fx cannot record a call: they would leave it out")

    def export(self, array: Any, use: Use) -> object:
        """Gets only the tensors that may mean more than their memory. Returns a tensor."""
        if (
            self.forward_ad._current_level >= 0
            and self.forward_ad.unpack_dual(array).tangent is not None
        ):
            raise Error("a tensor has a tangent, and Warpfuse has no forward-mode gradients")
        if not array.is_neg():
            return array
        if use == "write":
            raise Error("out= is a lazily negated tensor: pass tensor.resolve_neg()")
        return array.resolve_neg()

    def allocator(self, like: Any, spec: Spec) -> Allocate:
        return tensor_allocator(like.device, spec.dtype, spec.shape, dense_strides(spec.shape))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def tensor_allocator(
    device: Any, kind: DType, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Allocate:
    # PyTorch makes the results itself: tensors that it imports through DLPack cannot be resized,
    # and ignore record_stream.
    import torch

    dtype = getattr(torch, kind.name)
    empty = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda":
        return empty
    # What torch.compile's code calls. It skips the dispatcher, but takes no device.
    empty_here = torch._C._dynamo.guards._empty_strided_cuda
    current_device, index = torch._C._cuda_getDevice, device.index
    return lambda: empty_here(shape, strides, dtype) if current_device() == index else empty()


ADAPTERS = [
    ("torch", "Tensor", Torch),
    ("numpy", "ndarray", NumPy),
    ("cupy", "ndarray", CuPy),
    ("jax", "Array", Jax),
]


@functools.cache
def make_library(adapter: type[Library], name: str) -> Library:
    return adapter(name)


def library_of(value: object) -> Library | None:
    for name, array_type, adapter in ADAPTERS:
        if isinstance(value, getattr(sys.modules.get(name), array_type, ())):
            return make_library(adapter, name)
    if hasattr(type(value), "__dlpack__"):
        return make_library(Library, f"{type(value).__module__}.{type(value).__qualname__}")
    return None


def allocator(like: object, spec: Spec) -> Allocate:
    """A function that makes a result in the library and on the device of `like`, or in NumPy."""
    return (library_of(like) or make_library(NumPy, "numpy")).allocator(like, spec)


def is_scalar(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))


def to_number(scalar: Any) -> object:
    number = scalar.item()
    if type(number) not in (bool, int, float, str):
        raise Error(f"scalars of {scalar.dtype} are not supported")
    return number


def element_strides(array: Any) -> list[int]:
    size, axes = array.itemsize, zip(array.shape, array.strides, strict=True)
    if array.size and any(length > 1 and stride % size for length, stride in axes):
        raise Error(f"strides of {array.strides} bytes do not step by whole elements of {size}")
    return [stride // size for stride in array.strides]


def numpy_dtype(dtype: DType) -> Any:
    import numpy

    home = numpy if hasattr(numpy, dtype.name) else importlib.import_module("ml_dtypes")
    return numpy.dtype(getattr(home, dtype.name))


def dtype_name(value: Any) -> str:
    """Of a name, of bool, int or float, or of a type in any library."""
    if isinstance(value, type):
        return {"int": "int64", "float": "float32"}.get(value.__name__, value.__name__)
    return str(getattr(value, "name", value)).removeprefix("torch.")


def to_dtype(value: Any) -> DType:
    name = dtype_name(value)
    if name not in DType.__members__:
        raise Error(f"the type {name} is not supported; these are: {', '.join(DType.__members__)}")
    return DType[name]
