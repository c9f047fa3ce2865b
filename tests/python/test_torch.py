"""What PyTorch needs beyond memory: autograd, streams, its allocator and CUDA graphs."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import warpfuse as wf
from libraries import assert_close, gpu

double = wf.jit(lambda x: x + x)
# The product lies in a workspace between two steps.
chain = wf.jit(lambda x, w: wf.nn.softmax(wf.tanh(x) @ w))


def ones(device, **options):
    return torch.ones(4, 6, device=device, **options)


def test_a_result_is_never_silently_detached(device):
    x = ones(device, requires_grad=True)
    calls = [
        lambda: double(x),
        lambda: double(x * 2),
        lambda: wf.concat([x.detach(), x]),
        wf.jit(lambda: x + x),
    ]
    for call, slope in zip(calls, (2, 4, 1, 2), strict=True):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert not call().requires_grad
        (gradient,) = torch.autograd.grad(call().sum(), x)
        assert torch.equal(gradient, ones(device) * slope)
    assert len(double.explain(x).steps) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_never_silently_dropped():
    x = ones("cpu")
    with forward_ad.dual_level():
        assert torch.equal(double(x), x * 2)
        with pytest.raises(wf.Error, match="no forward-mode gradients"):
            double(forward_ad.make_dual(x, x))


def test_out_that_autograd_tracks_is_refused(device):
    parameter = torch.nn.Parameter(ones(device))
    for out in (parameter, parameter * 1):
        with pytest.raises(wf.Error, match="autograd tracks"):
            double(ones(device), out=out)
        assert torch.equal(out, ones(device))
    with torch.no_grad():  # as an optimiser does
        double(parameter, out=parameter)
    assert torch.equal(parameter, ones(device) * 2)


def test_autograd_notices_a_write_to_a_saved_tensor(device):
    saved = ones(device)
    loss = (ones(device, requires_grad=True) * saved).sum()
    double(ones(device), out=saved.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():  # these tensors have no version
        assert torch.equal(double(saved, out=ones(device)), ones(device) * 4)


def test_a_lazily_negated_tensor(device):
    negated = torch.complex(ones(device), ones(device)).conj().imag
    assert negated.is_neg()
    assert torch.equal(double(negated), ones(device) * -2)
    with pytest.raises(wf.Error, match="resolve_neg"):
        double(ones(device), out=negated)


def test_tensors_with_no_plain_memory_are_refused():
    x = ones("cpu")
    for call in (
        lambda: double(x.to_sparse()),
        lambda: double(torch._efficientzerotensor(4)),
        lambda: torch.vmap(double)(x),
    ):
        with pytest.raises(wf.Error) as raised:
            call()
        assert "\n" not in str(raised.value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_recorder_that_would_miss_the_call_is_refused():
    x = ones("cpu")
    if hasattr(torch.jit, "trace"):  # the newest releases have none
        with pytest.raises(wf.Error, match="cannot record"):
            torch.jit.trace(lambda x: double(x), x)
    with pytest.raises(wf.Error, match="cannot record"):
        make_fx(lambda x: double(x))(x)
    with FlopCounterMode(display=False):  # a mode that only watches
        assert torch.equal(double(x), x * 2)


def test_results_are_ordinary_tensors(device):
    result = double(ones(device).T)
    assert result.stride() == (4, 1)
    result.resize_(100)
    assert result.numel() == 100


@gpu
def test_results_and_workspaces_come_from_torchs_allocator():
    x, w = torch.randn(1024, 512, device="cuda"), torch.randn(512, 512, device="cuda")
    workspace = chain.explain(x, w).workspace_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = chain(x, w)
    assert workspace > 0
    assert torch.cuda.memory_allocated() - before == result.nbytes
    assert torch.cuda.max_memory_allocated() - before >= result.nbytes + workspace
    assert_close(result, torch.softmax(torch.tanh(x.double()) @ w.double(), -1).cpu(), 1e-4)


@gpu
def test_a_call_is_queued_on_the_current_stream_and_does_not_wait():
    x, stream = ones("cuda"), torch.cuda.Stream()

    def queue(cycles):
        torch.cuda._sleep(cycles)
        x.add_(1)
        return double(x)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        queue(1)  # loading a kernel, or growing a pool, may wait for the GPU
        stream.synchronize()
        result = queue(2_000_000_000)
        assert not stream.query()
        stream.synchronize()
    assert torch.equal(result, ones("cuda") * 6)


@gpu
def test_a_captured_graph_replays_on_new_inputs():
    x, w = torch.randn(64, 128, device="cuda"), torch.randn(128, 256, device="cuda")
    chain(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(x, w)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(result, chain(x, w))


@gpu
def test_a_graph_outlives_its_function_and_draws_new_numbers():
    x, graph = torch.zeros(4096, device="cuda"), torch.cuda.CUDAGraph()
    noisy = wf.jit(lambda x: x + wf.random.uniform(x.shape))
    noisy(x)
    with torch.cuda.graph(graph):
        result = noisy(x)
    del noisy
    graph.replay()
    first = result.clone()
    graph.replay()
    assert (first != result).float().mean() > 0.99
    assert 0.45 < result.mean() < 0.55


@gpu
def test_a_first_call_may_be_captured():
    x, graph = ones("cuda"), torch.cuda.CUDAGraph()
    double(x)  # starts Warpfuse on this GPU
    with torch.cuda.graph(graph):
        result = wf.jit(lambda x: wf.maximum(x * x, x) + x)(x)
    x.fill_(3)
    graph.replay()
    assert torch.equal(result, ones("cuda") * 12)


@gpu
def test_a_workspace_too_large_names_its_size():
    too_large = wf.jit(lambda x: wf.max(x @ x.mT))
    x = torch.ones(2**19, 64, device="cuda")
    with pytest.raises(wf.Error, match=f"{too_large.explain(x).workspace_bytes} bytes"):
        too_large(x)
    assert too_large(x[:8]).item() == 64


@gpu
def test_a_call_runs_on_its_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert torch.equal(double(ones("cuda:1")), ones("cuda:1") * 2)
    assert torch.cuda.current_device() == 0


@gpu
def test_past_two_to_the_31_elements():
    swiglu = wf.jit(lambda g, u: wf.nn.silu(g) * u)
    g, u = (torch.randn(58_300, 36_864, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    result = swiglu(g, u, out=torch.full_like(g, torch.nan))
    for rows in (slice(None, 64), slice(-64, None)):
        assert torch.equal(result[rows], swiglu(g[rows].clone(), u[rows].clone()))
    assert not wf.any(wf.isnan(result))
    del g, u, result
    torch.cuda.empty_cache()
