"""Pooling, group norm and batch norm of `nn` against PyTorch in float64, and their plans."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing._internal.common_methods_invocations import op_db

import warpfuse as wf
from emulator import uncompiled
from gradient_checks import KERNELS, assert_near, assert_same_gradients, on, steps_of, variables

both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)]


@pytest.fixture
def no_compiling():
    with uncompiled():
        yield


def ours(name, last, x, *args, **options):
    """On PyTorch's shapes, whatever the layout."""
    function = getattr(wf.nn, name)
    if not last:
        return function(x, *args, **options)
    axis = -1 - int(name[-2]) if name in POOLS else 1
    found = function(x.movedim(axis, -1).contiguous(), *args, channels_last=True, **options)
    if isinstance(found, tuple):
        return tuple(y.movedim(-1, axis) if y.ndim > 1 else y for y in found)
    return found.movedim(-1, axis)


def assert_same(function, reference, x, *learned):
    """In float64, with NaN where the reference has it."""
    results = [f(x, *learned) for f in (function, reference)]
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-11, equal_nan=True)
    results = [y[0] if isinstance(y, tuple) else y for y in results]
    cotangent = torch.randn_like(results[1])
    wanted = [y for y in (x, *learned) if y is not None and y.requires_grad]
    found = [torch.autograd.grad(y, wanted, cotangent) for y in results]
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


def random_pool(draw):
    name = draw.choice(POOLS)
    rank = int(name[-2])
    size = [draw.choice([1, 2, 3, 3, 4, [40, 7, 5][rank - 1]]) for _ in range(rank)]
    if draw.random() < 0.25:
        size = [[40], [7, 6], [3, 4, 3]][rank - 1]
    stride = draw.choice([size, [1] * rank, [2] * rank, [draw.randint(1, 5) for _ in size]])
    options = {"kernel_size": size, "stride": stride, "ceil_mode": draw.random() < 0.4}
    options["padding"] = [draw.choice([0, n // 2]) for n in size]
    dilation = draw.choice([1, 1, 2]) if "max" in name else 1
    if "max" in name:
        options |= {"dilation": dilation, "return_indices": True}
    else:
        options["count_include_pad"] = draw.random() < 0.5
        options |= {"divisor_override": 3} if rank > 1 and draw.random() < 0.2 else {}
    pixels = [n * dilation + draw.choice([0, n, draw.randint(0, 9)]) for n in size]
    return name, (*draw.choice([(), (2,)]), draw.choice([1, 3, 8]), *pixels), options


def with_ties_and_nans(shape):
    x = torch.randint(-2, 3, shape).double()
    x[torch.rand(shape) < 0.02] = torch.nan
    return x.masked_fill(x < 0, -torch.inf) if torch.rand(()) < 0.5 else x


def check_pool(device, seed, last):
    name, shape, options = random_pool(random.Random(seed))
    print(name, shape, options)
    x = with_ties_and_nans(shape) if "max" in name else torch.randn(shape).double()

    def function(x):
        found = ours(name, last, x.to(device), **options)
        return tuple(y.cpu() for y in found) if "max" in name else found.cpu()

    assert_same(function, partial(getattr(functional, name), **options), x.requires_grad_())


@both_layouts
def test_random_pools(last, no_compiling):
    torch.manual_seed(0)
    for seed in range(60):
        check_pool("cpu", seed, last)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first, count = metafunc.config.option.first_seed, metafunc.config.option.programs
        metafunc.parametrize("seed", range(first, first + max(count // 6, 1)))


@on(*KERNELS)
def test_kernels_of_random_pools(device, seed):
    check_pool(device, seed, seed % 2 == 1)


@pytest.mark.parametrize(
    ("name", "last"), [("max_pool2d", True), ("max_pool2d", False), ("avg_pool2d", True)]
)
@on(*KERNELS)
def test_pooling_in_16_bits(device, name, last):
    options = {"kernel_size": 3, "stride": 2, "padding": 1}
    inputs = variables(device, (2, 16, 12, 32), dtype=torch.bfloat16)
    functions = partial(ours, name, last, **options), partial(getattr(functional, name), **options)
    assert_same_gradients(*functions, inputs)


def test_the_maxima_of_integers(no_compiling):
    x = torch.randint(-100, -1, (2, 3, 9, 9), dtype=torch.int8)
    assert torch.equal(wf.nn.max_pool2d(x, 3, 2, 1), functional.max_pool2d(x, 3, 2, 1))


@both_layouts
@pytest.mark.parametrize("name", [*POOLS, "group_norm", "batch_norm"])
def test_opinfo_samples(name, last, request, no_compiling):
    (op,) = (op for op in op_db if op.full_name == f"nn.functional.{name}")
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float64, requires_grad=True))
    random.Random(0).shuffle(samples)
    samples = [sample for sample in samples if sample.input.ndim > 1]  # one has no channels
    for sample in samples[: 30 * request.config.option.samples or None]:
        print(sample.summary())
        args, options = sample.args, dict(sample.kwargs)
        if name == "batch_norm":
            check_batch_norm(last, sample.input, *args, **options)
            continue
        keys = [key for key, value in options.items() if torch.is_tensor(value)]

        def call(function, x, *learned, args=args, options=options, keys=keys):
            return function(x, *args, **options | dict(zip(keys, learned, strict=True)))

        functions = (partial(call, f) for f in (partial(ours, name, last), op))
        assert_same(*functions, sample.input, *(options[key] for key in keys))


def check_batch_norm(last, x, mean, var, weight=None, bias=None, **options):
    if mean is None:
        functions = partial(ours, "batch_norm", last), functional.batch_norm
        return assert_same(
            *(lambda x, *rest, f=f: f(x, None, None, *rest, **options) for f in functions),
            *(x, weight, bias),
        )

    def function(x, *learned):
        return ours("batch_norm", last, x, mean, var, *learned, return_running=True, **options)

    def reference(x, *learned):
        running = mean.clone(), var.clone()
        return functional.batch_norm(x, *running, *learned, **options), *running

    assert_same(function, reference, x, weight, bias)


def norm_of(nn, kind, x, weight, bias, **layout):
    if kind == "group_norm":
        return nn.group_norm(x, 4, weight, bias, **layout)
    return nn.batch_norm(x, None, None, weight, bias, True, **layout)


@both_layouts
@pytest.mark.parametrize("kind", ["group_norm", "batch_norm"])
@on(*KERNELS)
def test_norm_kernels(device, kind, last):
    def function(x, *learned):
        y = norm_of(wf.nn, kind, x.movedim(1, -1) if last else x, *learned, channels_last=last)
        return y.movedim(-1, 1) if last else y

    inputs = variables(device, (3, 16, 6, 8), (16,), (16,), dtype=torch.bfloat16)
    assert_same_gradients(function, partial(norm_of, functional, kind), inputs)


@pytest.mark.parametrize("kind", ["group_norm", "batch_norm"])
def test_a_norm_of_floats_far_from_zero(kind, no_compiling):
    torch.manual_seed(0)
    inputs = torch.randn(4, 8, 50) + 1000, torch.randn(8), torch.randn(8)
    expected = norm_of(functional, kind, *(x.double() for x in inputs))
    assert_near(norm_of(wf.nn, kind, *inputs), expected, 1e-4)


def test_second_derivatives(no_compiling):
    torch.manual_seed(0)
    x, *learned = variables("cpu", (2, 4, 5, 4), (4,), (4,), dtype=torch.float64)
    for kind in ("group_norm", "batch_norm"):
        function = partial(norm_of, wf.nn, kind)
        assert torch.autograd.gradgradcheck(function, (x, *learned), fast_mode=True)
    for pool in (wf.nn.max_pool2d, wf.nn.avg_pool2d):
        function = partial(pool, kernel_size=3, stride=2, padding=1)
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def image(last, *shape):
    return wf.spec((shape[0], *shape[2:], shape[1]) if last else shape, wf.bfloat16)


@both_layouts
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 1, 1)], ids=str)
@pytest.mark.parametrize("pool", [wf.nn.max_pool2d, wf.nn.avg_pool2d], ids=["max", "avg"])
def test_each_pass_of_a_pool_is_one_kernel(pool, window, last):
    def function(x):
        return pool(x, *window, channels_last=last)

    def both_passes(x, cotangent):
        y, pull_back = wf.vjp(function, x)
        return y, pull_back(cotangent)

    side = 112 // window[1]
    x, y = image(last, 32, 64, 112, 112), image(last, 32, 64, side, side)
    large, small = (32 * 64 * n * n for n in (112, side))
    (step,) = steps_of(function, x)
    assert step.bytes == 2 * (large + small)
    steps = steps_of(both_passes, x, y)
    assert len(steps) <= 2
    assert sum(step.bytes for step in steps) <= 4 * (large + small) + 2 * small  # and the offsets
    assert not any(step.spill_bytes or "atomic" in step.source for step in steps)


def test_a_max_pool_keeps_a_byte_for_each_window():
    (x,) = variables("cpu", (2, 4, 16, 16))
    (kept,) = wf.nn.max_pool2d.explain(x, 3, 2, 1, target="h100").kept
    assert kept.extra_bytes == 2 * 4 * 8 * 8


@both_layouts
@pytest.mark.parametrize("kind", ["group_norm", "batch_norm"])
def test_a_norm_reads_its_images_at_most_twice(kind, last):
    def function(*operands):
        return norm_of(wf.nn, kind, *operands, channels_last=last)

    def gradients(x, weight, bias, cotangent):
        return wf.vjp(function, x, weight, bias)[1](cotangent)

    x, vector = image(last, 64, 128, 56, 56), wf.spec(128, wf.bfloat16)
    size = 2 * 64 * 128 * 56 * 56
    # The gradient alone also takes the statistics.
    for steps, images in [
        (steps_of(function, x, vector, vector), 3),
        (steps_of(gradients, x, vector, vector, x), 6),
    ]:
        assert sum(step.bytes for step in steps) < (images + 0.1) * size


X, ONES = torch.ones(2, 4, 5, 5), torch.ones(4)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("max_pool3d", (X[0], 2), "4 or 5 axes"),
        ("max_pool2d", (X, 0), r"the kernel size \(0, 0\)"),
        ("max_pool2d", (X, (2, 2, 2)), "one integer or two"),
        ("max_pool2d", (X, 2, 1, 2), "more than half"),
        ("max_pool2d", (X, 3, 1, 0, 3), "no window of 7 fits in 5 pixels"),
        ("max_pool2d", (X.bool(), 2), "not bool"),
        ("avg_pool2d", (X.int(), 2), "needs floats"),
        ("avg_pool2d", (X, 2, 2, 0, False, True, 0), "must not be zero"),
        ("group_norm", (X, 3), "4 channels cannot be split into 3 groups"),
        ("group_norm", (X, 2, ONES[:3]), "does not match 4 channels"),
        ("batch_norm", (X, None, None), "needs a running mean"),
        ("batch_norm", (X, ONES, ONES, None, None, True), "return_running"),
        ("batch_norm", (X[:1, :, :1, :1], None, None, None, None, True), "more than one value"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(wf.Error, match=f"{name}.*{message}"):
        getattr(wf.nn, name)(*arguments)


@on(*KERNELS)
def test_the_gradient_of_a_mean_is_scaled_before_it_is_stored(device):
    """The sum of nine of these cotangents is past the largest float16."""

    @wf.jit
    def by_channel(x, cotangent):
        _, pull_back = wf.vjp(lambda x: wf.nn.avg_pool2d(x, 3, 1, 1), x)
        return wf.max(pull_back(cotangent)[0], (2, 3))

    x = torch.full((1, 8, 16, 16), 3e4, dtype=torch.float16, device=device)
    assert torch.equal(by_channel(x, x), x[..., 0, 0])
