"""`profile`, the predictions of `explain`, and the roofline."""

import itertools
import xml.etree.ElementTree as ET

import pytest
import torch

import warpfuse as wf
from emulator import emulated

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def where(device):
    """The emulator stands in for a GPU, with times that mean nothing."""
    if device == "cuda":
        yield device
    else:
        with emulated():
            yield device


def half(*shape):
    return wf.spec(shape, wf.bfloat16)


def predicted(function, *inputs, target="h100"):
    return wf.jit(function).explain(*inputs, target=target)


def hints(report):
    return " ".join(hint for step in report.steps for hint in step.hints)


def attention_step(report):
    (step,) = (step for step in report.steps if step.family == "attention")
    return step


# ---- Measuring


def test_profile_reports_each_step_against_measured_ceilings(where):
    f = wf.jit(lambda x, w: wf.nn.softmax(x @ w))
    x, w = torch.randn(64, 32, device=where), torch.randn(32, 128, device=where)
    report = f.profile(x, w)
    assert (report.measured, report.made_up_inputs) == (True, False)
    most = report.ceilings
    assert most.origin == "measured"
    assert [step.family for step in report.steps] == ["library", "reduce"]
    for step in report.steps:
        least = max(step.bytes / most.bytes, step.flops / most.float32_flops)
        assert step.share == pytest.approx(least / step.seconds)
    assert report.seconds == pytest.approx(sum(step.seconds for step in report.steps))
    assert 0 < report.steps[1].occupancy <= 1
    assert "predicted" not in str(report)

    # Ceilings are measured once, and then serve `explain` too.
    assert f.profile(x, w).ceilings.bytes == most.bytes
    assert f.explain(x, w).ceilings.bytes == most.bytes


@pytest.mark.parametrize("view", [slice(None), slice(3, 40), slice(1, None, 2)])
def test_an_update_in_place_is_not_applied(where, view):
    memory = torch.arange(64.0, device=where)
    version = memory._version
    f = wf.jit(lambda x: x + 1)
    f.profile(memory[view], out=memory[view])
    f.profile(memory[1:], out=memory[:-1])
    f.profile(wf.spec(64), out=memory)
    assert memory.tolist() == list(range(64))
    assert memory._version == version


def test_each_run_in_place_starts_from_the_same_values(where):
    @wf.jit
    def append(cache, position, row):
        return cache.at[position].set(row), position + 1

    cache, row = torch.zeros(500, 64, device=where), torch.ones(1, 64, device=where)
    position = torch.tensor([499], device=where)  # a second step would be out of range
    report = append.profile(cache, position, row, out=(cache, position))
    assert sum(step.bytes for step in report.steps) < cache.nbytes / 10  # still in place
    assert (position.item(), cache.count_nonzero().item()) == (499, 0)


def test_an_index_out_of_range_raises_from_profile(where):
    x, index = torch.zeros(4, device=where), torch.tensor([9], device=where)
    with pytest.raises(wf.Error, match="index 9"):
        wf.jit(lambda x, index: x[index]).profile(x, index)
    wf.synchronize()


def test_profile_draws_none_of_the_callers_random_numbers(where):
    noisy = wf.jit(lambda x: x + wf.random.uniform(x.shape))
    x = torch.zeros(64, device=where)

    def draws(profiles):
        wf.seed(3)
        torch.manual_seed(3)
        for argument in profiles:
            noisy.profile(argument)
        return noisy(x).tolist(), wf.random.uniform((8,)).tolist()

    assert draws([x, wf.spec(64)]) == draws([])


def test_specs_become_arrays(where):
    f = wf.jit(lambda table, rows, keep: wf.where(keep, table[rows], 0))
    report = f.profile(half(4, 64), wf.spec(8, wf.int64), wf.spec(64, wf.bool))
    assert report.made_up_inputs
    assert report.seconds > 0
    assert "zero integers" in str(report)
    empty = f.profile(half(4, 64), wf.spec(0, wf.int64), wf.spec(64, wf.bool))
    assert (empty.steps, empty.share) == ([], None)
    ET.fromstring(empty.svg())


def test_methods_and_the_backward_pass(where):
    class Layer:
        weight = torch.ones(128, device=where, requires_grad=True)

        @wf.jit
        def forward(self, x):
            return wf.nn.softmax(x * self.weight)

    x = torch.randn(64, 128, device=where)
    report, plan = Layer().forward.profile(x), Layer().forward.explain(x)
    assert report.backward.measured
    assert not report.backward.made_up_inputs
    assert [s.source for s in report.backward.steps] == [s.source for s in plan.backward.steps]
    assert [kept.name for kept in report.kept] == [kept.name for kept in plan.kept]
    assert ">b0<" in report.svg()
    assert Layer.weight.grad is None


def test_profile_counts_the_keys_within_each_length(where):
    if where == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper fuses attention")
    q = torch.randn(2, 2, 64, device=where, dtype=torch.bfloat16)
    pages = torch.randn(32, 16, 1, 64, device=where, dtype=torch.bfloat16)
    table = torch.arange(32, device=where, dtype=torch.int32).reshape(2, 16)
    lengths = torch.tensor([32, 96], device=where, dtype=torch.int32)
    f = wf.jit(lambda q, pages, table, n: wf.paged_attention(q, pages, pages, table, n))
    bound = attention_step(f.explain(q, pages, table, lengths))
    step = attention_step(f.profile(q, pages, table, lengths))
    assert bound.share is None
    assert step.share is not None
    assert step.flops == pytest.approx(4 * 64 * 2 * (32 + 96), rel=0.01)
    assert bound.bytes - step.bytes == pytest.approx(2 * 2 * 64 * (512 - 128), rel=0.01)


def test_profile_needs_a_gpu():
    f = wf.jit(lambda x: x + 1)
    with pytest.raises(wf.Error, match=r"arrays lie on the CPU.*explain"):
        f.profile(torch.ones(4))
    with pytest.raises(wf.Error, match="is for explain"):
        f.profile(wf.spec(4), target="h100")
    if wf.gpu_count() == 0:
        with pytest.raises(wf.Error, match=r"there is none.*explain"):
            f.profile(wf.spec(4))


@pytest.mark.gpu
def test_profile_on_a_side_stream_but_not_in_a_capture():
    f = wf.jit(lambda x: x + 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(1 << 20, device="cuda")
        assert f.profile(x).seconds > 0
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        f(x)
        with pytest.raises(wf.Error, match="CUDA graph"):
            f.profile(x)


# ---- Predicting


def test_a_prediction_names_its_bound():
    def product(dtype, rows):
        x, w = wf.spec((rows, 4096), dtype), wf.spec((4096, 4096), dtype)
        return predicted(lambda x, w: wf.matmul(x, w, precision="native"), x, w)

    for dtype, bound in (wf.float16, "tensor"), (wf.float32, "float32"), (wf.float64, "float64"):
        assert product(dtype, 4096).steps[0].bound == bound
        assert product(dtype, 1).steps[0].bound == "memory"
    report = predicted(lambda x: x * x, wf.spec(1 << 28))
    (step,) = report.steps
    assert not report.measured
    assert "predicted" in str(report)
    assert step.seconds == pytest.approx(2**31 / 3e12, rel=0.01)
    assert (step.occupancy, step.waves, step.hints) == (1, -(-step.blocks // (132 * 8)), [])

    def powers(x, factor):
        for _ in range(20):
            x = x * x + factor
        return x

    for dtype, bound in (wf.float32, "memory"), (wf.float64, "float64"):
        (step,) = predicted(powers, wf.spec(1 << 24, dtype), 0.5, target="l40s").steps
        assert step.bound == bound


def test_products_count_waves_of_tiles():
    def biased(batch):  # 64 x 128 is the smallest tile
        return predicted(lambda x, w: x @ w + 1, half(batch, 64, 2048), half(batch, 2048, 128))

    (step,) = biased(133).steps
    assert (step.blocks, step.waves) == (132, 2)
    assert step.idle == pytest.approx(131 / 132)
    assert "the last of 2 waves" in step.hints[0]
    assert (biased(132).steps[0].idle, hints(biased(132))) == (0, "")


def test_blocks_that_share_an_sm_take_more_tiles_in_a_wave():
    def attend(heads, target):
        return predicted(wf.attention, *[half(1, heads, 1024, 64)] * 3, target=target).steps[0]

    full, over = attend(27, "a100"), attend(28, "a100")
    assert (full.blocks, full.waves, full.idle, full.hints) == (2 * 108, 1, 0, [])
    assert over.waves == 2
    assert "there are 224 tiles, and 216 run at once" in over.hints[0]


def test_mma_sync_is_not_expected_to_reach_a_newer_instructions_ceiling():
    with wf.options(portable=True):
        (step,) = predicted(wf.attention, *[half(33, 8, 1024, 64)] * 3).steps
    assert 0.5 < step.share < 0.62
    assert "mma.sync" in step.hints[0]


def test_hints_blame_the_shape():
    assert "too small" in hints(predicted(lambda x: x + 1, wf.spec(1000)))
    assert "not aligned" in hints(predicted(wf.nn.softmax, half(4096, 4099)))
    assert "not aligned" in hints(
        predicted(wf.matmul, half(4096, 4099), half(4099, 4096), target="b200")
    )
    assert hints(predicted(lambda x: x + 1, half(4096, 4099))) == ""  # one long row
    assert "costly" in hints(predicted(lambda x: wf.erf(wf.sin(x) ** x), wf.spec(1 << 24)))
    few = predicted(wf.attention, half(1, 1, 8192, 256), *[half(1, 1, 512, 256)] * 2)
    assert "too few tiles: 64 for 132 SMs" in hints(few)
    assert max(map(len, str(few).splitlines())) <= 110


@pytest.mark.parametrize(
    ("mask", "shown"),
    [(None, 1), (wf.masks.causal(), 1 / 2), (wf.masks.sliding_window(1024), 1 / 4 - 1 / 32)],
)
def test_attention_counts_the_scores_that_its_mask_shows(mask, shown):
    report = predicted(lambda q: wf.attention(q, q, q, mask=mask), half(2, 16, 4096, 128))
    step = attention_step(report)
    assert step.flops == pytest.approx(shown * 4 * 128 * 2 * 16 * 4096**2, rel=0.01)
    assert (step.waves, step.bound) == (-(-2 * 16 * 32 // 132), "tensor")
    assert step.share < 1


# ---- Drawing


def test_labels_are_escaped_and_do_not_collide():
    report = predicted(lambda x: x * x, wf.spec(1 << 28))
    names = ["<script>&\x01", *(f"copy {i}" for i in range(29))]
    root = ET.fromstring(wf.roofline_svg([(name, report) for name in names]))
    texts = list(root.iter(f"{SVG}text"))
    assert {"<script>& ", "and 7 shorter ones"} <= {text.text for text in texts}
    labels = [
        (float(text.get("x")), float(text.get("y")))
        for text in texts
        if text.get("text-anchor") == "middle" and text.text in map(str, range(2, 10))
    ]
    assert len(labels) == 8
    for (x, y), (other_x, other_y) in itertools.combinations(labels, 2):
        assert abs(x - other_x) > 8 or abs(y - other_y) > 12


def test_a_notebook_shows_the_roofline_and_the_table():
    report = predicted(lambda x: x + 1, wf.spec(1000))
    assert "<1%" in str(report)
    picture, table = ET.fromstring(f"<div>{report._repr_html_()}</div>")
    assert (picture.tag, table.text) == (f"{SVG}svg", str(report))


def test_one_roofline_is_of_one_gpu():
    reports = [(name, predicted(wf.abs, wf.spec(8), target=name)) for name in ("h100", "h200")]
    with pytest.raises(wf.Error, match="'h200' differs"):
        wf.roofline_svg(reports)
    with pytest.raises(wf.Error, match="no reports"):
        wf.roofline_svg([])
