"""The folders of src/ lie in layers, and the planner knows no family by name."""

import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"
# Each may include only itself and those before it.
LAYERS = [
    *("process", "graph", "math", "gradient", "nn", "step", "lower", "kernels", "plan"),
    *("device", "dist", "cpu", "cuda", "runtime", "report", "chunked", "api"),
]


def includes(folder):
    for path in sorted((SOURCE / folder).rglob("*.*")):
        for name in re.findall(r'^#include "(?!warpfuse/)(\w+/[^"]+)"', path.read_text(), re.M):
            yield str(path.relative_to(SOURCE)), name


def test_each_folder_includes_only_those_below_it():
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} == set(LAYERS)
    upward = [
        (path, name)
        for height, folder in enumerate(LAYERS)
        for path, name in includes(folder)
        if LAYERS.index(name.split("/")[0]) > height
    ]
    assert not upward


def test_the_planner_includes_no_family():
    assert not [pair for pair in includes("plan") if re.match(r"kernels/\w+/", pair[1])]
