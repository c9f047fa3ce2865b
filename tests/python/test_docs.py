"""The Python examples of each page run, in order, as one script."""

import re
from pathlib import Path

import pytest

import warpfuse as wf

ROOT = Path(__file__).parents[2]


PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", sorted(str(page.relative_to(ROOT)) for page in PAGES))
def test_examples_run(page, device):
    import torch

    if torch.cuda.is_available() != (device == "cuda"):
        pytest.skip("the examples use the GPU if there is one")
    text = (ROOT / page).read_text()
    examples = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert examples
    namespace = {"__name__": "example"}
    for example in examples:
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], ROOT / page, "exec"), namespace)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    assert {name for m in (wf, wf.dist, wf.nn, wf.masks, wf.random) for name in m.__all__} <= listed
