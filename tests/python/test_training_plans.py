"""What training costs on an H200, in traffic, memory and launches, as `explain` reports it."""

import math

import pytest
import torch

import warpfuse as wf
from gradient_checks import adamw
from warpfuse import masks, nn


def variable(*shape, dtype=torch.bfloat16):
    """Its memory is never touched."""
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def stored(report):
    """The shapes of what is kept beside the inputs and outputs."""
    return [k.spec.shape for k in report.kept if not k.name.startswith(("input", "output"))]


@pytest.mark.parametrize(
    ("norm", "width", "parameters"), [(nn.layer_norm, 4096, 2), (nn.rms_norm, 768, 1)]
)
def test_a_norms_backward_pass_reads_its_inputs_once(norm, width, parameters):
    x = variable(32768, width)
    report = norm.explain(x, *(variable(width) for _ in range(parameters)), target="h200")
    assert set(stored(report)) == {(32768, 1)}
    # It reads x and the output's gradient, and writes x's.
    assert sum(step.bytes for step in report.backward.steps) < 3.3 * x.nbytes, report
    assert not any(step.spill_bytes for step in report.backward.steps), report


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_logits_take_no_more_memory_for_more_tokens(reduction):
    width, classes, chunk = 64, 32768, 1024

    def memory(tokens):
        arrays = variable(tokens, width), variable(classes, width), torch.empty(tokens).long()
        report = nn.linear_cross_entropy.explain(
            *arrays, reduction=reduction, chunk_size=chunk, target="h200"
        )
        kept = sum(4 * math.prod(shape) for shape in stored(report))
        return kept + max(report.workspace_bytes, report.backward.workspace_bytes)

    few, many = memory(4 * chunk), memory(16 * chunk)
    assert few < 2 * 4 * chunk * classes
    assert many - few < 2 * chunk * classes  # less than one of the twelve further chunks


def test_attention_by_definition_goes_back_in_memory_linear_in_the_length():
    def workspace(length):
        x = variable(1, 8, length, 64, dtype=torch.float32)
        report = wf.attention.explain(x, x, x, masks.causal(), target="h200")
        assert all(math.prod(shape) <= x.numel() for shape in stored(report))
        return report.backward.workspace_bytes

    assert 0 < workspace(16384) <= 4 * workspace(4096)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_attentions_backward_kernels_do_not_spill(size):
    x = variable(1, 16, 8192, size)
    report = wf.attention.explain(x, x, x, masks.causal(), target="h200")
    steps = report.backward.steps
    assert any("attention" in step.family for step in steps), report
    assert not any(step.spill_bytes for step in steps), report
    assert report.backward.workspace_bytes < 3 * x.nbytes, report


def test_adamw_over_a_whole_model_takes_a_few_launches():
    norm, products = [(768,)] * 2, [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    layer = [*norm, *norm, *products, *(shape[1:] for shape in products)]
    shapes = [(50257, 768), (1024, 768), *layer * 12, *norm]
    assert len(shapes) == 148
    *state, gradients = ([torch.empty(shape) for shape in shapes] for _ in range(4))
    report = adamw.explain(*state, gradients, 1e-3, 3.0, out=tuple(state), target="h200")
    assert len(report.steps) <= 6, report
    assert report.workspace_bytes < 2**20, report
    # It reads four arrays for each parameter, and writes three.
    assert sum(step.bytes for step in report.steps) < 7.1 * sum(g.nbytes for g in gradients)


def test_dropout_and_activations_are_recomputed():
    function = wf.jit(lambda g, u: nn.dropout(nn.silu(g) * u, 0.1))
    report = function.explain(variable(512, 512), variable(512, 512), target="h200")
    assert all(math.prod(shape) <= 2 for shape in stored(report)), report
    assert len(report.backward.steps) == 1, report


def test_a_transformer_block_keeps_only_products_their_operands_and_statistics():
    tokens, width = 512, 128

    @wf.jit
    def block(x, qkv, out, up, down):
        heads = nn.linear(nn.rms_norm(x), qkv).reshape(1, tokens, 3, 2, 64)
        mixed = wf.attention(*wf.permute_dims(heads, (2, 0, 3, 1, 4)), masks.causal())
        x = x + nn.linear(wf.moveaxis(mixed, 1, 2).reshape(x.shape), out)
        return x + nn.linear(nn.gelu(nn.linear(nn.rms_norm(x), up)), down)

    weights = (variable(m * width, n * width) for m, n in [(3, 1), (1, 1), (4, 1), (1, 4)])
    report = block.explain(variable(tokens, width), *weights, target="h200")
    # Two norms, q, k and v, attention, the skip connection, and both sides of the activation.
    assert sum(map(math.prod, stored(report))) // (tokens * width) <= 2 + 3 + 1 + 1 + 8, report


def test_a_table_of_distances_and_slopes_get_their_gradients_from_sums_in_the_kernel():
    x, table = wf.spec((1, 16, 8192, 64), wf.bfloat16), wf.spec((16, 2 * 8192))

    def loss(table, slopes, x):
        def score(s, b, h, i, j):
            return s + table[h, i - j + 8192] + slopes[h] * (j - i)

        return wf.sum(wf.attention(x, x, x, score=score))

    report = wf.grad(loss, (0, 1)).explain(table, wf.spec(16), x, target="h200")
    families = [step.family for step in report.steps]
    assert (families.count("attention"), families.count("library")) == (3, 0), report
    assert report.workspace_bytes < 8192**2, report


@pytest.mark.parametrize(("chunk_size", "most"), [(2048, 2e9), (None, 2.5e9)])
def test_a_loss_sums_the_weights_gradient_where_it_is_kept(chunk_size, most):
    x, w = (torch.empty(n, 2048, dtype=torch.bfloat16, requires_grad=True) for n in (8192, 128256))
    labels = wf.spec(8192, wf.int64)
    report = wf.nn.linear_cross_entropy.explain(x, w, labels, chunk_size=chunk_size, target="h200")
    kept = sum(value.extra_bytes for value in report.kept)
    assert kept + max(report.workspace_bytes, x.nbytes + w.nbytes) < most, report


def test_column_sums_join_their_norm_in_every_layer():
    def backward(dy, x, w):
        sums = []
        for layer in x:
            _, pullback = wf.vjp(wf.nn.layer_norm, layer, w[0], w[1])
            dx, *parameters = pullback(dy)
            sums += [*parameters, dx.sum(0)]
            dy = dx @ w
        return sums, dy

    rows, w = wf.spec((16384, 768), wf.bfloat16), wf.spec((768, 768), wf.bfloat16)
    steps = wf.jit(backward).explain(rows, [rows] * 3, w, target="h100").steps
    whole_passes = [s for s in steps if s.family == "reduce" and s.bytes > 2 * 16384 * 768 * 2]
    assert len(whole_passes) == 3
