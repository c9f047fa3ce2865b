"""What the tests of gradients share: one body for several back ends, and a float64 reference."""

import contextlib
import functools

import pytest
import torch

import warpfuse as wf
from emulator import emulated

EVERYWHERE = ("cpu", "emulator", "cuda")
KERNELS = ("emulator", "cuda")


def on(*back_ends):
    """Runs a test on each. Its `device` is "cpu" in the emulator, and its seed is fixed."""

    def decorate(test):
        @functools.wraps(test)
        def run(device, **arguments):
            torch.manual_seed(0)
            with emulated() if device == "emulator" else contextlib.nullcontext():
                test(device="cuda" if device == "cuda" else "cpu", **arguments)
                wf.synchronize()

        cases = [pytest.param(x, marks=[pytest.mark.gpu] * (x == "cuda")) for x in back_ends]
        return pytest.mark.parametrize("device", cases)(run)

    return decorate


def steps_of(function, *arguments, **options):
    return wf.jit(function).explain(*arguments, target="h200", **options).steps


def variables(device, *shapes, dtype=torch.float32):
    """Drawn on the CPU, so that every back end gets the same numbers."""
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def in_float64(tensors):
    return [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]


def assert_near(actual, expected, tolerance, what="the result"):
    """Relative to the largest expected element, since a gradient is a sum that may cancel."""
    assert actual.shape == expected.shape, what
    scale = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(
        *(actual.double(), expected.double()),
        rtol=0,
        atol=tolerance * scale,
        msg=lambda message: f"{what}: {message}",
    )


def assert_same_gradients(ours, reference, inputs, tolerance=None):
    """Compares results and gradients with the reference's in float64, and returns the gradients."""
    tolerance = tolerance or max(2 * torch.finfo(inputs[0].dtype).eps, 2e-5)
    wide = in_float64(inputs)
    results, expected = (
        y if isinstance(y, tuple) else (y,) for y in (ours(*inputs), reference(*wide))
    )
    for i, pair in enumerate(zip(results, expected, strict=True)):
        assert_near(*pair, tolerance, f"result {i}")
    cotangents = [torch.randn(y.shape).to(y) for y in results]
    found = torch.autograd.grad(results, [x for x in inputs if x.requires_grad], cotangents)
    wanted = torch.autograd.grad(
        expected, [x for x in wide if x.requires_grad], [g.double() for g in cotangents]
    )
    for i, pair in enumerate(zip(found, wanted, strict=True)):
        assert_near(*pair, tolerance, f"gradient {i}")
    return found


@wf.jit
def adamw(parameters, means, squares, gradients, rate, step):
    """With PyTorch's default settings."""
    means = [0.9 * m + 0.1 * g for m, g in zip(means, gradients, strict=True)]
    squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, gradients, strict=True)]
    parameters = [
        p * (1 - 0.01 * rate) - rate / (1 - 0.9**step) * m / (wf.sqrt(v / (1 - 0.999**step)) + 1e-8)
        for p, m, v in zip(parameters, means, squares, strict=True)
    ]
    return parameters, means, squares
