"""`nn.moe` against a loop over the experts in float64, and against transformers."""

import functools
import math

import pytest
import torch
from torch import bfloat16, float32
from torch.nn import functional
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import warpfuse as wf
from gradient_checks import EVERYWHERE, KERNELS, assert_near, assert_same_gradients, on, variables
from quantized import E4M3, expanded

pytestmark = pytest.mark.both_paths


def by_expert(x, logits, gate, up, down, top_k, normalize=True, activation=functional.silu):
    picks = logits.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    picked = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, picks, True)
    weights = logits.softmax(-1) * picked
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return sum(
        weights[..., e, None] * ((activation(x @ gate[e].mT) * (x @ up[e].mT)) @ down[e].mT)
        for e in range(len(gate))
    )


def shapes_of(tokens, experts, width, hidden):
    into = (experts, hidden, width)
    return (*tokens, width), (*tokens, experts), into, into, (experts, width, hidden)


def layer(device, tokens, experts=6, width=40, hidden=24, dtype=bfloat16):
    return variables(device, *shapes_of(tokens, experts, width, hidden), dtype=dtype)


def assert_like_the_loop(inputs, top_k, **options):
    ours, loop = (functools.partial(f, top_k=top_k, **options) for f in (wf.nn.moe, by_expert))
    return assert_same_gradients(ours, loop, inputs)


@pytest.mark.parametrize(
    ("tokens", "top_k", "normalize", "dtype"),
    [((3, 131), 3, True, bfloat16), ((5,), 6, False, float32)],
)
@on(*EVERYWHERE)
def test_values_and_gradients(tokens, top_k, normalize, dtype, device):
    assert_like_the_loop(layer(device, tokens, dtype=dtype), top_k, normalize=normalize)


@pytest.mark.parametrize("tokens", [(), (2048,)])
@on("cpu", "cuda")
def test_one_token_and_whole_chunks(tokens, device):
    assert_like_the_loop(layer(device, tokens, dtype=float32), 1, normalize=False)


@on(*EVERYWHERE)
def test_ties_send_every_token_to_the_lowest_experts(device):
    inputs = layer(device, (3, 131))
    inputs[1].detach().zero_()[..., 0] = -1
    for gradient in assert_like_the_loop(inputs, 3, normalize=True)[2:]:
        assert gradient.flatten(1).any(1).tolist() == [False, True, True, True, False, False]


@torch.no_grad()
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@on(*EVERYWHERE)
def test_logits_that_are_not_finite_spoil_no_other_token(bad, device):
    x, logits, *weights = layer(device, (9,))
    logits[2] = logits[4, 1] = logits[6, :5] = bad
    found = wf.nn.moe(x, logits, *weights, 3)
    exact = by_expert(*(a.double() for a in (x, logits, *weights)), 3)
    spoilt = exact.isnan()
    assert spoilt.any(1).sum() == (1 if bad < 0 else 3)
    assert torch.equal(found.isnan(), spoilt)
    assert_near(found[~spoilt], exact[~spoilt], 2**-6)


def test_the_lowest_float_is_likelier_than_minus_infinity():
    x, _, *weights = layer("cpu", (), dtype=float32)
    logits = torch.tensor([-math.inf] * 5 + [torch.finfo(float32).min])
    assert_near(wf.nn.moe(x, logits, *weights, 2), by_expert(x, logits, *weights, 2), 2e-5)


@on(*EVERYWHERE)
def test_no_tokens(device):
    inputs = layer(device, (2, 0))
    y = wf.nn.moe(*inputs, 2)
    assert (y.shape, y.dtype) == ((2, 0, 40), bfloat16)
    for gradient, x in zip(torch.autograd.grad(y.sum(), inputs), inputs, strict=True):
        assert torch.equal(gradient, torch.zeros_like(x))


def test_an_activation_with_a_parameter():
    def with_slope(moe, sigmoid):
        return lambda slope, *inputs: moe(*inputs, 2, activation=lambda g: g * sigmoid(slope * g))

    inputs = variables("cpu", (24,)) + layer("cpu", (7,), dtype=float32)
    ours, loop = with_slope(wf.nn.moe, wf.nn.sigmoid), with_slope(by_expert, torch.sigmoid)
    assert_same_gradients(ours, loop, inputs)


@torch.no_grad()
@pytest.mark.parametrize("normalize", [False, True])
@on("cpu", "cuda")
def test_the_block_of_qwen3(normalize, device):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 12}
    config = Qwen3MoeConfig(**sizes, num_experts_per_tok=4, norm_topk_prob=normalize)
    block = Qwen3MoeSparseMoeBlock(config).to(device)
    for parameter in block.parameters():
        parameter.normal_(std=0.2)
    x = torch.randn(2, 19, 32, device=device)
    gate, up = block.experts.gate_up_proj.chunk(2, 1)
    found = wf.nn.moe(x, x @ block.gate.weight.mT, gate, up, block.experts.down_proj, 4, normalize)
    assert_near(found, block(x), 2e-5)


@pytest.mark.parametrize(("dtype", "error"), [(E4M3, 0.06), (torch.int8, 0.01)])
@on(*KERNELS)
def test_quantized_weights(dtype, error, device):
    x, logits, *weights = layer(device, (21,), 3, 256, 144)
    pairs = [wf.quantize(w.detach() / 16, dtype, (128, 128)) for w in weights]
    exact = [values.double() * expanded(s, (128, 128), values.shape) for values, s in pairs]

    def results(y):
        return y, *torch.autograd.grad(y.square().sum(), (x, logits))

    found = results(wf.nn.moe(x, logits, *pairs, 2))
    wanted = results(by_expert(x.double(), logits.double(), *exact, 2))
    for ours, right in zip(found, wanted, strict=True):
        assert ours.dtype == bfloat16
        assert (ours - right).norm() < error * right.norm()


def test_bad_arguments():
    x, logits, gate, up, down = layer("cpu", (5,))
    for arguments, message in [
        ((x, logits[1:], gate, up, down, 2), r"the logits \[4, 6\]"),
        ((x.int(), logits, gate, up, down, 2), "floats"),
        ((x, logits, gate[1:], up[1:], down[1:], 2), "6 experts"),
        ((x, logits, gate, up, down.mT, 2), r"down \[6, 24, 40\]"),
        ((x, logits, gate[0], up, down, 2), r"gate \[24, 40\]"),
        ((x, logits, (gate,), up, down, 2), "values and scales"),
        ((x, logits, gate, up, down, 0), "top_k is 0"),
        ((x, logits, gate, up, down, 7), "top_k is 7"),
        ((x, logits, gate, up, down, 2, True, wf.sum), "the activation turns"),
        ((x, logits, gate, up, down, 2, True, "gelu"), "must be a function"),
    ]:
        with pytest.raises(wf.Error, match=f"moe: .*{message}"):
            wf.nn.moe(*arguments)


def plan(function, tokens):
    specs = [wf.spec(shape, bfloat16) for shape in shapes_of((tokens,), 128, 2048, 768)]
    return wf.jit(function).explain(*specs, target="h200")


def top_8(*inputs):
    return wf.nn.moe(*inputs, 8)


def test_the_plan():
    report, row_bytes = plan(top_8, 8192), 8192 * 8 * 2048 * 2
    large = [step.family for step in report.steps if step.bytes > 2**22]
    assert large == ["map", "matmul", "matmul", "reduce"]
    assert len(report.steps) <= 17
    assert report.workspace_bytes < 1.4 * row_bytes
    assert not any(step.spill_bytes for step in report.steps)


def test_a_new_batch_size_shares_its_kernels():
    first, second = ([step.source for step in plan(top_8, n).steps] for n in (20, 29))
    assert first == second


def test_gradients_add_nothing_atomically():
    gradients = wf.grad(lambda *inputs: wf.sum(top_8(*inputs) ** 2), (0, 1, 2, 3, 4))
    assert not any("atomic" in step.source for step in plan(gradients, 16).steps)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 8192])
def test_many_experts_give_the_same_bits_twice(tokens):
    torch.manual_seed(0)
    inputs = layer("cuda", (tokens,), 128, 256, 96)
    assert_like_the_loop(inputs, 8)

    def results():
        y = wf.nn.moe(*inputs, 8)
        return y, *torch.autograd.grad(y, inputs, y.detach())

    assert all(map(torch.equal, results(), results()))


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_follows_new_routing():
    torch.manual_seed(0)
    inputs = layer("cuda", (700,), 16, 256, 128)
    wf.nn.moe(*inputs, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = wf.nn.moe(*inputs, 2)
    for favour in (0, 9, 0):
        inputs[1].normal_()[:, 5] += favour
        graph.replay()
        assert_near(found, by_expert(*(x.double() for x in inputs), 2), 2**-6)
