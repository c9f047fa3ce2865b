"""Random programs, on the CPU, the emulator and the GPU, against NumPy and so against each other.

pytest tests/python/test_random_programs.py --programs 1000 --numprocesses auto
pytest tests/python/test_random_programs.py --programs 1 --first-seed 417
"""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import bounds
import oracle
import warpfuse as wf
from emulator import compiled_for_each_target, emulated
from random_programs import generate


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first, count = map(metafunc.config.getoption, ["first_seed", "programs"])
        metafunc.parametrize("seed", range(first, first + count))


def numpy_arrays():
    return SimpleNamespace(
        upload=np.copy,
        view=lambda layout, buffers: layout.view(buffers),
        download=np.asarray,
    )


def torch_arrays(device):
    import torch

    def view(layout, buffers):
        elements = buffers[layout.buffer].view(getattr(torch, layout.dtype.name))
        return elements.as_strided(layout.shape, layout.strides, layout.offset)

    def download(tensor):
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        bits = getattr(torch, f"int{8 * dtype.itemsize}")
        return tensor.view(bits).cpu().numpy().view(dtype)

    return SimpleNamespace(
        upload=lambda buffer: torch.tensor(buffer, device=device), view=view, download=download
    )


def cupy_arrays():
    import cupy

    def view(layout, buffers):
        axes = list(zip(layout.shape, layout.strides, strict=True))
        lowest = layout.offset + sum((n - 1) * stride for n, stride in axes if stride < 0)
        elements = buffers[layout.buffer].view(layout.dtype)[lowest:]
        strides = [abs(stride) * layout.dtype.itemsize for stride in layout.strides]
        forwards = cupy.lib.stride_tricks.as_strided(elements, layout.shape, strides)
        return forwards[(*(slice(None, None, -1 if stride < 0 else 1) for _, stride in axes), ...)]

    return SimpleNamespace(upload=cupy.asarray, view=view, download=cupy.asnumpy)


def has_negative_strides(program):
    return any(min(x.strides, default=0) < 0 for x in program.inputs + (program.out or []))


def run(program, arrays):
    """The results in NumPy arrays, after checking that nothing else was written."""
    scope = {"wf": wf}
    exec(program.source, scope)
    buffers = [arrays.upload(buffer) for buffer in program.buffers]
    inputs = [arrays.view(layout, buffers) for layout in program.inputs]
    out = program.out and tuple(arrays.view(layout, buffers) for layout in program.out)
    results = wf.jit(scope["program"])(program.scale, *inputs, out=out)
    wf.synchronize()
    results = [arrays.download(result) for result in results]

    expected = [buffer.copy() for buffer in program.buffers]
    for layout, result in zip(program.out or [], results, strict=False):
        layout.view(expected)[...] = result
    for i, buffer in enumerate(buffers):
        changed = np.flatnonzero(arrays.download(buffer) != expected[i])
        assert not changed.size, f"bytes {changed} of buffer {i} were overwritten"
    return results


def assert_within(expected, result, name):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), name
    values = result.astype(expected.low.dtype)
    right = (expected.low <= values) & (values <= expected.high)
    right |= np.isnan(expected.low) & np.isnan(values)
    if not right.all():
        where = tuple(np.argwhere(~right)[0].tolist())
        pytest.fail(
            f"{name} is wrong in {np.sum(~right)} of {right.size} elements; at {where} it is "
            f"{values[where]}, outside {expected.low[where]} to {expected.high[where]}",
            pytrace=False,
        )


def check(program, arrays, device):
    results = run(program, arrays)
    for i, (expected, result) in enumerate(zip(program.expected, results, strict=True)):
        assert_within(expected, result, f"result {i} on the {device}")


@pytest.fixture
def program(seed):
    program = generate(seed)
    print(program)  # pytest shows this with a failure
    return program


@compiled_for_each_target()
def test_cpu_agrees_with_numpy(program):
    check(program, numpy_arrays(), "CPU")


def test_emulated_kernels_agree_with_numpy(program, seed):
    with emulated(seed):
        check(program, numpy_arrays(), "emulator")


@pytest.mark.gpu
def test_gpu_agrees_with_cpu(program):
    """Both lie within the same bounds: equal where those are exact, else apart only by rounding."""
    check(program, numpy_arrays(), "CPU")
    check(program, cupy_arrays() if has_negative_strides(program) else torch_arrays("cuda"), "GPU")


def test_some_programs_reach_the_matmul_family():
    def families(program):
        scope = {"wf": wf}
        exec(program.source, scope)
        inputs = [layout.view(program.buffers) for layout in program.inputs]
        report = wf.jit(scope["program"]).explain(program.scale, *inputs, target="h100")
        return [step.family for step in report.steps]

    assert any("matmul" in families(x) for x in map(generate, range(20)) if "@" in x.source)


@pytest.mark.parametrize("dtype", [bounds.float16, bounds.float32, bounds.float64], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
def test_the_oracle_knows_the_logsumexp_of_infinite_rows(dtype, keepdims):
    inf, nan = np.inf, np.nan
    x = np.array([[1, inf], [inf, -inf], [-inf, -inf], [nan, inf], [-inf, 0]], dtype)
    with np.errstate(all="ignore"):
        expected = oracle.logsumexp(bounds.exact(x, dtype), -1, keepdims)
    np.testing.assert_allclose(expected.low.ravel(), [inf, inf, -inf, nan, 0], atol=1e-4)
    assert_within(expected, wf.nn.logsumexp(x, axis=-1, keepdims=keepdims), "logsumexp")


def test_the_usual_seeds_write_every_kind_of_line():
    source = "".join(generate(seed).source for seed in range(50))
    for kind in "cumulative_", "sort", "iterate", r"\[[0-9, ]*\b0\b[0-9, ]*\]\n", "a(cos|sin|tanh)":
        assert re.search(kind, source), kind


def test_a_wrong_operation_is_noticed():
    program = next(x for x in map(generate, range(100)) if "wf.sum(" in x.source.splitlines()[-2])
    program.source = program.source.replace("wf.sum(", "2 * wf.sum(")
    with pytest.raises(pytest.fail.Exception, match="is wrong in"):
        check(program, numpy_arrays(), "CPU")
