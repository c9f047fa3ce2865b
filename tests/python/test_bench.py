"""The benchmark's own logic, on tiny shapes."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

import attentions
import backward_passes
import chart
import convolution
import exact
import formulas
import matmul
import products
from emulator import uncompiled
from table import Settings
from worker import JobFailed, Worker

ROOT = Path(__file__).parents[2]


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


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_failure_or_a_crash_does_not_lose_later_jobs():
    with closing(Worker()) as worker:
        with pytest.raises(JobFailed, match="ZeroDivisionError"):
            worker.call(lambda: 1 / 0)
        with pytest.raises(JobFailed, match="code 3"):
            worker.call(lambda: os._exit(3))
        assert worker.call(lambda: 6 * 7) == 42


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
