"""Measures Warpfuse beside its peers, prints the tables, and writes them into the docs."""

import argparse
import re
import sys
import time
from functools import partial
from pathlib import Path

import torch

import attention
import attention_forms
import chart
import cliffs
import convolution
import decoding
import host_arrays
import irregular
import kernel_libraries
import linear_attentions
import matmul
import memory_bound
import overheads
import pooling
import portable
import precision
import recurrences
import ring
import runner
import simulation
import training
import warpfuse as wf
import whole_models
from table import Cells, Row, Settings, replace_section, to_markdown
from workload import PEERS

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
# Each has a section of that name in the page.
TABLES = {
    "memory-bound": memory_bound.TARGETS,
    "matmul": matmul.ROWS,
    "precision": precision.ROWS,
    "accuracy": precision.ERRORS,
    "attention": attention.ROWS,
    "attention-forms": attention_forms.ROWS,
    "training": training.ROWS,
    "portable": portable.ROWS,
    "models": whole_models.ROWS,
    "cliffs": cliffs.ROWS,
    "loops": [*recurrences.ROWS, simulation.WAVE_GRADIENT, *linear_attentions.ROWS],
    "decoding": decoding.ROWS,
    "stencils": simulation.ROWS,
    "data": [*irregular.ROWS, *host_arrays.ROWS, *convolution.ROWS, *pooling.ROWS],
    "ring": ring.ROWS,
    "overheads": overheads.ROWS,
    "neighbours": memory_bound.NEIGHBOURS,
}
# For a row's inputs and outputs; and for its check in float64, beside what the others hold.
BYTES_PER_PROCESS, BYTES_PER_ROOM = 8 * 2**30, 60 * 2**30


def all_peers() -> list[str]:
    return [*PEERS, *filter(kernel_libraries.is_installed, kernel_libraries.PACKAGES)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    peers = all_peers()
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    add("--rows", metavar="REGEX", help="only rows whose name matches; write × as x")
    add("--peers", nargs="*", choices=peers, default=peers, help="none: beside a copy only")
    add("--tiny", action="store_true", help="shrink every shape; this also runs without a GPU")
    add("--output", type=Path, help="where the page goes (default: in place, after a full run)")
    add("--build", type=Path, default=Path(wf.__file__).parents[2], help="the build folder")
    return parser.parse_args()


def cells_of(row: Row, outcome: runner.Outcome) -> Cells:
    cells = {"Failure": outcome.failure.partition("\n")[0]} if outcome.failure else outcome.result
    print(f"{row.name}: {'; '.join(f'{k} {v}' for k, v in cells.items())}", flush=True)
    return {"Workload": row.name, **cells}


def main() -> int:
    arguments = parse_arguments()
    pattern = re.compile(arguments.rows or "")
    tables = {
        name: rows
        for name in arguments.tables
        if (rows := [row for row in TABLES[name] if pattern.search(row.name.replace("×", "x"))])
    }
    if not tables:
        sys.exit(f"No row matches {arguments.rows!r}.")
    own = [peer for peer in arguments.peers if peer in PEERS]
    others = [peer for peer in arguments.peers if peer not in PEERS]
    if "inductor" in own:
        runner.prepare_inductor()
    hardware, memory = runner.find_gpu(arguments.tiny)
    settings = Settings("cuda" if memory else "cpu", arguments.tiny, own, arguments.build, others)
    heading = f"{hardware}, PyTorch {torch.__version__}{', tiny shapes' * settings.tiny}."

    # Only a full table of real shapes may replace the one in the docs.
    is_full = not arguments.rows and not arguments.tiny and {*arguments.peers} == {*all_peers()}
    output = arguments.output or (PAGE if is_full else None)
    page, summary, start = PAGE.read_text(), "", time.perf_counter()
    listed = [(name, row) for name, rows in tables.items() for row in rows]
    results: dict[int, Cells] = {}
    for outcome in runner.side_by_side(
        [partial(row.measure, settings) for _, row in listed],
        min(runner.CORES, memory // BYTES_PER_PROCESS) or 2,
        rooms=max(1, memory // BYTES_PER_ROOM),
    ):
        name, row = listed[outcome.number]
        results[outcome.number] = cells_of(row, outcome)
        numbers = [number for number, (table, _) in enumerate(listed) if table == name]
        if results.keys() >= set(numbers):
            text = f"{heading}\n\n{to_markdown([results[number] for number in numbers])}"
            summary += f"\n{name}, done after {time.perf_counter() - start:.0f} s: {text}\n"
            page = replace_section(page, name, text)
            if output:
                output.write_text(page)
    if output == PAGE:
        chart.redraw()
    print(summary)
    return int(any("Failure" in cells for cells in results.values()))


if __name__ == "__main__":
    sys.exit(main())
