"""examples/cavity.cpp against the published velocities."""

import os
import re
import subprocess
from xml.etree import ElementTree

from emulator import BUILD


def cavity(cells, picture, device):
    settings = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [BUILD / "examples/cavity", str(cells), picture]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


def test_the_centre_lines_match_and_the_flow_is_drawn(device, tmp_path):
    run = cavity(32 if device == "cpu" else 128, tmp_path / "flow.svg", device)
    assert run.returncode == 0, run.stdout + run.stderr
    assert ("on cpu" in run.stdout) == (device == "cpu")
    u, v = map(float, re.findall(r"(\S+)%", run.stdout))
    assert max(u, v) < 2

    paths = ElementTree.parse(tmp_path / "flow.svg").findall("{*}path[@stroke]")
    assert len(paths) == 9
    for path in paths:  # each goes round the vortex, and ends where it began
        points = [int(number) for number in path.get("d")[1:].split()]
        assert min(points[1::2]) < 265 < max(points[1::2])
        assert abs(points[0] - points[-2]) + abs(points[1] - points[-1]) < 40


def test_too_coarse_a_grid_fails(tmp_path):
    run = cavity(8, tmp_path / "flow.svg", "cpu")
    assert run.returncode == 1
    assert "not within 2%" in run.stderr
