"""Draws the charts of speed and of error from the tables of docs/performance.md."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
# A label, the start of its row's name, and what to call the peer if it is one of PyTorch's own.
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
# By the heading of their column of rates.
LIBRARIES = {
    "FA4": "FlashAttention-4",
    "Flex on FA4": "Flex on FlashAttention-4",
    "QuACK": "QuACK",
    "QuACK, of copy": "QuACK",
}
OWN_PEERS = ["Eager", "Inductor", "Eager, of copy", "Inductor, of copy", "cuDNN", "Flash", "Flex"]
LEFT, TOP, PITCH, UNIT = 180, 34, 24, 130
STYLE = (
    "text{font:13px sans-serif;fill:#1f2328}line{stroke:#818b98}rect,circle{fill:#2f81f7}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}}"
)


def rows_with(page: str, *columns: str) -> list[dict[str, str]]:
    """The cells, by their headings, of every row that has a figure in one of these columns."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        headings, _, *rows = ([c.strip() for c in line.split("|")] for line in table.splitlines())
        found += [dict(zip(headings, row, strict=True)) for row in rows]
    return [row for row in found if any(row.get(column) for column in columns)]


def fastest_library(row: dict[str, str]) -> str | None:
    """None if one of PyTorch's own peers is faster."""
    rates = {peer: float(row[peer]) for peer in (*OWN_PEERS, *LIBRARIES) if row.get(peer)}
    return LIBRARIES.get(max(rates, key=rates.__getitem__, default=""))


def draw(page: str) -> str:
    # The first row of a name counts.
    rows = {row["Workload"]: row for row in rows_with(page, "× peer", "× inductor")[::-1]}
    bars = [
        (label, float(row.get("× peer") or row["× inductor"]), fastest_library(row) or peer)
        for label, start, peer in BARS
        for name, row in rows.items()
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


def draw_errors(page: str) -> str:
    """Both axes are logarithmic."""

    def x(rate: float) -> int:
        return round(70 + 300 * math.log10(rate / 40))

    def y(error: float) -> int:
        return round(20 - 20 * math.log10(error))

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="430">',
        f"<style>{STYLE}</style>",
        '<text x="70" y="18">Mean error, over the sum of the terms\' magnitudes</text>',
        '<line x1="70" x2="70" y1="30" y2="385"/><line x1="70" x2="600" y1="385" y2="385"/>',
        '<text x="335" y="424" text-anchor="middle">TFLOP/s</text>',
    ]
    for rate in (50, 100, 200, 500, 1000):
        parts.append(f'<text x="{x(rate)}" y="403" text-anchor="middle">{rate}</text>')
    for power in range(-18, 0, 3):
        parts.append(f'<text x="62" y="{y(10**power) + 4}" text-anchor="end">1e{power}</text>')
    for row in rows_with(page, "Mean error"):
        across, down = x(float(row["TFLOP/s"])), y(float(row["Mean error"]))
        parts += [
            f'<circle cx="{across}" cy="{down}" r="4"/>',
            f'<text x="{across + 8}" y="{down + 4}">{escape(row["Workload"])}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


CHARTS = {"speed.svg": draw, "errors.svg": draw_errors}


def redraw() -> None:
    for name, chart in CHARTS.items():
        (DOCS / name).write_text(chart((DOCS / "performance.md").read_text()))


if __name__ == "__main__":
    redraw()
