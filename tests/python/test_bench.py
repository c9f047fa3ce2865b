"""The benchmark's own logic, on tiny shapes."""

import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import architectures
import attentions
import backward_passes
import chains
import chart
import convolution
import exact
import formulas
import kernel_libraries
import linear_attentions
import matmul
import pooling
import products
import runner
import steps
import timing
import warpfuse as wf
import wide
from emulator import uncompiled
from table import Settings

ROOT = Path(__file__).parents[2]
forks = pytest.mark.filterwarnings("ignore:.*fork")


def tiny_page(folder, *options):
    page = folder / "page.md"
    options = ["--tiny", "--peers", "eager", *options, "--output", page]
    subprocess.run(
        [sys.executable, ROOT / "bench/run.py", *options],
        env={**os.environ, "WARPFUSE_ALSO_COMPILE": ""},
        check=True,
    )
    return page.read_text()


def test_every_operator_is_checked_and_reaches_the_page(tmp_path):
    text = tiny_page(tmp_path, "--tables", "memory-bound", "neighbours")
    assert text.count("tiny shapes.") == 2
    assert "| softmax, 4096×50257 " in text
    assert "## Method" in text


@pytest.mark.parametrize("error", [0.1, float("nan")])
def test_one_wrong_element_fails_the_check(error):
    workload = formulas.softmax(8, 8)
    inputs = workload.inputs(Settings("cpu", tiny=True, peers=[], build=ROOT))
    result = torch.softmax(inputs[0], -1)
    workload.check(inputs, result)
    result[1, 2] += error
    with pytest.raises(ValueError, match="1 of 64 elements are wrong; number 10 "):
        workload.check(inputs, result)


def test_a_plain_product_also_reports_our_own_kernel():
    settings = Settings("cpu", tiny=True, peers=["eager"], build=ROOT)
    cells = matmul.measure(products.plain(8, 8, 8), 0, 1, settings)
    assert (cells["Steps"], cells["Holds"]) == ("library", "**no**")  # its workspace is too large
    assert cells["Own kernel"]


@pytest.mark.parametrize("layer", convolution.LAYERS, ids=lambda layer: layer.name)
def test_each_convolution_is_checked_and_timed(layer):
    with uncompiled():
        cells = convolution.measure(layer, Settings("cpu", tiny=True, peers=[], build=ROOT))
    assert float(cells["µs"]) > 0
    assert "MiB of workspace" in cells["Detail"]


@pytest.mark.parametrize("row", pooling.ROWS, ids=lambda row: row.name)
def test_each_depthwise_layer_and_pool_is_checked_and_timed(row):
    with uncompiled():
        cells = row.measure(Settings("cpu", tiny=True, peers=["eager"], build=ROOT))
    assert float(cells["× peer"]) > 0
    assert "of a copy" in cells["Detail"]


def test_one_wrong_centroid_fails_the_check():
    workload = products.nearest_centroid(8, 8, 8)
    inputs = workload.inputs(Settings("cpu", tiny=True, peers=[], build=ROOT))
    result = workload.theirs(*inputs)
    workload.check(inputs, result)
    result[3] = torch.cdist(*(x.float() for x in inputs))[3].argmax()
    with pytest.raises(ValueError, match="1 of 8 rows"):
        workload.check(inputs, result)


def test_one_wrong_element_of_attention_fails_the_check():
    workload = attentions.prefill(attentions.ALIBI, 8, 256, batch=1)
    inputs = workload.inputs(Settings("cpu", tiny=True, peers=[], build=ROOT))
    q, k, v, slopes = inputs
    distance = torch.arange(8) - torch.arange(8)[:, None]
    bias = (slopes[:, None, None] * distance).where(distance <= 0, -torch.inf)
    result = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), bias)
    workload.check(inputs, result)
    assert workload.flops(inputs) == 4 * q.shape[3] * 8 * 36
    result[0, 7, 3, 2] += 0.1
    with pytest.raises(ValueError, match="1 sampled"):
        workload.check(inputs, result)


def test_each_kind_of_training_row_is_checked_and_reaches_the_page(tmp_path):
    text = tiny_page(
        tmp_path, "--tables", "training", "--rows", "unmasked|documents|norm|both|Adam"
    )
    table = text.partition("<!-- training -->")[2].partition("<!-- end -->")[0]
    assert table.count("| TFLOP/s ") == 3
    assert table.count("| of copy ") == 2
    assert all(f"| {peer} " in table for peer in ("Flash", "eager", "fused"))


@pytest.mark.parametrize("error", [1.05, float("nan")])
def test_one_wrong_block_of_a_gradient_fails_the_check(error):
    right = torch.randn(1000, 8)
    ours = right.bfloat16()
    backward_passes.check_close("dx", ours, right)
    ours[960:] *= error
    with pytest.raises(ValueError, match="a block of dx"):
        backward_passes.check_close("dx", ours, right)


@forks
def test_a_failure_a_crash_or_a_hang_does_not_lose_other_jobs():
    def partly():
        runner.publish("so far")
        return 1 / 0

    jobs = [partly, lambda: os._exit(3), lambda: time.sleep(600), lambda: 6 * 7]
    outcomes = sorted(runner.side_by_side(jobs, 2, timeout=2), key=lambda o: o.number)
    assert [(o.result, o.failure) for o in outcomes] == [
        ("so far", "ZeroDivisionError: division by zero"),
        (None, "the process ended with code 3"),
        (None, "no result after 2 s"),
        (42, None),
    ]


@forks
def test_other_jobs_and_their_children_stand_still_while_one_is_alone():
    ticks, done = runner.PROCESSES.RawValue("q"), runner.PROCESSES.RawValue("b")

    def tick():
        while not done.value:
            ticks.value += 1
            time.sleep(0.005)

    def timed():
        while not ticks.value:
            time.sleep(0.005)
        with runner.alone():
            before = ticks.value
            time.sleep(0.2)
            during = ticks.value - before
        done.value = 1
        return during

    jobs = [partial(runner.in_new_process, tick), timed]
    outcomes = {o.number: o for o in runner.side_by_side(jobs, 2, timeout=30)}
    assert not any(outcome.failure for outcome in outcomes.values())
    assert outcomes[1].result <= 1  # the signal may still be on its way


@forks
def test_a_room_holds_one_job_and_one_that_runs_out_of_memory_is_tried_again():
    inside, entries = runner.PROCESSES.RawValue("q"), runner.PROCESSES.RawValue("q")

    @runner.roomy()
    def job():
        entries.value += 1
        if entries.value == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        inside.value += 1
        time.sleep(0.05)
        crowd = inside.value
        inside.value -= 1
        return crowd

    assert [o.result for o in runner.side_by_side([job] * 3, 3, rooms=1)] == [1, 1, 1]


def test_every_other_round_goes_backwards():
    turns = []
    timing.race({"a": lambda: "a", "b": lambda: "b"}, lambda run: turns.append(run()) or 1)
    assert "".join(turns) == "abbaab"


@pytest.mark.parametrize(
    ("peer", "stays"), [(torch.ones, True), (torch.zeros, False), (len, False)]
)
def test_a_library_counts_only_if_it_gives_our_result(peer, stays):
    contenders = {"warpfuse": partial(torch.ones, 3), "QuACK": partial(peer, 3)}
    assert ("QuACK" in kernel_libraries.that_work(contenders)) == stays


def test_the_chart_names_a_library_that_is_the_fastest_peer():
    page = "|Workload|cuDNN|FA4|× peer|\n|-|-|-|-|\n|causal, 4×16×8192×128|600|{}|0.9|\n"
    assert "0.90 × FlashAttention-4" in chart.draw(page.format(650))
    assert "0.90 × cuDNN" in chart.draw(page.format(550))


@pytest.mark.parametrize("row", linear_attentions.ROWS, ids=lambda row: row.name)
def test_linear_attention_is_checked_and_timed(row):
    with uncompiled():
        cells = row.measure(Settings("cpu", tiny=True, peers=[], build=ROOT))
    assert float(cells["Warpfuse"]) > 0


def test_linear_attention_without_its_decay_fails_the_check():
    layer = linear_attentions.DELTA
    *tokens, log_decay, beta = layer.inputs(Settings("cpu", tiny=True, peers=[], build=ROOT))
    with uncompiled(), pytest.raises(ValueError, match="result 0 is off by"):
        layer.check([*tokens, log_decay, beta], [wf.linear_attention(*tokens, beta=beta)])


def test_cliffs_are_checked_and_reach_the_page(tmp_path):
    rows = "vector|ELU|loop|host|iterate|scan"
    text = tiny_page(tmp_path, "--tables", "cliffs", "loops", "--rows", rows)
    assert text.count("tiny shapes.") == 2


def test_portable_rows_are_checked_and_reach_the_page(tmp_path):
    text = tiny_page(tmp_path, "--tables", "portable", "--rows", "x64$|documents|decode|GELU")
    table = text.partition("<!-- portable -->")[2].partition("<!-- end -->")[0]
    assert table.count("| FlashAttention-2 ") == 2
    assert all(f"| our {peer} kernel " in table for peer in ("causal", "Hopper"))
    assert "GELU" in table


def test_a_seed_draws_the_same_rows_each_time_and_another_seed_others():
    def names(seed):
        return [case.name for case in (*architectures.draw(seed), *chains.draw(seed, 8))]

    assert names(0) == names(0)
    assert len(set(names(0)) - set(names(1))) > 24
    assert all(mode in str(names(0)) for mode in (*steps.MODES, "channels last", "float32"))


@pytest.mark.parametrize("error", [1.05, float("nan")])
def test_one_wrong_gradient_of_a_model_fails_the_check(error):
    build = partial(chains.build, [("Linear", 8, 8), ("GELU",)], [2, 5, 8], True)
    step = steps.Case("", "", "training", build).step("cpu")
    found = step()
    exact = step.exact()
    usual = steps.errors(found, exact)
    assert steps.fault(usual, usual) is None
    found["0.weight"] = found["0.weight"] * error
    assert steps.fault(steps.errors(found, exact), usual).startswith("0.weight is off by")


def test_the_wide_suite_reports_steps_and_takes_its_peer_from_an_earlier_run(tmp_path):
    name = next(chains.draw(13, 1)).name
    earlier = {"name": name, "inductor": {"seconds": 1e-9, "peak": 1, "first": 1}}
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    (tmp_path / "old.json").write_text(json.dumps({"hardware": hardware, "rows": [earlier]}))
    options = ["--tiny", "--seed", "13", "--models", "0", "--chains", "1", "--peers"]
    files = [tmp_path / "old.json", "--output", tmp_path / "new.json"]
    text = subprocess.check_output(
        [sys.executable, wide.__file__, *options, *files],
        env={**os.environ, "WARPFUSE_ALSO_COMPILE": ""},
        text=True,
    )
    (row,) = json.loads((tmp_path / "new.json").read_text())["rows"]
    assert all(step["family"] in step["text"] for step in row["warpfuse"]["steps"])
    assert row["warpfuse"]["steps"][0]["text"] in text
    assert re.search(rf"^0.00 .* {re.escape(name)}\*$", text, re.MULTILINE), text


@pytest.mark.parametrize("name", chart.CHARTS)
def test_the_charts_show_the_page(name):
    drawn = chart.CHARTS[name]((ROOT / "docs/performance.md").read_text())
    assert drawn == (ROOT / "docs" / name).read_text()


def test_precision_rows_are_checked_and_reach_the_page(tmp_path):
    assert tiny_page(tmp_path, "--tables", "precision", "accuracy").count("tiny shapes.") == 2


def test_errors_are_measured_against_the_exact_sum():
    a, b = torch.tensor([[1 + 2**-40, 1]], dtype=torch.float64), torch.ones(2, 1).double()
    b[:, 0] = torch.tensor([1 - 2**-40, -1], dtype=torch.float64)
    assert exact.errors(a, b, torch.zeros(1, 1), side=1).item() == 2**-81


def test_models_are_checked_and_reach_the_page(tmp_path):
    text = tiny_page(tmp_path, "--tables", "models", "decoding", "--rows", "GPT-2|examples")
    assert text.count("tiny shapes.") == 2
    assert "Failure" not in text
