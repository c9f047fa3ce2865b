"""Moves NumPy data into and out of each array library, for tests that cover them all."""

import ml_dtypes
import numpy as np
import pytest

gpu = pytest.mark.gpu
each_library = pytest.mark.parametrize(
    "library",
    [
        "numpy",
        "torch-cpu",
        "jax-cpu",
        *(pytest.param(name, marks=gpu) for name in ("torch-cuda", "cupy", "jax-cuda")),
    ],
)


def numpy_dtype(name):
    return np.dtype(getattr(np, name, None) or getattr(ml_dtypes, name))


def put(values, library):
    """A copy of a NumPy array. "cpu" and "cuda" stand for NumPy and PyTorch."""
    name, _, device = {"cpu": "numpy", "cuda": "torch-cuda"}.get(library, library).partition("-")
    values = np.array(values, order="C")
    if name == "torch":
        import torch

        bits = torch.from_numpy(values.reshape(-1).view(np.uint8).copy())
        dtype = getattr(torch, values.dtype.name)
        if values.size == 0:
            return torch.empty(values.shape, dtype=dtype, device=device)
        return bits.to(device).view(dtype).reshape(values.shape)
    if name == "jax":
        jax = pytest.importorskip("jax")  # Python 3.10 has none that is new enough
        with jax.enable_x64(True):
            return jax.device_put(values, jax.devices(device)[0])
    if name == "cupy":
        return pytest.importorskip("cupy").asarray(values)
    return values


def get(array):
    """The values of any library's array, in NumPy."""
    if type(array).__module__.startswith("torch"):
        import torch

        dtype = numpy_dtype(str(array.dtype).removeprefix("torch."))
        if array.numel() == 0:
            return np.empty(array.shape, dtype)
        flat = torch.empty(array.numel(), dtype=array.dtype)
        flat.copy_(array.detach().reshape(-1))
        return flat.view(torch.uint8).numpy().view(dtype).reshape(array.shape)
    return array.get() if hasattr(array, "get") else np.asarray(array)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_equal(actual, expected):
    actual, expected = get(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = get(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(np.float64), expected, tolerance, tolerance)
