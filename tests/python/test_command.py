"""The `warpfuse` command."""

import json
import os
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest

import warpfuse as wf
from emulator import emulated, uncompiled
from warpfuse import _checks, _command, _core
from warpfuse._command import main
from warpfuse._operators import OPERATORS


def run_json(capsys, *arguments):
    assert main([*arguments, "--format", "json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_bench_predicts_every_operator(capsys):
    result = run_json(capsys, "bench", "--target", "h200")
    assert (result["version"], result["target"], result["measured"]) == (1, "h200", False)
    rows = {row["name"]: row for row in result["operators"]}
    assert list(rows) == [operator.name for operator in OPERATORS]
    assert all(0 < row["share"] < 1 for row in rows.values())
    assert (rows["softmax"]["bound"], rows["swiglu"]["bound"]) == ("memory", "tensor")


def test_bench_as_a_table_and_a_picture(capsys, tmp_path):
    assert main(["bench", "norm", "--target", "h200"]) == 0
    table, progress = capsys.readouterr()
    assert progress.splitlines() == ["[1/2] rms_norm", "[2/2] layer_norm"]
    assert "predicted" in table
    assert [line.split()[0] for line in table.splitlines()[3:]] == ["rms_norm", "layer_norm"]

    path = tmp_path / "roofline.svg"
    assert main(["bench", "norm", "--target", "h200", "--format", "svg", "-o", str(path)]) == 0
    assert "layer_norm" in ET.parse(path).getroot().itertext()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "options", "start"),
    [
        ("r.svg", [], "<svg"),
        ("r.JSON", [], "{"),
        ("r.txt", [], "h200"),
        ("r.svg", ["--format", "json"], "{"),
    ],
)
def test_the_format_follows_the_suffix_unless_it_is_given(tmp_path, name, options, start):
    assert main(["bench", "add", "--target", "h200", "-o", str(tmp_path / name), *options]) == 0
    assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "--target", "h1"], "unknown target 'h1'"),
        (["devices", "--target", ""], "unknown target ''"),
        (["bench", "fft", "--target", "h100"], "'fft'"),
        (["bench", "--target", "h100", "-o", "no/such/folder.svg"], "no/such/folder.svg"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(capsys, arguments, cause):
    assert main(arguments) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


BY_NAME = {operator.name: operator for operator in OPERATORS}


@pytest.mark.parametrize(
    "name", ["cross_entropy", "linear, bias, relu", "attention, causal", "attention, gradients"]
)
def test_emulated_kernels_pass_their_checks(name):
    launches = wf.stats().launches
    with emulated():
        result = _checks.check(BY_NAME[name])
    assert wf.stats().launches > launches
    assert result["correct"]
    assert result["error"] > 0


@pytest.mark.parametrize("target", ["h100", "rtx3090"])
def test_the_check_of_a_product_reaches_our_kernel(target):
    operator = BY_NAME["swiglu"]
    report = wf.jit(operator.function).explain(*operator.small, target=target)
    assert [step.family for step in report.steps] == ["matmul"]


@pytest.mark.parametrize("fault", [0.5, float("nan")])
@pytest.mark.parametrize("suffix", ["txt", "json", "svg"])
def test_one_wrong_element_shows_in_the_file_and_the_status(
    capsys, monkeypatch, tmp_path, fault, suffix
):
    def on_a_faulty_gpu(function, arrays):
        results = wf.jit(function)(*arrays)
        if len(arrays) == 3:
            results[0][7, 9] += fault
        return results

    monkeypatch.setattr(_core, "gpu_count", lambda: 1)
    monkeypatch.setattr(wf.Jitted, "profile", lambda f, *specs: f.explain(*specs, target="a100"))
    monkeypatch.setattr(_command, "versions", lambda: {"driver": "13.0"})
    monkeypatch.setattr(_checks, "on_the_gpu", on_a_faulty_gpu)
    path = tmp_path / f"card.{suffix}"
    with uncompiled():
        assert main(["bench", "norm", "-o", str(path)]) == 1
    assert capsys.readouterr().err.endswith("WRONG RESULTS from: layer_norm\n")
    text = path.read_text(encoding="utf-8")
    if suffix == "json":
        assert [row["correct"] for row in json.loads(text)["operators"]] == [True, False]
    else:
        assert "WRONG" in text
    assert suffix == "svg" or ("sm_80" in text and "13.0" in text)


def test_a_named_device(capsys):
    (gpu,) = run_json(capsys, "devices", "--target", "a100")["devices"]
    assert (gpu["sm_count"], gpu["ceilings"]["origin"]) == (108, "published")


def test_a_device_that_fails_does_not_hide_the_others(capsys, monkeypatch):
    def measured_gpu(index):
        if index == 0:
            raise wf.Error("out of memory")
        return _core.named_gpu("a100")

    monkeypatch.setattr(_core, "gpu_count", lambda: 2)
    monkeypatch.setattr(_core, "measured_gpu", measured_gpu)
    full, usable = run_json(capsys, "devices")["devices"]
    assert full == {"device": "cuda:0", "error": "out of memory"}
    assert (usable["device"], usable["sm_count"]) == ("cuda:1", 108)
    assert main(["devices"]) == 0
    assert capsys.readouterr().out.startswith("cuda:0: out of memory\ncuda:1: a100")


@pytest.mark.skipif(wf.gpu_count() > 0, reason="there is a GPU")
def test_with_no_gpu_it_points_at_targets(capsys):
    assert (main(["devices"]), main(["bench"])) == (0, 1)
    assert all("--target" in text for text in capsys.readouterr())
    assert run_json(capsys, "devices")["devices"] == []


def test_cache_is_shown_and_cleared(tmp_path):
    def command(*arguments):
        return subprocess.check_output(
            [sys.executable, "-m", "warpfuse", *arguments],
            env=os.environ | {"WARPFUSE_CACHE_DIR": str(tmp_path)},
            text=True,
        )

    command("bench", "add", "--target", "h100")
    assert f"{tmp_path}: 1 kernels" in command("cache")
    assert "removed 1" in command("cache", "clear")
    assert "0 kernels" in command("cache", "show")


@pytest.mark.gpu
def test_devices_and_bench_measure(capsys):
    gpus = run_json(capsys, "devices")["devices"]
    assert len(gpus) == wf.gpu_count()
    assert gpus[0]["memory_bytes"] > gpus[0]["l2_bytes"] > 0
    result = run_json(capsys, "bench")
    assert result["measured"]
    assert result["ceilings"] == gpus[0]["ceilings"]
    assert all(row["seconds"] > 0 and row["correct"] for row in result["operators"])
    assert result["target"] == gpus[0]["name"]
    assert float(result["versions"]["driver"]) >= 13
