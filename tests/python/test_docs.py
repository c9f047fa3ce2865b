"""The Python examples of each page run, in order, as one script.

A listing after `<!-- generated: EXPRESSION -->` is that expression's value, given the examples'
variables. Run this file to rewrite those of the walkthrough.
"""

import re
from pathlib import Path

import pytest

import warpfuse as wf

ROOT = Path(__file__).parents[2]
WALKTHROUGH = ROOT / "docs/walkthrough.md"
LISTING = re.compile(r"^(<!-- generated: ([^\n]*) -->\n```\w+\n).*?^```", re.MULTILINE | re.DOTALL)

PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


def run_examples(page):
    text = page.read_text()
    examples = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert examples
    namespace = {"__name__": "example"}
    for example in examples:
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], page, "exec"), namespace)
    return namespace


def steps(report):
    """Less than the report's own table, whose registers depend on NVRTC's release."""
    return "\n".join(
        f"step {number}: {step.family}, moves {step.bytes / 1e6:.1f} MB\n"
        f"  fused: {', '.join(step.operations)}\n  ended: {step.reason}"
        for number, step in enumerate(report.steps)
    )


def excerpt(report, *marks, constants=""):
    """The paragraphs of the first step's source that hold a mark. Of `Body`'s constants, it keeps
    those that match `constants`."""
    source = report.steps[0].source
    assert all(mark in source for mark in marks)
    kept = [part for part in source.strip().split("\n\n") if any(mark in part for mark in marks)]
    # A kernel's name ends in a hash of all its source, most of which is left out.
    text = re.sub(r"(KERNEL\(\w+_)\w{4},", r"\1<hash>,", "\n\n".join(kept))
    return re.sub(rf"^  static constexpr (?!.*({constants})).*\n", "", text, flags=re.MULTILINE)


def generated(page):
    names = {**run_examples(page), "steps": steps, "excerpt": excerpt}
    text, count = LISTING.subn(lambda at: f"{at[1]}{eval(at[2], names)}\n```", page.read_text())
    assert count == text.count("<!-- generated") > 0
    return text


@pytest.mark.parametrize("page", sorted(str(page.relative_to(ROOT)) for page in PAGES))
def test_examples_run(page, device):
    import torch

    if torch.cuda.is_available() != (device == "cuda"):
        pytest.skip("the examples use the GPU if there is one")
    run_examples(ROOT / page)


def test_the_walkthrough_shows_what_the_compiler_makes():
    assert WALKTHROUGH.read_text() == generated(WALKTHROUGH), f"to rewrite it, run {__file__}"


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    assert {name for m in (wf, wf.dist, wf.nn, wf.masks, wf.random) for name in m.__all__} <= listed


if __name__ == "__main__":
    WALKTHROUGH.write_text(generated(WALKTHROUGH))
