"""What the forward kernel does from one tile to the next: guessed peaks, and staged tables."""

import pytest
import torch

import warpfuse as wf
from gradient_checks import KERNELS, on
from test_attention import assert_close, definition, randn

pytestmark = pytest.mark.both_paths


@pytest.mark.parametrize(
    ("dtype", "queries", "size"),
    [
        (torch.bfloat16, 130, 128),
        (torch.float16, 130, 48),
        (torch.bfloat16, 2, 64),
        (torch.float16, 64, 384),
    ],
)
@on(*KERNELS)
def test_a_late_score_may_pass_the_peak_by_any_amount(device, dtype, queries, size):
    q, k, v = randn(device, (1, 8, queries, size), *[(1, 8, 500, size)] * 2, dtype=dtype)
    # Only some queries meet the key that stands out, which is in neither end's tile.
    q[..., 0], k[..., 0] = 0, 0
    q[:, :, ::23, 0] = size**0.5
    k[:, :, 200, 0] = torch.tensor([0, 5, 9, 15, 30, 100, 3000, -3000], device=device)
    values, lse = wf.attention(q, k, v, return_lse=True)
    right = definition(q, k, v)
    assert_close(values, right[0])
    assert_close(lse, right[1], dtype)


@pytest.mark.parametrize("length", [49, 150])
@on(*KERNELS)
def test_a_table_that_the_batch_entry_chooses_is_staged(device, length):
    """As in Swin, whose windows take turns among a few masks."""
    shapes = *[(6, 2, length, 32)] * 3, (2, length, length), (3, length, length)
    *inputs, by_head, by_window = arguments = randn(device, *shapes, dtype=torch.bfloat16)

    @wf.jit
    def attend(q, k, v, by_head, by_window):
        scores = (q @ k.mT / 4 + by_head).reshape(2, 3, 2, length, length) + by_window[:, None]
        return wf.nn.softmax(scores.reshape(6, 2, length, length)) @ v

    bias = by_head.double() + by_window.repeat(2, 1, 1)[:, None]
    assert_close(attend(*arguments), definition(*inputs, bias=bias, scale=0.25)[0])
    step = attend.explain(*arguments, target="h100").steps[-1]
    assert step.family == "attention"
    assert step.source.count("StagedArray<") == 2


@pytest.mark.emulate_as("a100", shape=(100,))
@pytest.mark.parametrize("shape", [(100,), (130, 100)])
@on(*KERNELS)
def test_a_factor_is_not_read_past_the_last_key(device, shape):
    shapes = (1, 1, 130, 64), *[(1, 1, 100, 64)] * 2, shape
    q, k, v, factor = inputs = randn(device, *shapes, dtype=torch.bfloat16)
    attend = wf.jit(
        lambda q, k, v, g: (wf.nn.softmax(q @ k.mT / 8) * g / (100 - wf.arange(100))) @ v
    )
    weights = (q.double() @ k.double().mT / 8).softmax(-1) / torch.arange(100, 0, -1, device=device)
    assert_close(attend(*inputs), weights * factor @ v.double())
    assert attend.explain(*inputs, target="h100").steps[-1].family == "attention"


@on(*KERNELS)
def test_a_large_factor_does_not_overflow_float16(device):
    q, k, v = randn(device, (1, 1, 130, 64), *[(1, 1, 512, 64)] * 2, dtype=torch.float16)
    q[:], k[..., 0] = 0, 0
    q[..., 0], k[:, :, 200, 0] = 8, 4
    found = wf.jit(lambda q, k, v: (wf.nn.softmax(q @ k.mT / 8) * 4096) @ v)(q, k, v)
    assert_close(found / 4096, definition(q, k, v)[0])


def windows(q, k, v, table, index):
    bias = wf.permute_dims(table[index.reshape(-1)].reshape(49, 49, 3), (2, 0, 1))
    return wf.nn.softmax(q @ k.mT / 4 + bias) @ v


@on(*KERNELS)
def test_a_table_with_its_heads_last_is_staged(device):
    *inputs, table = randn(device, *[(4, 3, 49, 32)] * 3, (169, 3), dtype=torch.bfloat16)
    arguments = *inputs, table, torch.randint(169, (49, 49), device=device)
    bias = table[arguments[-1]].permute(2, 0, 1)
    assert_close(wf.jit(windows)(*arguments), definition(*inputs, bias=bias, scale=0.25)[0])
    assert "StagedArray<" in wf.jit(windows).explain(*arguments, target="h100").steps[-1].source


def test_short_rows_that_learn_a_table_stay_products():
    specs = *[wf.spec((4096, 3, 49, 32), wf.bfloat16)] * 3, wf.spec((169, 3), wf.bfloat16)
    gradients = wf.jit(wf.grad(lambda *x: wf.sum(windows(*x) ** 2), (0, 1, 2, 3)))
    report = gradients.explain(*specs, wf.spec((49, 49), wf.int64), target="h100")
    assert "attention" not in {step.family for step in report.steps}
