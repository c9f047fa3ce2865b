"""What float32 arithmetic makes exactly zero or equal stays so in kernels with narrow results."""

import pytest
import torch

import warpfuse as wf
from gradient_checks import EVERYWHERE, on

narrow = torch.bfloat16


def values(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return (torch.rand(4096, generator=generator) * 20 + 0.1).to(device, dtype)


def by_hand(x):
    return 1 / (1 + wf.exp(-x))


# Each is zero where a == c.
ZEROS = {
    "squares": lambda a, c: wf.sqrt(a * a - c * c),
    "one less a quotient": lambda a, c: wf.sqrt(1 - a / c),
    "tenths": lambda a, c: a * 0.1 - c * 0.1,
    "tenths compared": lambda a, c: a * 0.1 - c * 0.1 != 0,
    "a negated term": lambda a, c: a * 0.3 + -c * 0.3,
    "a sum of terms": lambda a, c: wf.sum(wf.stack([a / c, -wf.ones_like(a)]), 0),
    "a logarithm": lambda a, c: wf.log(a / c),
    "a logarithm's edge": lambda a, c: wf.exp(wf.log1p(-a / c)),
    "a whole quotient": lambda a, c: 4 * a / c - 4,
    "a function of one": lambda a, c: wf.exp(4 * a / c) - wf.exp(c * 0 + 4),
    "two exponentials": lambda a, c: 1 - (1 + wf.exp(a)) / (1 + wf.exp(c)),
    "a sigmoid by hand": lambda a, c: wf.nn.sigmoid(a) - by_hand(c),
    "a saturated sigmoid": lambda a, c: wf.sqrt(1 - wf.exp(a + 20) / (1 + wf.exp(c + 20))),
}


@on(*EVERYWHERE)
@pytest.mark.parametrize("dtype", [torch.float32, narrow])
def test_zeros(device, dtype):
    a = values(device, dtype)
    # Apart, so that no formula makes another's parts exact by sharing them.
    copies = [(a.clone(), a.clone()) for _ in ZEROS]

    @wf.jit
    def each(copies):
        pairs = zip(ZEROS.values(), copies, strict=True)
        return [wf.astype(formula(*operands), narrow) for formula, operands in pairs]

    wrong = [name for name, result in zip(ZEROS, each(copies), strict=True) if result.any()]
    assert not wrong


@on(*EVERYWHERE)
def test_a_quotient_compared_with_its_value(device):
    y = torch.arange(1, 257, device=device).to(narrow)
    assert wf.jit(lambda x, y: x / y - 4 >= 0)(4 * y, y).all()


@on(*EVERYWHERE)
def test_a_scaled_row_less_its_scaled_maximum(device):
    x = torch.full((4, 300), -1e9, dtype=narrow, device=device)
    terms = wf.jit(lambda x: wf.exp(x * 0.1 - wf.max(x, -1, keepdims=True) * 0.1))(x)
    assert (terms == 1).all()


@on(*EVERYWHERE)
def test_a_constant_row_less_its_mean(device):
    x = torch.arange(1, 200, device=device).to(narrow)[:, None].repeat(1, 41)
    assert not wf.jit(lambda x: x - wf.mean(x, -1, keepdims=True))(x).any()
    assert not wf.nn.layer_norm(x).any()


@on(*EVERYWHERE)
@pytest.mark.parametrize("divisor", [30.0, -7.0, 65535.0, 0.1, 2.0**-130, 3e38])
def test_division_by_one_number_rounds_as_division_does(device, divisor):
    x = torch.cat([values("cpu") * min(divisor, 1e30), torch.tensor([0, torch.inf, -torch.inf])])
    quotient = (x / torch.full_like(x, divisor)).to(device)

    def gaps(x, quotient, argument):
        gaps = x / divisor - wf.clip(quotient, -99, 99), wf.tanh(x / argument) - wf.tanh(quotient)
        return [wf.astype(gap, narrow) for gap in gaps]

    plain, capped = wf.jit(gaps)(x.to(device), quotient, divisor)
    assert not plain[:-2].any() and not capped.any()
    assert plain[-2:].tolist() == quotient[-2:].tolist()


@on(*EVERYWHERE)
def test_a_function_agrees_with_its_own_float32_result(device):
    def both(a, c):
        results = wf.exp(a), wf.tanh(a / 9)
        gaps = results[0] - wf.exp(c), results[1] - wf.tanh(c / 9)
        return results, [wf.astype(gap, narrow) for gap in gaps]

    _, gaps = wf.jit(both)(values(device), values(device))
    assert not any(gap.any() for gap in gaps)


@on(*EVERYWHERE)
def test_functions_stay_within_their_ranges(device):
    x = torch.cat([torch.zeros(1), torch.logspace(-12, 3, 20_000)]).to(device)

    def edges(x):
        gaps = wf.exp(x) - 1, 1 - wf.exp(-x), 1 - wf.tanh(x), 1 - wf.nn.sigmoid(x)
        return [wf.astype(wf.sqrt(gap), narrow) for gap in (*gaps, x - wf.nn.silu(x))]

    assert not any(root.isnan().any() for root in wf.jit(edges)(x))


@pytest.mark.parametrize(
    ("formula", "instruction"),
    [
        (lambda a, b: a * b - b * b * 3, "fmaf"),  # two bfloat16 have an exact product
        (lambda a, b: wf.nn.gelu(a, approximate="tanh"), "fmaf"),  # its terms have one sign
        (lambda a, b: wf.exp(a) / b, "fast_divide("),
        (lambda a, b: wf.nn.silu(a) + b, "fast_logistic"),
        (lambda a, b: wf.tanh(a / b[0]) - b, "fast_divide_by_shared"),
    ],
)
def test_fast_instructions_remain_where_they_change_nothing(formula, instruction):
    x = wf.spec(4096, wf.bfloat16)
    (kernel,) = wf.jit(formula).explain(x, x, target="h100").steps
    assert instruction in kernel.source
