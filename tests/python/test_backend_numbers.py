"""Python's numbers, symbolic ones and casts, through the `torch.compile` back end."""

import math

import pytest
import torch
import torch.nn.functional as F

import warpfuse as wf
import warpfuse.torch
from backend_checks import assert_agrees, compiled, fresh, leaves  # noqa: F401
from emulator import uncompiled

pytestmark = pytest.mark.usefixtures("fresh")


WITH_A_NUMBER = {
    "subtract": lambda x, s: x - s,
    "subtract from": lambda x, s: s - x,
    "subtract a tensor": lambda x, s: x - torch.tensor(s, device=x.device),
    "alpha": lambda x, s: x.add(torch.ones_like(x), alpha=-s),
    "xlogy": lambda x, s: x.xlogy(1 + s / 10_000),
    "remainder": lambda x, s: x % s,
    "remainder of": lambda x, s: s % x.detach() + 0 * x,
    "remainder by a tensor": lambda x, s: x % torch.tensor(s),
    "fmod": torch.fmod,
    "floor": lambda x, s: x.div(s, rounding_mode="floor"),
    "trunc": lambda x, s: x.div(s, rounding_mode="trunc"),
    "clamp": lambda x, s: x.clamp(-s, s),
    "maximum": lambda x, s: x.maximum(torch.tensor(s, device=x.device)),
    "hardtanh": lambda x, s: F.hardtanh(x, -s, s),
    "threshold": lambda x, s: F.threshold(x, s, 2.0),
    "hardshrink": F.hardshrink,
    "softplus": lambda x, s: F.softplus(x, 1, s),
    "compare": lambda x, s: x * (x <= s),
    "isin": lambda x, s: x * torch.isin(x, s),
    "power": lambda x, s: (-x.detach().abs()) ** (2 + s / 1000) + 0 * x,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("number", [0.3, 0.9])  # each type rounds one up and one down
def test_a_number_is_rounded_where_eager_rounds_it(device, dtype, number):
    def function(*inputs):
        return [f(x, number) for f, x in zip(WITH_A_NUMBER.values(), inputs, strict=True)]

    def run(function):
        x = torch.tensor([number, -number, 2 * number, 0.125], device=device, dtype=dtype)
        inputs = [x.clone().requires_grad_() for _ in WITH_A_NUMBER]
        results = function(*inputs)
        gradients = torch.autograd.grad([y.sum() for y in results], inputs)
        return dict(zip(WITH_A_NUMBER, zip(results, gradients, strict=True), strict=True))

    with uncompiled():
        found = run(compiled(function))
    torch.testing.assert_close(found, run(function))


SYMBOLIC = {
    "float of a bool": lambda x, n, f: x + float(n % 2 == 1),
    "int of a bool": lambda x, n, f: x + int(n > 4),
    "bool": lambda x, n, f: (x * (n % 2 == 0), (x > 0) & (n > 4), (x > 0) + (n > 4)),
    "full of bools": lambda x, n, f: torch.full_like(x, n > 4),
    "not": lambda x, n, f: x + (not n % 2),
    "quotient": lambda x, n, f: (x * (n / 3), x % (n / 7), x > n / 8, x.long() * (n / 2)),
    "rounding": lambda x, n, f: x + math.floor(n / 2) + math.ceil(n * f) + round(n / 3),
    "extrema": lambda x, n, f: x + max(n, 4.5) + min(n, 4),
    "power": lambda x, n, f: (x.abs() ** (n / 2), x**n, (n / 2) ** x, x * n**-0.5),
    "alpha": lambda x, n, f: (x.add(x, alpha=n / 2), x.sub(x, alpha=n), x.add(x, alpha=f)),
    "addmm": lambda x, n, f: torch.addmm(x[0], x, x.T @ x, beta=n / 2 - 2, alpha=1 / n),
    "arange": lambda x, n, f: (torch.arange(0, n / 2, 0.5), torch.arange(n) / n),
    "linspace": lambda x, n, f: torch.linspace(0, n / 2, n),
    "fills": lambda x, n, f: (x.masked_fill(x > 0, n / 2), F.pad(x, (1, 1), value=n / 2)),
    "wide": lambda x, n, f: (x.double() * (1 / n), x.double() + torch.full_like(x, 1 / n)),
    "clamp": lambda x, n, f: (x.clamp(-1 / n, f), F.hardtanh(x, -1 / n, 1 / n)),
    "threshold": lambda x, n, f: F.threshold(x, 1 / n, n),
    "variance": lambda x, n, f: x.var(0, correction=n / 4),
    "of a result": lambda x, n, f: (y := torch.cat([x, x]).sin()) * (len(y) % 4 == 0) / len(y),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_numbers(device, name):
    def function(x, f):
        return SYMBOLIC[name](x, len(x), f)

    symbolic = compiled(function, dynamic=True)
    for length, factor in (5, 0.5), (4, 0.75), (7, 1.25):
        x = torch.randn(length, 3, device=device)
        with uncompiled():
            torch.testing.assert_close(symbolic(x, factor), function(x, factor))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_to_fp8_overflow_as_eagerly(device, dtype):
    def function(x):
        target = torch.empty_like(x, dtype=dtype).copy_(x)
        return [y.float() for y in (x.to(dtype), x.bfloat16().to(dtype), target)]

    edges = [1, 448, 464, 464.001, 1000, 57344, 61439, 61440, 1e6, math.inf, math.nan]
    x = torch.tensor([edges, [-edge for edge in edges]], device=device)
    with wf.torch.record() as recording:
        found = compiled(function)(x)
    torch.testing.assert_close(found, function(x), rtol=0, atol=0, equal_nan=True)
    assert found[0][0, 8].isinf() == (dtype == torch.float8_e5m2)
    assert not recording.left_to_pytorch


def test_bytes_wrap_as_eagerly(device):
    def function(x, u):
        return x.to(torch.uint8), u + 200, u - 300, u > -1, u == 456

    x = torch.tensor([-1.5, 300.0, 255.9], device=device)
    u = torch.tensor([0, 200, 255], device=device, dtype=torch.uint8)
    torch.testing.assert_close(compiled(function)(x, u), function(x, u))


def test_the_backward_pass_makes_again_the_values_of_the_forward_one(device):
    def function(z):
        return (30 * torch.tanh(z / 30)).float().logsumexp(-1)

    z = (25 + torch.randn(64, 8, device=device)).bfloat16().requires_grad_()
    (gradient,) = torch.autograd.grad(compiled(function)(z).sum(), z)
    weights = gradient.float() / (1 - torch.tanh(z.float() / 30) ** 2)
    assert (weights.sum(-1) - 1).abs().max() < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_of_a_cross_entropy_is_one_map(device, dtype):
    def function(x):
        return F.cross_entropy(x, target)

    x = torch.randn(6, 100, device=device, dtype=dtype, requires_grad=True)
    target = torch.tensor([3, -100, 99, 0, 7, 7], device=device)
    with wf.torch.record("h100") as recording:
        found = torch.autograd.grad(compiled(function)(x), x)
    torch.testing.assert_close(found, torch.autograd.grad(function(x), x), rtol=0.05, atol=1e-5)
    assert {step.family for step in recording.plans[-1].steps} == {"map"}


def test_a_fraction_is_no_class(device):
    def function(terms, target):
        return torch.where(torch.arange(5, device=device) == target, terms, 0).sum(1, True)

    with uncompiled():
        target = torch.tensor([[1.5], [2.0]], device=device)
        assert_agrees(function, *leaves((2, 1), device=device), target)


@pytest.mark.parametrize("rows", [2, 20])
def test_an_embedding_of_few_rows_needs_no_atomics(device, rows):
    index = torch.randint(rows, (5, 30), device=device)
    with wf.torch.record("h100") as recording:
        assert_agrees(lambda table: F.embedding(index, table, 1), *leaves((rows, 8), device=device))
    assert any("scatter" in step.operations for step in recording.plans[-1].steps) == (rows > 2)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", [(4180, 4), (2, 4, 22, 95)])
def test_a_mean_loss_divides_by_the_count_itself(device, shape, weighted):
    """bfloat16 would make 4192 of it, and so 15.75 of the mean."""
    x = torch.full(shape, -15.8125, dtype=torch.bfloat16, device=device)
    target = torch.ones_like(x[:, 0], dtype=torch.long)
    weight = x.new_ones(4) if weighted else None
    assert compiled(F.nll_loss)(x, target, weight).item() == 15.8125
