"""Each tile of the mma.sync kernels compiles for GPUs other than Hopper, and spills nothing."""

import re

import pytest

import warpfuse as wf

SHARED_KB = {"a100": 163, "rtx3090": 99, "l40s": 99, "b200": 227, "rtx5090": 99}
SIZES = (64, 96, 128, 256)
E4M3 = wf.float8_e4m3fn
CAUSAL = wf.masks.causal()


def half(*shape):
    return wf.spec(shape, wf.bfloat16)


@pytest.fixture
def compiled(request):
    """A family's steps for one target. With `--every-target`, the others are checked too."""

    def steps(family, function, specs, target, others):
        every = request.config.getoption("every_target")
        found = {}
        for name in {target, *others} if every else {target}:
            report = wf.jit(function).explain(*specs, target=name)
            found[name] = [step for step in report.steps if step.family == family]
            assert found[name], report
            assert all(step.shared_bytes <= SHARED_KB[name] * 1024 for step in found[name]), report
        spills = {name: [step.spill_bytes for step in own] for name, own in found.items()}
        assert not any(map(any, spills.values())), spills
        return found[target]

    return steps


def causal(q, k, v):
    return wf.attention(q, k, v, CAUSAL)


def paged(size, dtype):
    pages, table = wf.spec((4096, 16, 2, size), dtype), wf.spec((64, 64), wf.int32)
    specs = half(64, 8, size), pages, pages, table, wf.spec(64, wf.int32)
    return lambda *x: wf.paged_attention(*x, mask=CAUSAL), specs


ATTENTION = {
    "forward": lambda size: (wf.attention, [half(4, 8, 4096, size)] * 3),
    "causal and backward": lambda size: (
        wf.grad(lambda *x: wf.sum(causal(*x) ** 2), (0, 1, 2)),
        [half(4, 8, 4096, size)] * 3,
    ),
    "decode": lambda size: (wf.attention, [half(8, 8, 1, size), *[half(8, 2, 4096, size)] * 2]),
    "paged": lambda size: paged(size, wf.bfloat16),
    "paged FP8": lambda size: paged(size, E4M3),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(compiled, name, size):
    turn = list(ATTENTION).index(name) + SIZES.index(size)
    compiled("attention", *ATTENTION[name](size), list(SHARED_KB)[turn % len(SHARED_KB)], SHARED_KB)


def gelu(x, w):
    return wf.nn.gelu(x @ w.mT)


def gated(x, gate, up):
    return wf.nn.silu(x @ gate.mT) * (x @ up.mT)


def scaled(x, x_scales, w, scales):
    return wf.scaled_matmul(x, x_scales, w.mT, scales.mT)


def int4(x, w, scales):
    return wf.scaled_matmul(x, None, w.mT, scales.mT, b_format="int4")


def in_blocks(dtype, rows, block_rows=1):
    return wf.spec((rows, 4096), dtype), wf.spec((rows // block_rows, 32))


PRODUCTS = {
    "large": (gelu, [half(16384, 2048)] * 2),
    "small": (gelu, [half(512, 256)] * 2),
    "paired": (gated, [half(8192, 2048)] * 3),
    "odd rows": (lambda x, w: x @ w.mT, [half(8192, 768), half(50257, 768)]),
    "reduced": (
        lambda x, w, labels: wf.nn.cross_entropy(x @ w.mT, labels),
        [half(8192, 2048), half(32000, 2048), wf.spec(8192, wf.int64)],
    ),
    "int8": (scaled, [*in_blocks(wf.int8, 4096), *in_blocks(wf.int8, 4096, 128)]),
    "FP8": (scaled, [*in_blocks(E4M3, 4096), *in_blocks(E4M3, 4096, 128)]),
    "FP8 weights": (scaled, [half(4096, 4096), None, *in_blocks(E4M3, 4096, 128)]),
    "int8 weights, few rows": (scaled, [half(16, 4096), None, *in_blocks(wf.int8, 16384)]),
    "int4 weights": (
        int4,
        [half(30, 4096), wf.spec((16384, 2048), wf.uint8), wf.spec((16384, 32))],
    ),
    "grouped": (
        wf.grad(lambda *x: wf.sum(wf.grouped_matmul(*x) ** 2), (0, 1)),
        [half(65536, 2048), half(64, 2048, 1536), wf.spec(64, wf.int32)],
    ),
}


@pytest.mark.parametrize(
    ("name", "target", "rows", "columns", "warps"),
    [
        ("large", "rtx5090", 128, 128, 8),
        ("large", "a100", 128, 128, 4),
        ("small", "rtx3090", 64, 128, 4),
        ("paired", "a100", 128, 256, 8),
        ("paired", "l40s", 128, 128, 4),
        ("odd rows", "rtx3090", 128, 128, 8),
        ("reduced", "a100", 128, 128, 4),
        ("int8", "rtx3090", 128, 128, 8),
        ("FP8", "l40s", 128, 128, 8),
        ("FP8 weights", "a100", 128, 128, 8),
        ("int8 weights, few rows", "rtx5090", 128, 32, 8),
        ("int4 weights", "rtx3090", 128, 32, 8),
        ("grouped", "l40s", 128, 128, 8),
    ],
)
def test_products(compiled, name, target, rows, columns, warps):
    others = ["l40s", "rtx5090"] + ["a100", "rtx3090"] * (name != "FP8")
    for step in compiled("matmul", *PRODUCTS[name], target, others):
        tile = re.findall(r"(?:tile_rows|tile_columns|warps) = (\d+)", step.source)
        assert list(map(int, tile)) == [rows, columns, warps]
