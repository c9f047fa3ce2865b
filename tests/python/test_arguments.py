"""What a jitted function may be called with, what it may return, and when it is traced."""

import collections
import copy
import dataclasses
import gc
import inspect
import pickle
import types
import weakref

import numpy as np
import pytest

import warpfuse as wf
from libraries import assert_equal, put

X = np.arange(6, dtype=np.float32)
Pair = collections.namedtuple("Pair", "first second")


@wf.jit
def double(x):
    """Twice x."""
    return x + x


def recording():
    """A jitted function, and what each of its traces got as the second argument."""
    seen = []
    return wf.jit(lambda x, other=None: (seen.append(other), x + x)[1]), seen


def test_floats_are_run_time_values():
    traces = []
    scale = wf.jit(lambda x, factor: (traces.append(factor), x * factor)[1])
    for factor in (2.0, -0.5, np.float32(3), np.float64(4), float("inf")):
        assert_equal(scale(X + 1, factor), (X + 1) * factor)
        assert scale(X, factor).dtype == np.float32
    assert len(traces) == 1
    assert np.signbit(scale(X, -0.0)).all()


def test_other_values_key_the_trace_by_type_and_value():
    f, seen = recording()
    keys = [1, True, 0, False, None, -1, -2, 2**70, 2**70 + 1, "1", "", "é", "\ud800", (1,), [1]]
    keys += [(), (1, (2,)), ((1,), 2), {1: 2}, {True: 2}, {1.0: 2}, {0.0: 2}, {-0.0: 2}]
    keys += [slice(1), slice(2), range(1), wf.float16, wf.int8, np.float16, Pair(1, 2), (1, 2)]
    for key in keys * 2:
        f(X, key)
    assert list(map(repr, seen)) == list(map(repr, keys))
    for equal in (np.int64(1), np.True_, "".join(["é"]), int(str(2**70)), slice(None, 1)):
        f(X, equal)
    assert len(seen) == len(keys)


def test_shapes_and_types_trace_again_but_strides_and_values_do_not():
    f, seen = recording()
    for x in (X, X + 1, X[::-1], X[:3], X[::2], X.astype(np.float64)):
        assert_equal(f(x), x + x)
    assert len(seen) == 3


def test_the_number_of_traces_kept_is_bounded():
    f, seen = recording()
    keys = list(range(1100))
    for key in [*keys, keys[-1], keys[0]]:
        f.explain(wf.spec((0,)), key)
    assert len(seen) == len(keys) + 1


def test_nests_go_in_and_come_out():
    @wf.jit
    def f(pair, *rest, table):
        total = pair.first + rest[0][0]
        return {"pair": Pair(total, None), "list": [table["b"] + table["a"], 3, "text"]}

    table = collections.OrderedDict(a=X * 3, b=X * 4)
    table.move_to_end("a")
    result = f(Pair(X, "unused"), [X * 2], table=table)
    assert type(result["pair"]) is Pair
    assert result["pair"].second is None
    assert result["list"][1:] == [3, "text"]
    assert_equal(result["pair"].first, X * 3)
    assert_equal(result["list"][0], X * 7)


def test_keywords_may_come_in_any_order():
    subtract = wf.jit(lambda a, b: a - b)
    for result in (subtract(X, b=X * 3), subtract(a=X, b=X * 3), subtract(b=X * 3, a=X)):
        assert_equal(result, X * -2)


def test_results_are_fresh_arrays():
    first, second = wf.jit(lambda x: (x, x))(X)
    assert not np.shares_memory(first, X)
    assert not np.shares_memory(first, second)
    assert_equal(second, X)


def test_out_follows_the_result():
    f = wf.jit(lambda x: {"sum": x + x, "rest": (x * x, 5)})
    total, square = np.full((2, 6), np.nan, np.float32)
    result = f(X, out={"rest": [square, None], "sum": total})
    assert result["sum"] is total
    assert result["rest"][0] is square
    assert_equal(total, X + X)
    assert_equal(square, X * X)
    assert_equal(f(X, out={"sum": total, "rest": None})["rest"][0], X * X)
    for wrong in (total, (total, square), {"sum": total}, {"sum": total, "other": None}):
        with pytest.raises(wf.Error, match="out="):
            f(X, out=wrong)


@pytest.mark.parametrize(
    "out",
    [
        np.zeros(5, np.float32),
        np.zeros(6, np.float64),
        np.broadcast_to(np.zeros(6, np.float32), 6),
        np.lib.stride_tricks.as_strided(np.zeros(6, np.float32), (6,), (0,)),
    ],
    ids=["shape", "type", "read-only", "self-overlapping"],
)
def test_a_bad_out_is_refused_and_untouched(out):
    with pytest.raises(wf.Error):
        double(X + 1, out=out)
    assert not out.any()


def test_jitted_functions_call_each_other_in_one_kernel():
    outer = wf.jit(lambda x: double(x=double(x)))
    assert_equal(outer(X), X * 4)
    assert len(outer.explain(X).steps) == 1
    with pytest.raises(wf.Error, match="out="):
        wf.jit(lambda x: double(x, out=x))(X)


def test_an_inner_function_assigns_only_to_its_own_arguments():
    @wf.jit
    def inner(x):
        x += x
        return x

    weight = X * 3
    outer, doubled = wf.jit(lambda x: (inner(x) + x, inner(weight)))(X)
    assert_equal(outer, X * 3)
    assert_equal(doubled, X * 6)


def test_explain_reports_the_plan():
    x = wf.spec((8, 128), wf.bfloat16)
    report = double.explain(x, target="a100")
    (step,) = report.steps
    assert (report.architecture, report.workspace_bytes) == ("sm_80", 0)
    assert (step.family, step.bytes, step.spill_bytes) == ("map", 2 * 8 * 128 * 2, 0)
    assert step.registers > 0
    assert step.source
    assert "map" in str(report)
    before = wf.stats().compiles
    double.precompile(x, target="a100")
    assert wf.stats().compiles == before
    with pytest.raises(wf.Error, match="tpu"):
        double.explain(x, target="tpu")
    with pytest.raises(wf.Error, match="spec has no values"):
        double(x)


def test_the_portable_option_runs_the_kernels_of_other_gpus(device):
    layer = wf.jit(lambda x, w: wf.nn.relu(x @ w.mT))
    spec = wf.spec((64, 64), wf.float16)

    def is_specialized():
        (step,) = layer.explain(spec, spec, target="h100").steps
        assert step.family == "matmul"
        return "warp_specialized = true" in step.source

    x, w = np.random.default_rng(0).integers(-3, 4, (2, 64, 64)).astype(np.float16)
    arrays, expected = (put(x, device), put(w, device)), np.maximum(x @ w.T, 0)
    with wf.options(portable=True), wf.options(deterministic=True):
        assert not is_specialized()
        assert_equal(layer(*arrays), expected)
    assert is_specialized()
    assert_equal(layer(*arrays), expected)


def test_options_nest_and_end():
    scatter = wf.jit(lambda x, i, v: x.at[i].add(v))
    specs = wf.spec(64), wf.spec(4096, wf.int32), wf.spec(4096)

    def sources():
        return [step.source for step in scatter.explain(*specs).steps]

    plain = sources()
    with wf.options(deterministic=True):
        ordered = sources()
        with wf.options():
            assert sources() == ordered
        with wf.options(deterministic=False):
            assert sources() == plain
    assert sources() == plain != ordered


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, s: x if s > 0 else -x, "no value while tracing"),
        (lambda x, s: x * float(s), "no value while tracing"),
        (lambda x, s: np.asarray(x), "no value while tracing"),
        (lambda x, s: wf.zeros((s,)), "zeros: expected an integer"),
        (lambda x, s: wf.sum(x, axis="rows"), "sum: expected an integer, not str"),
        (lambda x, s: wf.sum(x, axis=2**32), "sum: 4294967296 is out of range"),
        (lambda x, s: x + 2**64, "does not fit in 64 bits"),
        (lambda x, s: x + None, "not NoneType"),
        (lambda x, s: x + x[:4], r"\[6\].*\[4\]"),
        (lambda x, s: None, "returns no array"),
        (lambda x, s: object(), "not object"),
    ],
)
def test_mistakes_name_their_cause(function, message):
    with pytest.raises(wf.Error, match=message):
        wf.jit(function)(X, 1.0)
    assert_equal(double(X), X + X)


def test_a_nest_that_holds_itself_is_refused():
    nest = [X]
    nest.append(nest)
    with pytest.raises(wf.Error, match="nested"):
        double(nest)


def test_an_expr_cannot_outlive_its_trace():
    f, seen = recording()
    f(X, X)
    for use in (lambda: double(seen[0]), lambda: wf.jit(lambda x: x + seen[0])(X)):
        with pytest.raises(wf.Error, match="trace"):
            use()


def test_a_jitted_function_behaves_as_a_function():
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert list(inspect.signature(double).parameters) == ["x"]
    assert copy.deepcopy(double) is double
    for function in (double, wf.exp, wf.nn.softmax):
        assert pickle.loads(pickle.dumps(function)) is function


def test_nothing_outlives_its_last_use():
    def make():
        weight = X.copy()

        @wf.jit
        def recursive(x, depth):
            return recursive(x, depth - 1) if depth else x + weight

        argument = X.copy()
        result = recursive(argument, 1)
        return [weakref.ref(value) for value in (recursive, weight, argument, result)]

    references = make()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


class WeakSlotted:
    __slots__ = ("__weakref__", "x")

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize("kind", [types.SimpleNamespace, Slotted, WeakSlotted])
def test_an_object_that_is_passed_in_is_not_kept_alive(kind):
    functions = wf.jit(lambda batch: batch.x[0] * 2), wf.jit(lambda batch: batch.x[0] + batch.x[0])
    references = []
    for step in range(4):
        batch = kind(x=[X + step])
        references.append(weakref.ref(batch.x[0]))
        for f in functions:
            assert_equal(f(batch), (X + step) * 2)
        assert [reference() is None for reference in references] == [True] * step + [False]
    del batch
    gc.collect()
    assert references[-1]() is None


def test_an_object_that_lives_on_keeps_its_trace():
    f, seen = recording()
    kept = Slotted(1)
    for _ in range(2):
        f(X, kept)
        double(X[:1] * len(seen))
        gc.collect()
    assert len(seen) == 1
