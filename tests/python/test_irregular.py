"""Running sums, sorting and packing, beside PyTorch on the CPU.

The emulator runs the array math around each library step, and checks that step's memory. Only a GPU
runs CUB, so the shapes here reach each method that src/cuda/cub chooses, from both sides.
"""

import subprocess
import sys

import numpy as np
import pytest
import torch

import warpfuse as wf
from emulator import uncompiled
from gradient_checks import EVERYWHERE, assert_near, assert_same_gradients, on, variables

FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16]
FLOATS += [torch.float32, torch.float64]
DTYPES = [torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64, *FLOATS]
# Teams of 4 and of 32, long rows taken whole, the device scan, and one and two levels of parts.
SCANNED = [(70, 2), (33, 32), (9, 33), (5, 2048), (2048, 2051), (1, 2049), (3, 2049), (1, 3000001)]
SCANNED += [(2, 2100000)]
# Each size of warp and block sort, and lists of one row, a few, and more than a radix digit counts.
SORTED = [(131, n) for n in (2, 8, 9, 32, 33, 128, 129, 256)]
SORTED += [(3, n) for n in (257, 1024, 1025, 2048, 2049, 4096, 4097)] + [(1, 4097), (1, 70001)]
SORTED += [(2, 50000), (257, 4100)]


def any_bits(shape, dtype):
    """With many ties, and every kind of value that the type has."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_floating_point:
        edges = torch.tensor([0, torch.inf, torch.nan, torch.finfo(dtype).max], dtype=torch.float64)
        edges = torch.cat([edges, -edges]).to(dtype)
    else:
        edges = torch.tensor([0, torch.iinfo(dtype).min, torch.iinfo(dtype).max], dtype=dtype)
    size = dtype.itemsize
    bits = torch.randint(256, (*shape, size), dtype=torch.uint8)
    special = edges.view(torch.uint8).view(-1, size)[torch.randint(len(edges), shape)]
    return torch.where(torch.rand(*shape, 1) < 0.3, special, bits).view(dtype).squeeze(-1)


def widest(x):
    return x.cpu().double() if x.is_floating_point() else x.cpu().long()


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    found, expected = widest(found), widest(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() & (found == 0), expected.signbit() & (expected == 0))


def sorted_stably(x, axis=-1, descending=False):
    values, order = widest(x).sort(dim=axis, descending=descending, stable=True)
    return values.to(x.dtype), order


def largest(x, k, axis=-1):
    return tuple(y.narrow(axis, 0, k) for y in sorted_stably(x, axis, descending=True))


def packed(condition, x):
    """Along the condition's last axis."""
    if condition.ndim > 1:
        return torch.stack([packed(*pair) for pair in zip(condition, x, strict=True)])
    return torch.cat([x[condition], torch.zeros_like(x[~condition])])


def families(function, *specs):
    return [step.family for step in wf.jit(function).explain(*specs, target="h200").steps]


# Running sums.


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64], ids=str)
@on("cpu", "cuda")
def test_every_way_to_scan(dtype, device):
    """Every sum and product is exact here, in whatever order."""
    for shape in SCANNED:
        terms, signs = torch.randint(-3, 4, shape), 2 * torch.randint(2, shape) - 1
        if not dtype.is_floating_point:
            terms, signs = terms * (torch.iinfo(dtype).max // 7), 3 * signs  # these wrap
        terms, signs = terms.to(dtype), signs.to(dtype)
        sums = terms.cumsum(1, dtype=dtype)
        for deterministic in (False, True)[: 1 + (shape[0] == 1)]:
            with wf.options(deterministic=deterministic):
                assert torch.equal(wf.cumulative_sum(terms.to(device), 1, dtype=dtype).cpu(), sums)
        products = wf.cumulative_prod(signs.to(device), 1, dtype=dtype)
        assert torch.equal(products.cpu(), signs.cumprod(1, dtype=dtype))


@on(*EVERYWHERE)
def test_scans_take_any_axis_and_layout(device):
    x = torch.randn(7, 5, 41).to(device)[1:, :, 1::2].permute(2, 0, 1)
    scans = wf.jit(lambda x: [wf.cumulative_sum(x, axis) for axis in (0, 1, -1)])
    for axis, found in enumerate(scans(x)):
        assert_near(found, x.double().cumsum(axis), 1e-6)
    unaligned = torch.arange(101.0, device=device)[1:]
    expected = unaligned.cumsum(0)
    wf.jit(lambda x: wf.cumulative_sum(x))(unaligned, out=unaligned)
    assert torch.equal(unaligned, expected)


@on("cpu", "cuda")
def test_the_types_of_scans(device):
    with uncompiled():
        for dtype in DTYPES:
            x = torch.randint(2, (3, 200)).to(dtype)
            exact = widest(x).cumsum(1)  # in its own type, a narrow sum would stop growing
            expected = exact.to(dtype) if dtype.is_floating_point else exact
            assert_same(wf.cumulative_sum(x.to(device), 1), expected)
        x = torch.tensor([100.9, 100.9, 3], device=device)
        assert wf.cumulative_sum(x, dtype=wf.int8).tolist() == [100, -56, -53]
        assert wf.cumulative_sum(x.int(), include_initial=True).tolist() == [0, 100, 200, 203]
        assert wf.cumulative_prod(x.int(), include_initial=True).tolist() == [1, 100, 1e4, 3e4]


@on("cpu", "cuda")
def test_a_scan_keeps_nan_and_infinity_to_what_follows_them(device):
    for shape in (2, 20), (2, 300), (2, 5000), (1, 5000):
        x = torch.ones(shape)
        x[0, shape[1] // 2], x[0, -3] = torch.inf, torch.nan
        assert_same(wf.cumulative_sum(x.to(device), 1), x.cumsum(1))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 2**24 + 5), (64, 128256)])
def test_deterministic_scans_give_the_same_bits(shape):
    torch.manual_seed(0)
    x = torch.rand(shape, device="cuda")
    assert_near(wf.cumulative_sum(x, 1), x.double().cumsum(1), 2e-5)
    with wf.options(deterministic=True):
        first = wf.cumulative_sum(x, 1)
        assert all(torch.equal(wf.cumulative_sum(x, 1), first) for _ in range(20))
    assert_near(first, x.double().cumsum(1), 2e-5)


# Sorting.


@wf.jit
def both_ways(x, axis=-1):
    return [f(x, axis, descending=down) for down in (False, True) for f in (wf.sort, wf.argsort)]


def assert_sorts(x, device, axis=-1):
    expected = (*sorted_stably(x, axis), *sorted_stably(x, axis, descending=True))
    for pair in zip(both_ways(x.to(device), axis), expected, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on("cpu", "cuda")
def test_every_way_to_sort(dtype, device):
    every_shape = device == "cuda" and dtype in (torch.uint8, *FLOATS[-3:])
    with uncompiled():
        for shape in SORTED if every_shape else [(5, 100), (2, 1000), (2, 5000)]:
            assert_sorts(any_bits(shape, dtype), device)


@on(*EVERYWHERE)
def test_sorting_along_an_inner_axis(device):
    assert_sorts(any_bits((3, 37, 5), torch.bfloat16), device, axis=1)


def test_nan_and_zeros_sort_as_in_numpy():
    x = np.array([0.0, -np.nan, -0.0, np.inf, np.nan, 0.0, -np.inf], np.float32)
    assert wf.argsort(x).tolist() == np.argsort(x, kind="stable").tolist()


@pytest.mark.gpu
def test_long_rows_are_sorted_in_several_lists():
    torch.manual_seed(0)
    x = torch.randn(5, 2**23 - 3, device="cuda")
    assert torch.equal(wf.argsort(x), x.argsort(stable=True))


@on(*EVERYWHERE)
def test_top_k(device):
    x = any_bits((3, 4501), torch.float32)
    x[1] = torch.randn(4501)
    x[2] = -torch.inf  # as low as what pads the last chunk
    x[2, -1] = 0
    for found, expected in zip(wf.top_k(x.to(device), 5), largest(x, 5), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on("cpu", "cuda")
def test_top_k_of_every_type_and_size(dtype, device):
    cases = [((40, 3), 7, 0), ((2, 4999), 1, 1), ((2, 4999), 300, 1), ((2, 4999), 400, 1)]
    if dtype == torch.float32:
        cases += [((2, 3), 3, 1), ((1, 600001), 100, 1), ((8200, 513), 4, 1)]
    with uncompiled():
        for shape, k, axis in cases:
            x = any_bits(shape, dtype)
            for pair in zip(wf.top_k(x.to(device), k, axis), largest(x, k, axis), strict=True):
                assert_same(*pair)


@on(*EVERYWHERE)
def test_a_narrow_value_is_sorted_as_it_is_rounded(device):
    x = torch.randn(4, 300).to(device, torch.bfloat16)
    found = wf.jit(lambda x: wf.top_k(x * 0.01 + 1, 20))(x)
    for pair in zip(found, largest((x.float() * 0.01 + 1).bfloat16(), 20), strict=True):
        assert_same(*pair)


# Packing.


@on(*EVERYWHERE)
def test_compress(device):
    for shape, more in ((300,), ()), ((4, 70), ()), ((50,), (3,)), ((2, 9), (2, 3)):
        condition, x = torch.rand(shape) < 0.4, torch.randn(*shape, *more)
        x[~condition] = torch.nan
        if len(shape) > 1:
            condition[0], condition[1] = True, False
        values, count = wf.compress(condition.to(device), x.to(device))
        assert_same(values, packed(condition, x))
        assert_same(count, condition.sum(-1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@on("cpu", "cuda")
def test_compress_down_columns_of_every_type(dtype, device):
    condition, x = torch.randint(3, (2500, 3)), any_bits((2500, 3), dtype)
    with uncompiled():
        values, count = wf.compress(condition.to(device), x.to(device), axis=0)
    assert_same(values, packed(condition.T != 0, widest(x).T).T.to(dtype))
    assert_same(count, condition.count_nonzero(0))


# All of them.


def everything(x):
    k = min(x.shape[-1], 2)
    scans = wf.cumulative_sum(x, -1), wf.cumulative_prod(x, -1)
    return *scans, wf.sort(x), wf.top_k(x, k)[0], wf.compress(x > 0, x)[0]


def everything_in_torch(x):
    k = min(x.shape[-1], 2)
    return x.cumsum(-1), x.cumprod(-1), x.sort()[0], x.topk(k)[0], packed(x > 0, x)


@on(*EVERYWHERE)
def test_gradients(device):
    (x,) = variables(device, (3, 11))
    with torch.no_grad():
        x[0, 4] = 0
    assert_same_gradients(wf.jit(everything), everything_in_torch, [x])


def test_second_derivatives_and_the_gradient_of_chunks():
    (x,) = variables("cpu", (2, 5), dtype=torch.float64)
    (long,) = variables("cpu", (2, 5000), dtype=torch.bfloat16)
    with uncompiled():
        assert torch.autograd.gradgradcheck(wf.jit(everything), [x])
        values, indices = wf.top_k(long, 9)
        values.sum().backward()
    assert torch.equal(long.grad, torch.zeros_like(long).scatter(1, indices, 1))


@pytest.mark.parametrize("shape", [(0,), (1,), (3, 0), (0, 3), (0, 5000), (3, 1)])
@on("cpu", "cuda")
def test_next_to_nothing(shape, device):
    x = torch.ones(shape, device=device)
    with uncompiled():
        for found in wf.jit(everything)(x):
            assert found.shape[:-1] == shape[:-1] and (found == 1).all()
        assert_same(wf.compress(x, x)[1], x.count_nonzero(-1))
        assert_same(wf.argsort(x), x.argsort())
        assert wf.top_k(x, 0)[1].shape == (*shape[:-1], 0)
        assert wf.cumulative_sum(x, -1, include_initial=True).shape[-1] == shape[-1] + 1


@on(*EVERYWHERE)
def test_inside_iterate(device):
    """On a GPU, so many steps are replayed from a graph."""
    x = torch.randint(1000, (5000,))
    expected, count = x, 40 if device == "cuda" else 5
    for _ in range(count):
        expected = (expected.cumsum(0) % 1009).argsort(stable=True)

    def step(x):
        return wf.argsort(wf.cumulative_sum(x) % 1009)

    assert_same(wf.jit(lambda x: wf.iterate(step, x, count))(x.to(device)), expected)


@on(*EVERYWHERE)
def test_a_scan_can_number_the_documents_of_a_mask(device):
    @wf.jit
    def attend(q, starts):
        document = wf.cumulative_sum(starts)
        return wf.attention(q, q, q, mask=document[:, None] == document)

    q, starts = (
        torch.randn(1, 1, 64, 64).to(device, torch.bfloat16),
        torch.rand(64).to(device) < 0.1,
    )
    document, wide = starts.cumsum(0), q.double()
    mask = document[:, None] == document
    expected = torch.nn.functional.scaled_dot_product_attention(wide, wide, wide, mask)
    assert_near(attend(q, starts), expected, 2**-6)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 50000), (3, 50000), (50, 100)])
def test_a_captured_graph_follows_new_data(shape):
    torch.manual_seed(0)
    x = torch.zeros(shape, device="cuda")
    function = wf.jit(everything)
    function(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = function(x)
    for _ in range(3):
        x.copy_(2 * torch.randint(2, shape) - 1)
        graph.replay()
        for pair in zip(found, everything_in_torch(x.cpu()), strict=True):
            assert torch.equal(pair[0].cpu(), pair[1])


@pytest.mark.gpu
def test_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("too little memory")
    length = 2**31 + 4096

    @wf.jit
    def ends(one):
        x = wf.astype(wf.arange(length) % 3 + one, wf.int32)
        sums = wf.cumulative_sum(x, dtype=wf.int32)[-6:]
        return sums, wf.argsort(wf.astype(x, wf.uint8).reshape(-1, 4096))[-1]

    sums, order = ends(torch.ones((), dtype=torch.int64, device="cuda"))
    counts = torch.arange(length - 5, length + 1)
    assert_same(sums, (counts // 3 * 6 + counts % 3 * (counts % 3 + 1) // 2).int())
    assert_same(order, (torch.arange(length - 4096, length) % 3).argsort(stable=True))


def test_plans():
    assert families(wf.cumulative_sum, wf.spec(2**28)) == ["library"]
    assert families(lambda x: wf.top_k(x, 8), wf.spec((65536, 128))) == ["library", "map"]
    assert families(lambda x: wf.top_k(x, 1)[1], wf.spec((64, 128256))).count("library") == 0
    logits = wf.spec((64, 128256))
    report = wf.jit(lambda x: wf.top_k(x, 50)).explain(logits, target="h200")
    assert sum(step.bytes for step in report.steps) < 1.2 * 4 * 64 * 128256
    assert report.workspace_bytes < 2**22


def test_bad_arguments():
    rows, huge = wf.spec((2, 3)), wf.spec(2**31)
    for function, spec, message in [
        (wf.cumulative_sum, rows, "cumulative_sum: .* needs an axis"),
        (lambda x: wf.sort(x, 2), rows, "sort: .*axis 2"),
        (wf.argsort, wf.spec(()), "argsort: .*axis"),
        (wf.sort, huge, r"sort: .*2\^31 - 1"),
        (lambda x: wf.top_k(x, 2), huge, r"top_k: .*2\^31 - 1"),
        (lambda x: wf.top_k(x, 4), rows, "top_k: k is 4"),
        (lambda x: wf.top_k(x, -1), rows, "top_k: k is -1"),
        (lambda x: wf.compress(x[0] > 0, x), rows, "compress: .* must begin with"),
        (lambda x: wf.compress(x[:, 0] > 0, x, 1), rows, "compress: .*axis 1"),
    ]:
        with pytest.raises(wf.Error, match=message):
            families(function, spec)


def test_the_cuda_runtime_inside_is_hidden_and_idle():
    script = """
import ctypes, warpfuse
assert not hasattr(ctypes.CDLL(warpfuse._core.__file__), "cudaLaunchKernel")
assert "libcuda" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
