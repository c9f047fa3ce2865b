"""Arrays of NumPy, PyTorch, CuPy, JAX and other DLPack producers, in and out."""

import ctypes
import sys
from pathlib import Path

import numpy as np
import pytest

import warpfuse as wf
from libraries import assert_equal, each_library, get, gpu, normal, numpy_dtype, put
from warpfuse import _libraries

X = np.arange(24, dtype=np.float32).reshape(4, 6)
double = wf.jit(lambda x: x + x)
identity = wf.jit(lambda *arrays: arrays)


@each_library
def test_every_type_comes_back_in_the_callers_library(library):
    names = [dtype.name for dtype in wf.DType]
    if library == "cupy":
        names = [name for name in names if not name.startswith("float8")]  # it has none
    arrays = [put((X % 5).astype(numpy_dtype(name)), library) for name in names]
    for array, result in zip(arrays, identity(*arrays), strict=True):
        assert (type(result), result.dtype) == (type(array), array.dtype)
        assert result.device == array.device
        assert_equal(result, get(array))


@each_library
def test_views_and_odd_shapes(library):
    x = put(X, library)
    for view in (lambda a: a, lambda a: a.T, lambda a: a[1:, 1::2], lambda a: a[:0]):
        assert_equal(double(view(x)), view(X) * 2)
    assert_equal(double(put(X[1, 1], library)), 14)


@each_library
def test_results_of_separate_calls_share_no_memory(library):
    for shape in [(), (4, 6)]:
        results = [double(put(np.full(shape, i, np.float32), library)) for i in range(3)]
        for i, result in enumerate(results):
            assert_equal(result, np.full(shape, 2 * i))


@each_library
def test_out_is_written_in_place_or_refused(library):
    x, out = put(X, library), put(np.full((6, 4), np.nan, np.float32), library)
    if library.startswith("jax"):
        with pytest.raises(wf.Error, match="read-only"):
            double(x, out=x)
    else:
        double(x, out=out.T)
        assert_equal(out, X.T * 2)
    assert_equal(x, X)


@each_library
def test_an_unsupported_type_is_named(library):
    with pytest.raises(wf.Error, match="int16"):
        double(put(X.astype(np.int16), library))


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=gpu)])
def test_negative_strides(library):
    x, out = put(X, library), put(X, library)
    double(x[::-1, ::-2], out=out[:, ::-2])
    assert_equal(out[:, ::-2], X[::-1, ::-2] * 2)


def test_numpy_arrays_that_are_not_plain_memory():
    packed = np.zeros(X.shape, [("flag", "u1"), ("value", "f4")])
    packed["value"] = X
    for odd in (packed["value"], X.astype(">f4")):
        assert_equal(double(odd), X * 2)
        with pytest.raises(wf.Error, match="out= must have aligned"):
            double(X, out=odd)
    with pytest.raises(wf.Error, match="mask"):
        double(np.ma.masked_less(X, 3))
    with pytest.raises(wf.Error, match="limit"):
        double(np.zeros((1,) * 17))


def test_libraries_mix_on_the_cpu_and_the_first_decides():
    arrays = [put(X, library) for library in ("numpy", "torch-cpu", "jax-cpu")]
    for first in arrays:
        for second in arrays:
            result = wf.add(first, second)
            assert type(result) is type(first)
            assert_equal(result, X * 2)


@gpu
@pytest.mark.parametrize(("other", "message"), [("numpy", "one device"), ("cupy", "from_dlpack")])
def test_gpu_tensors_mix_with_nothing_else(other, message):
    with pytest.raises(wf.Error, match=message):
        wf.add(put(X, "cuda"), put(X, other))


@pytest.mark.parametrize("library", ["jax-cpu", pytest.param("jax-cuda", marks=gpu)])
def test_jax_keeps_64_bit_results_and_refuses_tracers(library):
    import jax

    x = put(np.full(4, 2**30, np.int32), library)
    assert_equal(wf.sum(x), 2**32)
    for transform in (jax.jit, jax.vmap):
        with pytest.raises(wf.Error, match="tracer"):
            transform(double)(x)


@gpu
def test_jax_work_is_ordered_around_a_call():
    x = put(np.eye(2048, dtype=np.float32), "jax-cuda")
    y = x
    for _ in range(8):
        y = double(y @ x)
    assert_equal(y, np.eye(2048) * 256)


@gpu
def test_cupy_calls_run_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    x = cupy.asarray(X)
    out = double(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()  # which records only what is queued on this stream
        double(x, out=out)
        graph = stream.end_capture()
        x += 1
        graph.launch(stream)
        assert_equal(out, (X + 1) * 2)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager_and_deleter", ctypes.c_uint64 * 2),
    )


class Producer:
    """A float32 view of another array that speaks nothing but DLPack, from before its 1.0."""

    def __init__(self, base, shape, strides, offset):
        self.base, on_gpu = base, not isinstance(base, np.ndarray)
        as_array = ctypes.c_int64 * len(shape)
        self.tensor = DLTensor(
            data=base.data_ptr() if on_gpu else base.ctypes.data,
            device=(2, 0) if on_gpu else (1, 0),
            ndim=len(shape),
            dtype=(2, 32, 1, 0),
            shape=as_array(*shape),
            strides=as_array(*strides) if strides else None,
            byte_offset=4 * offset,
        )

    def __dlpack_device__(self):
        return tuple(self.tensor.device)

    def __dlpack__(self, stream=None):
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(ctypes.addressof(self.tensor), b"dltensor", None)


@pytest.mark.parametrize(
    ("strides", "offset", "expected"),
    [(None, 5, X.flat[5:11].reshape(2, 3)), ((-6, -2), 23, X[:1:-1, ::-2]), ((0, 1), 7, None)],
    ids=["byte_offset", "negative", "zero"],
)
def test_any_dlpack_producer(device, strides, offset, expected):
    expected = np.tile(X[1, 1:4], (2, 1)) if expected is None else expected
    x, out = Producer(put(X, device), (2, 3), strides, offset), put(np.zeros(8, "f4"), device)
    double(x, out=Producer(out, (2, 3), (-3, -1), 6))
    assert_equal(out, [0, *(expected * 2).flat[::-1], 0])
    if device == "cpu":
        assert_equal(double(x), expected * 2)
    else:
        with pytest.raises(wf.Error, match="pass out="):
            double(x)


def test_a_producer_with_a_namespace_gets_its_own_arrays_back():
    class Boxed:
        float32, device = np.float32, "cpu"

        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __array_namespace__(self):
            return Boxed

        @staticmethod
        def empty(shape, dtype, device):
            return Boxed(np.empty(shape, dtype))

    values = normal(4, 6)
    values.flags.writeable = False
    assert_equal(double(Boxed(values)).array, values * 2)
    with pytest.raises(wf.Error, match="read-only"):
        double(X, out=Boxed(values))


@each_library
def test_running_out_of_memory_names_the_size_and_does_no_harm(library):
    x = put(X, library)
    with pytest.raises(wf.Error, match=f"{24 * 4 * 2**42} bytes"):
        wf.broadcast_to(x, (2**21, 2**21, 4, 6))
    assert_equal(double(x), X * 2)


@pytest.mark.parametrize(("name", "old"), [("jax", "0.7.2"), ("torch", "2.9.1+cu128")])
def test_a_release_that_is_too_old_is_refused(monkeypatch, name, old):
    x = put(normal(3), f"{name}-cpu")
    monkeypatch.setattr(sys.modules[name], "__version__", old)
    monkeypatch.setattr(_libraries, "make_library", _libraries.make_library.__wrapped__)
    with pytest.raises(wf.Error, match=f"needs {name} .* or later, and this is {old[:5]}"):
        _libraries.library_of(x)


def test_the_package_declares_the_oldest_releases():
    settings = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    for name, oldest in _libraries.OLDEST_RELEASES.items():
        assert f'"{name}>={oldest}"]' in settings
