"""What the tests of the `torch.compile` back end share."""

import pytest
import torch

import warpfuse as wf
import warpfuse.torch


@pytest.fixture
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **settings):
    return torch.compile(function, backend="warpfuse", fullgraph=True, **settings)


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


def with_gradients(function, *inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(
        (y.float() * torch.arange(y.numel()).view(y.shape).sin().to(y.device)).sum()
        for y in results
    )
    return [*results, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])]


def assert_agrees(function, *inputs, reference=None, left=(), tolerance=2e-5):
    with wf.torch.record() as recording:
        found = with_gradients(compiled(function), *inputs)
    expected = with_gradients(reference or function, *inputs)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert sorted(recording.left_to_pytorch) == list(left), recording
