"""Kernel folders: filled by one process, and used by another."""

import re
import shutil

import numpy as np
import pytest

import warpfuse as wf
from emulator import compiled_for
from test_processes import finish, start

# A product, attention, reductions, a scatter in place, and their gradients.
MODEL = """
    import json, torch, warpfuse as wf

    @wf.jit
    def loss(x, weight):
        heads = wf.reshape(wf.nn.silu(x @ weight), (1, 2, 256, 64))
        return wf.mean(wf.nn.softmax(wf.attention(heads, heads, heads)) ** 2)

    @wf.jit
    def update(cache, rows, values):
        return cache.at[rows].set(values)

    device = "cuda" if wf.gpu_count() else "cpu"
    x = torch.ones(512, 64, dtype=torch.bfloat16, device=device)
    weight = torch.ones(64, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    cache = torch.zeros(16, 64, device=device)
    loss(x, weight).backward()
    update(cache, torch.tensor([3], device=device), torch.ones(1, 64, device=device), out=cache)
    print(json.dumps([wf.stats().compiles, wf.stats().disk_hits, cache.sum().item()]))
"""


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "kernels"
    wf.close_kernel_folder()


def test_an_unchanged_program_fills_a_folder_on_the_cpu_and_runs_from_it(folder, device):
    import torch

    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        if (gpu.major, gpu.multi_processor_count) != (9, 132):
            pytest.skip("this GPU is not the target h100")
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "WARPFUSE_ALSO_COMPILE": "h100"}
    finish(start(MODEL, WARPFUSE_FILL_KERNEL_FOLDER=str(folder), **on_cpu))
    moved = shutil.move(folder, folder.with_name("moved"))
    before = {path: path.stat().st_mtime_ns for path in [moved, *moved.iterdir()]}

    where = on_cpu if device == "cpu" else {}
    compiles, reads, total = finish(start(MODEL, WARPFUSE_USE_KERNEL_FOLDER=str(moved), **where))
    assert (compiles, reads, total) == (0, len(list(moved.glob("*.kernel"))), 64)
    assert before == {path: path.stat().st_mtime_ns for path in [moved, *moved.iterdir()]}


def test_a_folder_in_use_loads_no_nvrtc(folder):
    wf.fill_kernel_folder(folder)
    wf.exp.precompile(wf.spec(1024), target="h100")
    user = start(f"""
        import json, warpfuse as wf
        wf.use_kernel_folder({str(folder)!r})
        assert wf.exp.precompile(wf.spec(2048), target="h100").steps[0].registers > 0
        try:
            wf.sin.precompile(wf.spec(2048), target="h100")
        except wf.Error as error:
            print(json.dumps([str(error), "libnvrtc" in open("/proc/self/maps").read()]))
    """)
    message, loaded = finish(user)
    assert re.search(r"warpfuse_map_sin_\w{4} for sm_90a", message)
    assert "computes [sin]" in message
    assert not loaded


def test_a_tilde_is_the_home_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    wf.fill_kernel_folder("~/kernels")
    wf.use_kernel_folder("~/kernels")
    assert [path.parent for path in tmp_path.rglob("warpfuse-format.txt")] == [folder]


def test_a_run_on_the_cpu_with_no_target_fills_nothing_and_the_next_run_says_why(folder):
    script = "import numpy, warpfuse as wf; print(wf.exp(numpy.zeros(1)).tolist())"
    finish(start(script, WARPFUSE_FILL_KERNEL_FOLDER=str(folder), WARPFUSE_ALSO_COMPILE=""))
    with pytest.raises(wf.Error, match="only for the targets in WARPFUSE_ALSO_COMPILE"):
        wf.use_kernel_folder(folder)


@pytest.mark.parametrize(("targets", "kernels"), [(["a100", "b200"], 2), (["a100|b200"], 1)])
def test_a_call_that_was_planned_before_fills_a_folder_for_each_entry(folder, targets, kernels):
    double, x = wf.jit(lambda x: 2 * x), np.zeros(64, np.float32)
    with compiled_for(["h100"]):
        double(x)
    with compiled_for(targets):
        double(x)
        wf.fill_kernel_folder(folder)
        double(x)
    assert len(list(folder.glob("*.kernel"))) == kernels


def test_targets_joined_by_a_bar_keep_the_kernels_that_only_one_has(folder):
    layer, x = wf.jit(lambda x: wf.nn.silu(x @ x)), np.zeros((256, 256), np.float16)
    wf.fill_kernel_folder(folder)
    with compiled_for(["b200|h100"]):
        layer(x)
    wf.use_kernel_folder(folder)
    plans = [layer.explain(x, target=target).steps for target in ("b200", "h100")]
    assert [[step.family for step in plan] for plan in plans] == [["library", "map"], ["matmul"]]


def test_cpu_arrays_stand_for_strides_and_overlap(folder):
    @wf.jit
    def shift(x):
        return wf.roll(x, 1, axis=0) + 1

    x = np.empty((64, 64), np.float32)
    layouts = [(x, None), (x.T, None), (x, x)]
    wf.fill_kernel_folder(folder)
    for array, out in layouts:
        wf.use_kernel_folder(folder)
        with pytest.raises(wf.Error, match="lacks a kernel"):
            shift.precompile(array, out=out, target="a100")
        wf.fill_kernel_folder(folder)
        shift.precompile(array, out=out, target="a100")
    wf.use_kernel_folder(folder)
    assert [len(shift.explain(a, out=out, target="a100").steps) for a, out in layouts] == [1, 1, 2]


def test_one_spec_as_argument_and_out_means_in_place():
    def sources(array, out):
        report = wf.roll.explain(array, 1, out=out, target="a100")
        return [step.source for step in report.steps]

    x, spec = np.empty(4096, np.float32), wf.spec(4096)
    assert sources(spec, spec) == sources(x, x) != sources(x, None) == sources(spec, wf.spec(4096))


def test_both_variables_at_once_are_refused(folder):
    process = start(
        "import warpfuse as wf; wf.exp.precompile(wf.spec(8), target='h100')",
        WARPFUSE_FILL_KERNEL_FOLDER=str(folder),
        WARPFUSE_USE_KERNEL_FOLDER=str(folder),
    )
    assert "are both set" in process.communicate()[1]
