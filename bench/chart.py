"""Draws the README's chart from the tables of docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
# A label, the start of its row's name, and the peer that is fastest there.
BARS = [
    ("softmax, 4,096 wide", "softmax, 32768×4096", "PyTorch"),
    ("cross entropy", "cross entropy, 8192×128256", "PyTorch"),
    ("plain matrix product", "`x @ w.mT`, 8192×8192×8192", "cuBLAS"),
    ("SwiGLU", "`silu(x @ g.mT) * (x @ u.mT)`, 32768", "PyTorch"),
    ("nearest centroid", "nearest centroid, 262144", "PyTorch"),
    ("causal attention", "causal, 4×16×8192×128", "cuDNN"),
    ("attention with ALiBi", "causal, ALiBi", "FlexAttention"),
    ("attention with a soft cap", "causal, soft cap", "FlexAttention"),
    ("GPT-2 training step", "GPT-2 small", "inductor"),
    ("Llama training step", "Llama, 8 layers", "inductor"),
]
LEFT, TOP, PITCH, UNIT = 180, 34, 24, 130
STYLE = (
    "text{font:13px sans-serif;fill:#1f2328}line{stroke:#818b98}rect{fill:#2f81f7}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}}"
)


def speed_ups(page: str) -> dict[str, float]:
    """Each row's time against its fastest peer, by its name. The first of a name counts."""
    found: dict[str, float] = {}
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        headings, _, *rows = ([c.strip() for c in line.split("|")] for line in table.splitlines())
        for column in (i for i, text in enumerate(headings) if text in ("× peer", "× inductor")):
            found = {row[1]: float(row[column]) for row in rows if row[column]} | found
    return found


def draw(page: str) -> str:
    rows = speed_ups(page)
    bars = [
        (label, speed, peer)
        for label, start, peer in BARS
        for name, speed in rows.items()
        if name.startswith(start)
    ]
    gpus = " and ".join(sorted(set(re.findall(r"^(.*), PyTorch \S+\.$", page, re.MULTILINE))))
    width = LEFT + round(UNIT * max(speed for _, speed, _ in bars)) + 150
    height = TOP + PITCH * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height + 4}">',
        f"<style>{STYLE}</style>",
        f'<text x="{LEFT}" y="18">Speed against the fastest peer, on an {escape(gpus)}</text>',
        f'<line x1="{LEFT + UNIT}" x2="{LEFT + UNIT}" y1="{TOP - 4}" y2="{height}"/>',
    ]
    for number, (label, speed, peer) in enumerate(bars):
        y, length = TOP + PITCH * number, round(UNIT * speed)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="17"/>',
            f'<text x="{LEFT + length + 6}" y="{y + 13}">{speed:.2f} × {peer}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def redraw() -> None:
    (DOCS / "speed.svg").write_text(draw((DOCS / "performance.md").read_text()))


if __name__ == "__main__":
    redraw()
