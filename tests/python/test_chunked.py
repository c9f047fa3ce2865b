"""`chunked` against the same function on whole arrays."""

import _thread
import contextlib
import mmap
import random
import re
import threading
import time

import numpy as np
import pytest
import torch

import host_arrays
import warpfuse as wf
from emulator import emulated, uncompiled
from gradient_checks import EVERYWHERE, on
from random_programs import generate
from table import Settings
from test_random_programs import assert_within

pytestmark = pytest.mark.usefixtures("quick_references")
N = 203


@pytest.fixture
def quick_references():
    with uncompiled():
        yield


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def least_cap(fn, *args, **settings):
    with pytest.raises(wf.Error, match="too small") as refusal:
        wf.chunked(fn, memory_cap=1, **settings).explain(*args)
    return int(re.search(r"least that would do is (\d+)", str(refusal.value))[1])


def in_small_chunks(fn, *args, room=1.0, **settings):
    cap = int(room * least_cap(fn, *args, **settings))
    return wf.chunked(fn, memory_cap=cap, **settings)


def assert_same(actual, expected, tolerance=0.0):
    actual, expected = (x if isinstance(x, tuple) else (x,) for x in (actual, expected))
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def in_float64(fn, *args):
    return wf.jit(fn)(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in args))


def smooth(x, mode="reflect"):
    p = wf.pad(x, 1, mode=mode)
    return (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]) * 0.25


def heat(x):
    for _ in range(3):
        x = x.at[1:-1].set(x[1:-1] + 0.1 * (x[2:] + x[:-2] - 2 * x[1:-1]))
    return x


def padded(mode):
    def shifted_difference(x):
        p = wf.pad(x, ((3, 2), (0, 0)), mode=mode)
        return p[5:] - 2 * p[:-5]

    return shifted_difference


FUNCTIONS = {
    **{mode: padded(mode) for mode in ("constant", "edge", "reflect", "symmetric", "wrap")},
    "heat": heat,
    "diff": lambda x: wf.diff(x, axis=0, n=2, prepend=1.0),
    "roll": lambda x: wf.roll(x, 3, 0) - wf.roll(x, -70, 0),
    "flat roll": lambda x: wf.roll(x, 5) * x,
    "flip": lambda x: wf.flip(x, 0) + x,
    "strides": lambda x: (x[::3], x[:0:-2].T, x + 1),
    "spaced writes": lambda x: x.at[200:10:-4, 1].add(x[:48, 0]).at[100].set(x[0]),
    "fixed rows": lambda x: (x - x[0] * x[-1], x[77]),
    "blocks": lambda x: (x.reshape(29, 7, 6).mean(1), x.reshape(-1) * 2),
    "repeat": lambda x: wf.repeat(x, 3, axis=0),
    "concat": lambda x: wf.concat([x, -x[5:]]),
    "rows": lambda x: (wf.nn.softmax(x), wf.argmax(x, axis=1)),
    "picks": lambda x: wf.take_along_axis(x, wf.argmin(x, axis=1, keepdims=True), axis=1),
    "positions": lambda x: (x + wf.arange(N)[:, None] + wf.tril(x, -100), wf.linspace(0, 1, N)),
    "random": lambda x: smooth(x + wf.random.normal(x.shape, seed=7)),
    "sums": lambda x: (x.sum(), wf.sqrt((x * x).mean(0)), (1 + x / 100).prod(0), x * 2),
    "extrema": lambda x: (x.max(0) - x.min(), (x > 3).any(0), (x > -3).all(0), (x > 0).sum()),
    "where extrema are": lambda x: (x.argmax(), x.argmin(0), x.T.argmax(), (x.T > 1).argmax()),
    "gram": lambda x: x.T @ x / N,
    "histogram": lambda x: wf.ones(8, x.dtype).at[wf.clip(x + 4, 0, 7).astype(wf.int32)].add(x),
    "gradient": lambda x: wf.grad(lambda y: (smooth(y) ** 2).sum())(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_chunks_of_any_length_give_the_whole_result(name):
    fn, x = FUNCTIONS[name], normal(N, 6, dtype=np.float64)
    expected, counts = wf.jit(fn)(x), set()
    for room in (1, 1.5, 3, 1000):
        split = in_small_chunks(fn, x, room=room, device="cpu")
        assert_same(split(x), expected, 1e-12)
        counts.add(split.explain(x).count)
    assert min(counts) == 1
    assert max(counts) > 6


@on("emulator", "cuda")
@pytest.mark.parametrize(
    "name", ["wrap", "heat", "random", "sums", "where extrema are", "gram", "histogram"]
)
def test_kernels_give_the_whole_result(device, name):
    fn, x = FUNCTIONS[name], normal(N, 6)
    split = in_small_chunks(fn, x, device=device)
    assert split.explain(x).count > 6
    assert_same(split(x), in_float64(fn, x), 2e-5)


def random_step(rng):
    a, b, axis = rng.randint(1, 9), rng.randint(0, 9), rng.randint(0, 1)
    mode = rng.choice(["constant", "edge", "reflect", "symmetric", "wrap"])
    step = rng.choice([-3, -1, 2])
    return rng.choice(
        [
            lambda x: wf.pad(x, ((a, b), (a % 2, b % 2)), mode=mode),
            lambda x: x[a:] * x[:-a],
            lambda x: x + wf.roll(x, a * b - 20, axis),
            lambda x: wf.concat([x[::step], x[b:]]),
            lambda x: x.at[a::step].set(x[a::step] * 2 + x[b]),
            lambda x: x.at[b:-a, 1:].add(x[a + b :, :-1]),
            lambda x: x - x.max(1, keepdims=True) + wf.arange(x.size).reshape(x.shape) % 7,
            lambda x: wf.flip(x.reshape(-1))[x.shape[1] - 1 : -1].reshape(-1, x.shape[1]),
            lambda x: wf.repeat(x, 2, axis=axis),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_rearrangements(seed):
    rng = random.Random(seed)
    steps = [random_step(rng) for _ in range(4)]

    def chain(x):
        for step in steps:
            x = step(x)
        return x, x.sum(0), x.T.argmin()

    x = np.random.default_rng(seed).integers(-9, 9, (rng.randint(60, 90), 3))
    split = in_small_chunks(chain, x, room=rng.choice([1, 1.2, 2]), device="cpu")
    assert_same(split(x), wf.jit(chain)(x))


def is_split_and_right(program, axis):
    scope = {"wf": wf}
    exec(program.source, scope)
    args = program.scale, *(layout.view(program.buffers) for layout in program.inputs)
    if not program.inputs[0].shape or not any(0 not in x.shape for x in program.expected):
        return False
    try:
        wf.chunked(scope["program"], axis, device="cpu").explain(*args)
    except wf.Error as error:
        if "cannot split" not in str(error):
            raise
        return False
    split = in_small_chunks(scope["program"], *args, axis=axis, device="cpu")
    for bounds, result in zip(program.expected, split(*args), strict=True):
        assert_within(bounds, result, f"a result along axis {axis} of\n{program}\n")
    return split.explain(*args).count > 1


def test_random_programs_are_right_or_refused():
    programs = map(generate, range(100))
    assert sum(is_split_and_right(x, axis) for x in programs for axis in (0, -1)) > 20


@on(*EVERYWHERE)
def test_files_of_over_ten_times_the_cap(device, tmp_path):
    rows, cap = (40_001, 12 << 20) if device == "cuda" else (2001, 200_000)
    normal(rows, 1024 if device == "cuda" else 256).tofile(tmp_path / "x")
    x = np.memmap(tmp_path / "x", np.float32, "r").reshape(rows, -1)
    y = np.memmap(tmp_path / "y", np.float32, "w+", shape=x.shape)

    def fn(x):
        return smooth(x), x.mean(0)

    calls = []
    split = wf.chunked(fn, 0, cap, lambda *done: calls.append(done), device=device)
    chunks = split.explain(x)
    assert x.nbytes > 10 * cap >= 10 * chunks.device_bytes
    assert (chunks.halo, chunks.programs) == (2, 4)  # first, middle, last and the mean's division
    result, mean = split(x, out=(y, None))
    assert result is y
    assert calls == [(i + 1, chunks.count) for i in range(chunks.count)]
    y.flush()
    whole = wf.jit(smooth)(torch.tensor(x, device=device)).cpu().numpy()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "y", np.float32), whole.ravel())
    assert_same(mean, x.mean(0, dtype=np.float64), 1e-6)


@on("cpu", "cuda")
def test_default_chunks_pass_through_many_threads(device):
    x = np.arange(100_000_003 if device == "cuda" else 8_400_003, dtype=np.int64)[1:]
    split = wf.chunked(lambda x: x + 1, device=device)
    assert split.explain(x).length == 2**20
    for _ in range(2):
        assert np.array_equal(split(x), x + 1)


def test_a_terabyte_needs_few_programs_and_little_memory():
    chunks = wf.chunked(lambda x: smooth(x, "wrap"), device="cpu").explain(wf.spec((2**24, 2**14)))
    assert (chunks.count, chunks.halo, chunks.programs) == (2**18, 2, 3)
    assert chunks.device_bytes < 2**28


@on(*EVERYWHERE)
def test_weights_go_up_once_even_if_they_are_as_long_as_the_axis(device):
    x, w, bias, scale = (normal(*s, seed=i) for i, s in enumerate([(64, 64)] * 2 + [(64,)] * 2))

    def fn(x, w, scale):
        return (x @ w + bias) * scale[:, None]

    split = in_small_chunks(fn, x, w, scale, device=device)
    chunks = split.explain(x, w, scale)
    assert chunks.count > 3
    assert chunks.uploaded_bytes == x.nbytes + w.nbytes + bias.nbytes + scale.nbytes
    assert_same(split(x, w, scale), in_float64(fn, x, w, scale), 1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x * (y[:N] / y.sum()),
        lambda x, y: x * (y[1:] - y[:-1]),
        lambda x, y: x * wf.repeat(y[:29], 7),
        lambda x, y: x * wf.iterate(wf.sin, y, 50)[1:],
        lambda x, y: x + y[(x > 0).astype(wf.int32) * 100],
        lambda x, y: x + wf.zeros(N).at[(y * 20).astype(wf.int32)].add(y),
    ],
)
def test_other_arrays_follow_the_math(fn):
    x, y = normal(N, dtype=np.float64), normal(N + 1, dtype=np.float64, seed=1)
    split = in_small_chunks(fn, x, y, device="cpu")
    assert split.explain(x, y).programs <= 4 < split.explain(x, y).count
    assert_same(split(x, y), wf.jit(fn)(x, y), 1e-12)


def test_equally_long_arrays_are_all_split():
    def fn(pair, rate):
        return {"a": pair[0] * rate, "b": pair[1].sum()}

    pair = [normal(50_000), normal(50_000, seed=1)]
    result = wf.chunked(fn, memory_cap=20_000, device="cpu")(pair, rate=0.5)
    assert_same((result["a"], result["b"]), (pair[0] * 0.5, pair[1].sum(dtype=np.float64)), 1e-5)


@on(*EVERYWHERE)
@pytest.mark.parametrize("axis", [1, -1])
def test_any_axis_and_strides(device, axis):
    def fn(x, w):
        return wf.diff(x, axis=axis) * w

    x, w = normal(80, 41, 6)[::-2].T, normal(6, 2, 1)[:, :1]
    expected = np.diff(x, axis=axis) * w
    y = np.zeros((*expected.shape, 2), np.float32)
    in_small_chunks(fn, x, w, axis=axis, device=device)(x, w, out=y[..., 1])
    assert_same((y[..., 0], y[..., 1]), (0 * expected, expected))


@on(*EVERYWHERE)
def test_narrow_totals_are_kept_wide(device):
    def fn(x):
        return x.sum(0), x.mT @ x

    x = torch.rand(4096, 16).to(torch.bfloat16)
    split = in_small_chunks(fn, x, device=device)
    assert split.explain(x).count > 100
    for ours, exact in zip(split(x), fn(x.double()), strict=True):
        assert ours.dtype == torch.bfloat16
        torch.testing.assert_close(ours.double(), exact, rtol=2**-8, atol=0)


def test_the_first_extremum_or_nan_wins():
    x = np.zeros((4, N), np.float32)
    x[0, 150] = x[1, 3] = x[1, 180] = 1
    x[2, [90, 170]] = x[3, 2] = np.nan

    def fn(x):
        return x[:2].argmax(), x.argmax(), x.argmax(1), x.argmin(1), x.max(1)

    assert_same(in_small_chunks(fn, x, axis=1, device="cpu")(x), fn(x))


def test_unseeded_numbers_agree_in_the_halos_and_change_between_calls():
    def fn(x):
        noise = wf.random.uniform(x.shape) + x
        return noise, wf.diff(noise)

    x = np.zeros(N, np.float32)
    split = in_small_chunks(fn, x, device="cpu")
    noise, steps = split(x)
    assert_same(steps, np.diff(noise))
    assert len(np.unique([noise, split(x)[0]])) == 2 * N


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (5, 0)])
def test_arrays_with_nothing_to_split(shape):
    x = normal(*shape)
    assert_same(wf.chunked(lambda x: (x + 1, x.sum(0)), device="cpu")(x), (x + 1, x.sum(0)))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: wf.nn.softmax(x, axis=0), "subtract needs the max over that axis"),
        (lambda x: wf.var(x), "needs the sum .* second pass"),
        (lambda x: x @ x.T, "matmul .* pairs each slice with every other"),
        (lambda x: x[x.argmax(1)], "a gather along it"),
        (lambda x: x.at[x.argmax(1)].add(1), "a scatter along it"),
        (lambda x: wf.zeros(8).at[x.argmax(1)].set(x[:, 0]), "`set` may write"),
        (lambda x: x.T.reshape(-1), "merges it into an earlier axis"),
        (lambda x: wf.iterate(smooth, x, 50), "do not take an array in chunks"),
        (lambda x: wf.attention(*[x[None, None]] * 3), "attention .* needs all of it"),
        (
            lambda x: wf.linear_attention(*[x[None, None].astype(wf.bfloat16)] * 3),
            "linear_attention needs all of it",
        ),
    ],
)
def test_what_cannot_be_split_is_refused_with_the_reason(fn, reason):
    with pytest.raises(wf.Error, match=f"cannot split along axis 0: .*{reason}"):
        wf.chunked(fn, progress=pytest.fail, device="cpu")(normal(N, 8))


def test_the_least_cap_is_exact_and_counts_the_workspace():
    def fn(x, w):
        return x @ w @ w.T

    x, w = normal(N, 4), normal(4, 4096)
    with emulated():
        cap = least_cap(fn, x, w, device="cpu")
        assert wf.chunked(fn, memory_cap=cap, device="cpu").explain(x, w).device_bytes == cap
        with pytest.raises(wf.Error, match=f"{cap - 1} bytes is too small: .* is {cap} bytes"):
            wf.chunked(fn, memory_cap=cap - 1, device="cpu")(x, w)
    assert cap >= least_cap(fn, x, w, device="cpu") + w[0].nbytes > w.nbytes


def test_bad_arguments():
    x = normal(N)
    for settings, message in [
        ({"memory_cap": 0}, "positive"),
        ({"memory_cap": "1 GB"}, "memory_cap must be an integer"),
        ({"axis": 1}, "axis 1"),
        ({"progress": 3}, "progress must be a function"),
        ({"device": "tpu"}, "the device must be"),
    ]:
        with pytest.raises(wf.Error, match=message):
            wf.chunked(wf.exp, **settings)(x)
    with pytest.raises(wf.Error, match="no array to split"):
        wf.chunked(lambda: wf.arange(3))()
    with pytest.raises(wf.Error, match="output 0 must be"):
        wf.chunked(wf.exp)(x, out=x[1:].copy())
    with pytest.raises(wf.Error, match="cannot record gradients"):
        wf.chunked(wf.exp)(torch.ones(9, requires_grad=True))


@pytest.mark.gpu
def test_arrays_on_the_gpu_are_refused():
    with pytest.raises(wf.Error, match="must lie on the host"):
        wf.chunked(wf.exp)(torch.ones(9, device="cuda"))


@on(*EVERYWHERE)
def test_out_may_be_the_input_where_that_is_safe(device):
    x = normal(N, 64)
    expected = in_float64(heat, x)
    split = in_small_chunks(heat, x, room=1.5, device=device)
    assert split.explain(x).count > 20
    assert_same(split(x, out=x), expected, 1e-5)

    before = x.copy()
    for fn, source, target in [(lambda x: wf.roll(x, -1, 0), x, x), (wf.exp, x[:-1], x[1:])]:
        with pytest.raises(wf.Error, match="output 0 overlaps input 0"):
            wf.chunked(fn, memory_cap=20_000, device=device)(source, out=target)
    assert_same(x, before)


def test_two_mappings_of_the_same_bytes_are_refused(tmp_path):
    x = normal(2 * N)
    x.tofile(tmp_path / "x")
    source, same, after = (
        np.memmap(tmp_path / "x", x.dtype, "r+", offset, (N,)) for offset in (0, 8, 4 * N)
    )
    split = wf.chunked(wf.flip, memory_cap=2048, device="cpu")
    with pytest.raises(wf.Error, match="map the same part of"):
        split(source, out=same)
    assert_same(split(source, out=after), x[:N][::-1])


def test_second_mappings_are_found_in_any_library_and_under_any_name(tmp_path):
    import torch

    x = normal(N, 2)
    x.tofile(tmp_path / "x")
    (tmp_path / "link").hardlink_to(tmp_path / "x")

    def mapped(name="x", mode="r+"):
        return np.memmap(tmp_path / name, x.dtype, mode, shape=x.shape)

    split = wf.chunked(lambda a: wf.flip(a), memory_cap=2048, device="cpu")
    with (tmp_path / "x").open("r+b") as file:
        plain = np.frombuffer(mmap.mmap(file.fileno(), 0), x.dtype).reshape(x.shape)
    shared = torch.from_file(str(tmp_path / "x"), True, x.size).view(x.shape)
    for source, out in [
        (mapped(), torch.from_numpy(mapped())),
        (mapped(mode="c"), mapped("link")),
        (plain[1:], mapped()[:0:-1]),
        (shared, plain),
    ]:
        with pytest.raises(wf.Error, match="output 0 and input 0 map the same part of"):
            split(source, out=out)
    both = wf.chunked(lambda a: (a + 1, a - 1), memory_cap=4096, device="cpu")
    with pytest.raises(wf.Error, match="output 0 and output 1 map the same part of"):
        both(x, out=(mapped(), plain))
    assert_same(split(mapped(), out=mapped(mode="c")), x[::-1, ::-1])  # the file stays as it is
    assert_same(split(mapped()[:, 0], out=mapped()[:, 1]), x[::-1, 0])


@pytest.mark.parametrize("reach", range(1, 6))
def test_no_halo_reads_what_was_overwritten(reach):
    def fn(x):
        return x.at[reach:].add(x[:-reach])

    x = normal(40, 64)
    expected = wf.jit(fn)(x)
    split = in_small_chunks(fn, x, device="cpu")
    assert split.explain(x).length == 1
    with pytest.raises(wf.Error, match="overlaps") if reach > 2 else contextlib.nullcontext():
        assert_same(split(x, out=x), expected)


@on(*EVERYWHERE)
def test_a_failure_stops_the_call_and_leaves_the_next_alone(device):
    def stop(done, count):
        if done == 3:
            raise KeyboardInterrupt

    def look_up(ids, table):
        return table[ids]

    ids, table = np.arange(20_000) % 7, normal(7)
    y = np.zeros(len(ids), np.float32)
    with pytest.raises(KeyboardInterrupt):
        wf.chunked(look_up, 0, 20_000, stop, device=device)(ids, table, out=y)
    assert y[:10].all()
    assert not y[10_000:].any()

    split = wf.chunked(look_up, 0, 20_000, device=device)
    with pytest.raises(wf.Error, match="index 9 is out of range"):
        split(np.where(np.arange(len(ids)) < 5000, ids, 9), table, out=y)
    assert not y[10_000:].any()
    assert_same(split(ids, table), table[ids])


def test_a_table_can_be_longer_than_the_queue_of_copies():
    rows = np.arange(300).astype(np.uint8)
    table = np.broadcast_to(rows[:, None], (300, 2**20))
    ids = np.arange(299, -1, -1)[:, None]
    split = wf.chunked(lambda ids, table: table[ids, 3000 * ids])
    assert split.explain(ids, table).uploaded_bytes > table.size
    assert_same(split(ids, table), rows[ids])


def test_ctrl_c_stops_a_call_that_has_no_callback():
    x = np.broadcast_to(np.float32(1), (2**33,))
    y = np.zeros(2**13, np.float32)

    def interrupt():
        while not y[0]:
            time.sleep(0.01)
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        wf.chunked(lambda x: x.reshape(len(y), -1).max(1), device="cpu")(x, out=y)
    assert not y[-1]


def test_the_benchmark_runs(device, tmp_path):
    cells = host_arrays.measure(Settings(device, tiny=True, peers=["eager"], build=tmp_path))
    assert float(cells["µs"]) > 0
    assert ("× peer" in cells) == (device == "cuda")
