"""Each public function reaches the C++ function of its name, with the right arguments.

Many expressions share one traced function, which keeps the kernels to compile few.
"""

import inspect
import operator

import numpy as np
import pytest

import warpfuse as wf
from libraries import assert_close, assert_equal, get, normal, put

ARRAYS = {
    "x": normal(3, 4, dtype=np.float64),
    "y": normal(3, 4, dtype=np.float64, seed=1),
    "i": np.array([[2, 0, 1, 1]] * 3),
}
OPERATORS = "+ - * / // % ** == != < <= > >=".split()  # noqa: SIM905
BIT_OPERATORS = "& | ^ << >>".split()  # noqa: SIM905

# Each means the same with `xp` as NumPy and as Warpfuse.
GROUPS = {
    "operators": [
        *(f"(abs(x) {op} y, 2 {op} y)" for op in OPERATORS),
        *(f"(i {op} 1, 5 {op} i)" for op in BIT_OPERATORS),
        "(-x, +x, ~i, xp.where(x > 0, x, 2), xp.clip(x, -0.5, y**2), xp.clip(x, max=0))",
        "(np.float64(2) * x, xp.astype(x * 3, xp.int32), x.astype(int))",
    ],
    "creation": [
        "(xp.zeros(3), xp.ones((3,), dtype=xp.int8), xp.full((3,), 7), xp.empty(3)[:0])",
        "(xp.zeros_like(x), xp.ones_like(i), xp.full_like(x, 2), xp.empty_like(x)[:0])",
        "(xp.arange(3), xp.arange(1, 2.5, 0.5), xp.linspace(0, 1, 3, endpoint=False))",
        "(xp.eye(3, 4, k=1), xp.tril(x, k=1), xp.triu(x), xp.asarray([[1, 2.5], [3, 4]]))",
        "xp.meshgrid(x[:, 0], y[0], indexing='ij')",
    ],
    "views": [
        "(x[1], x[-1, ::-1], x[None, ..., 1:], x.T, x.mT, xp.matrix_transpose(x), *x)",
        "(xp.reshape(x, (4, -1)), x.reshape(4, 3), xp.permute_dims(x, (1, 0)))",
        "(xp.moveaxis(x, 0, 1), xp.flip(x, axis=1), xp.squeeze(xp.expand_dims(x, axis=1), axis=1))",
        "(xp.broadcast_to(x[0], (3, 4)), *xp.broadcast_arrays(x, y[0]), *xp.unstack(x, axis=0))",
    ],
    "joins": [
        "(xp.concat([x, y], axis=1), xp.stack((x, y), axis=1), xp.roll(x, (1, 2), axis=(0, 1)))",
        "(xp.repeat(x, 2, axis=1), xp.tile(x, (1, 2)), xp.diff(x, axis=0, prepend=y[:1]))",
        "(xp.pad(x, 1), xp.pad(x, (0, 2), 'edge'), xp.pad(x, [(1, 0), (0, 2)], constant_values=3))",
    ],
    "indexing": [
        "(x[i[0]], x[[0, 2], [1, 3]], x[:, np.int64(1)], xp.take(x, i[0], axis=1))",
        "(xp.take_along_axis(x, i, axis=1), xp.searchsorted(xp.arange(3), i, side='right'))",
    ],
    "reductions": [
        *(f"xp.{name}(x, axis=1, keepdims=True)" for name in ("sum", "prod", "max", "min", "mean")),
        "(x.argmax(1), xp.argmin(x, axis=1), xp.all(x > -1, axis=1), xp.any(x > 1, axis=1))",
        "(xp.var(x, axis=1, correction=1), xp.std(x, axis=1), xp.count_nonzero(i, axis=1))",
        "(xp.vecdot(x, y), xp.sum(i, axis=1, dtype=xp.int32))",
    ],
    "products": [
        "(x @ y.T, xp.matmul(y, x.T), xp.einsum('ik,jk->ji', x, y))",
        "(xp.tensordot(x, y.T, axes=1), xp.tensordot(x, y, axes=([1], [1])))",
    ],
}


def evaluate(expressions, xp, arrays):
    """Every result, by its expression and its position in it."""
    results = {}
    for text in expressions:
        value = eval(text, {"xp": xp, "np": np, **arrays})
        for position, item in enumerate(value if isinstance(value, tuple | list) else [value]):
            results[f"{text}[{position}]"] = item
    return results


def compare_with_numpy(expressions, device):
    traced = wf.jit(lambda **arrays: evaluate(expressions, wf, arrays))
    actual = traced(**{name: put(array, device) for name, array in ARRAYS.items()})
    with np.errstate(all="ignore"):
        expected = evaluate(expressions, np, ARRAYS)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        result = get(actual[name])
        assert (result.shape, result.dtype.kind) == (value.shape, value.dtype.kind), name
        np.testing.assert_allclose(result, value, rtol=1e-7, err_msg=name)


@pytest.mark.parametrize("group", GROUPS)
def test_functions_agree_with_numpy(device, group):
    compare_with_numpy(GROUPS[group], device)


def test_elementwise_functions_agree_with_numpy(device):
    expressions = []
    for name, function in vars(wf._elementwise).items():
        if name in wf.__all__ and hasattr(np, name) and name != "imag":
            operands = {"bitwise": ["i", "i + 1"], "logical": ["x > 0", "y > 0"]}
            operands = operands.get(name.split("_")[0], ["x", "y"])
            arity = len(inspect.signature(function).parameters)
            expressions.append(f"xp.{name}({', '.join(operands[:arity])})")
    assert len(expressions) > 60
    compare_with_numpy(expressions, device)


def test_nn_agrees_with_torch(device):
    import torch

    def layers(nn, x, y, target):
        return [
            *(f(x) for f in (nn.relu, nn.sigmoid, nn.silu, nn.gelu)),
            nn.gelu(x, approximate="tanh"),
            nn.softplus(x, beta=2, threshold=1),
            nn.softmax(x, 1),
            nn.log_softmax(x, 1),
            nn.linear(x, y, y[:, 0]),
            nn.cross_entropy(x, target, ignore_index=1, reduction="sum"),
            nn.dropout(x, 0.5, training=False),
        ]

    def ours(x, y, target):
        norms = wf.nn.rms_norm(x, y[0], eps=0.5), wf.nn.layer_norm(x, y[0], y[1], eps=0.5)
        rest = wf.nn.logsumexp(x), wf.erf(x), wf.rsqrt(x * x), wf.stop_gradient(x)
        return [*layers(wf.nn, x, y, target), *norms, *rest]

    arrays = ARRAYS["x"], ARRAYS["y"], np.array([3, 1, 0])
    x, y, target = map(torch.from_numpy, arrays)
    functional = torch.nn.functional
    expected = [
        *layers(functional, x, y, target),
        functional.rms_norm(x, [4], y[0], 0.5),
        functional.layer_norm(x, [4], y[0], y[1], 0.5),
        *(x.logsumexp(-1), x.erf(), (x * x).rsqrt(), x),
    ]
    actual = wf.jit(ours)(*(put(array, device) for array in arrays))
    for result, value in zip(actual, expected, strict=True):
        assert_close(result, value, 1e-12)


def test_rope_turns_pairs():
    x, positions = ARRAYS["x"], np.array([5, 0, 2])
    turned = x.view(np.complex128) * np.exp(1j * positions[:, None] * [1, 0.1])
    assert_close(wf.nn.rope(x, positions, base=100.0, interleaved=True), turned.view(np.float64))


def test_random_numbers(device):
    library = "cupy" if device == "cuda" else "numpy"  # PyTorch's tensors follow its own seed

    def draw(function, **keys):
        return get(function((4096,), out=put(np.zeros(4096, np.float32), library), **keys))

    seeded = draw(wf.random.uniform, seed=1)
    assert_equal(seeded, wf.random.uniform(4096, seed=1))
    assert (seeded != draw(wf.random.uniform, seed=1, counter=1)).mean() > 0.99
    assert abs(draw(wf.random.normal, seed=1).std() - 1) < 0.05
    wf.seed(3)
    first, second = draw(wf.random.uniform), draw(wf.random.uniform)
    wf.seed(3)
    assert_equal(draw(wf.random.uniform), first)
    assert (first != second).mean() > 0.99
    kept = get(wf.nn.dropout(put(np.ones(4096, np.float32), device), 0.75, seed=1))
    assert set(kept) == {0, 4}
    assert abs(kept.mean() - 1) < 0.1


def test_assignment_changes_every_name_but_not_the_callers_array(device):
    def assign(x, y, i):
        alias, before = x, x * 1
        x[0] = 1
        x[1:, ::2] += y[1:, 1::2]
        x[y > 1] = -1
        x *= 2
        x[i[0, :2], 3] = y[0, :2]
        return alias, before

    arrays = [put(array, device) for array in ARRAYS.values()]
    expected = assign(*(array.copy() for array in ARRAYS.values()))
    for result, value in zip(wf.jit(assign)(*arrays), expected, strict=True):
        assert_equal(result, value)
    assert_equal(arrays[0], ARRAYS["x"])


def test_at_takes_its_modes(device):
    def update(x, i):
        return x.at[i].get(mode="fill", fill_value=9), x.at[i].add(1, mode="drop")

    picked, added = wf.jit(update)(put(np.arange(3.0), device), put([1, 1, 3], device))
    assert_equal(picked, [1, 1, 9])
    assert_equal(added, [0, 3, 2])


def test_assignment_that_cannot_work_is_refused():
    def into_temporary(x, i):
        x[0][1] = 5
        return x

    for function, message in [
        (into_temporary, "temporary"),
        (lambda x, i: operator.iadd(i, x), r"\+=: a result of float64"),
        (lambda x, i: operator.imul(x[0], x), r"\*=: .*\[3, 4\] does not fit"),
    ]:
        with pytest.raises(wf.Error, match=message):
            wf.jit(function)(ARRAYS["x"], ARRAYS["i"])


def test_operations_outside_a_trace_compile_themselves():
    assert_equal(wf.add(ARRAYS["i"], 1), ARRAYS["i"] + 1)
    for stop in (1.0, 2.0):
        assert_equal(wf.arange(0.0, stop, 0.5), np.arange(0, stop, 0.5))
    assert wf.zeros(3).dtype == np.float32
    with pytest.raises(wf.Error, match="device"):
        wf.zeros(3, device="cuda")


def test_an_expr_describes_itself():
    @wf.jit
    def f(x):
        assert x.__array_namespace__() is wf
        assert (x.shape, x.dtype, x.ndim, x.size, len(x)) == ((3, 4), wf.float64, 2, 12, 3)
        assert repr(x) == "Expr(float64[3, 4])"
        assert wf.result_type(x, wf.float32, 1.0) == wf.finfo(x).dtype == wf.float64
        return wf.zeros_like(x, device=x.device).to_device(x.device)

    assert_equal(f(ARRAYS["x"]), np.zeros((3, 4)))


def test_types():
    import torch

    for alike in ("float16", np.float16, np.dtype("f2"), torch.float16):
        assert wf.spec((2, 3), alike).dtype is wf.float16
        assert (wf.float16 == alike, wf.float16 != alike, wf.int8 == alike) == (True, False, False)
    assert wf.float16 in (torch.bfloat16, torch.float16)
    assert (str(wf.bool), repr(wf.int8)) == ("bool", "warpfuse.int8")
    assert (wf.finfo(wf.float8_e4m3fn).max, wf.iinfo(ARRAYS["i"]).bits) == (448, 64)
    assert wf.result_type(wf.int8, wf.uint8) is wf.int32
    assert wf.result_type(wf.float16, 1.0) is wf.float16
    assert wf.can_cast(wf.int8, wf.int32)
    assert not wf.isdtype(wf.int8, ("bool", "real floating", wf.uint8))
    assert wf.broadcast_shapes((2, 1), (3,)) == (2, 3)
    assert list(wf.__array_namespace_info__().dtypes(kind="unsigned integer")) == ["uint8"]
    with pytest.raises(wf.Error, match="complex64"):
        wf.spec(3, np.complex64)


def test_a_bad_probability_or_seed_is_refused():
    with pytest.raises(wf.Error, match=r"p is 1\.5"):
        wf.nn.dropout(ARRAYS["x"], 1.5)
    with pytest.raises(wf.Error, match="64 bits"):
        wf.seed(2**64)


def test_every_cpp_function_has_a_public_name():
    bound = {name for name in dir(wf._core.ops) if not name.startswith("_")}
    public = {*wf.__all__, *wf.dist.__all__, *wf.nn.__all__, *wf.random.__all__}
    assert bound - public == {
        "quantize_packed",  # `quantize` with a format
        "dtype",
        "linear_cross_entropy_with_lse",
        "parallel_moe",
        "tensordot_axes",
        "batch_norm_with_running",
        *(f"max_pool{rank}d_with_indices" for rank in (1, 2, 3)),
        # The PyTorch back end's.
        *("pool_maxima", "pool_maxima_gradient", "pool_indices"),
        *("pool_shares", "pool_means", "pool_means_gradient"),
    }
