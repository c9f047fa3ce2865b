"""Measures Warpfuse beside its peers, prints the tables, and writes them into the docs."""

import argparse
import os
import re
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

import attention
import chart
import convolution
import decoding
import host_arrays
import irregular
import matmul
import memory_bound
import overheads
import precision
import ring
import simulation
import training
import warpfuse as wf
import whole_models
from table import Cells, Row, Settings, replace_section, to_markdown
from worker import Worker, attempt_in_parallel, in_new_process
from workload import PEERS

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
# Each has a section of that name in the page.
TABLES = {
    "memory-bound": memory_bound.TARGETS,
    "matmul": matmul.ROWS,
    "precision": precision.ROWS,
    "accuracy": precision.ERRORS,
    "attention": attention.ROWS,
    "training": training.ROWS,
    "models": whole_models.ROWS,
    "decoding": decoding.ROWS,
    "stencils": simulation.ROWS,
    "data": [*irregular.ROWS, *host_arrays.ROWS, *convolution.ROWS],
    "ring": ring.ROWS,
    "overheads": overheads.ROWS,
    "neighbours": memory_bound.NEIGHBOURS,
}
# Enough for the largest row's inputs and outputs.
BYTES_PER_PROCESS = 6 * 2**30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    add("--rows", metavar="REGEX", help="only rows whose name matches; write × as x")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="none: beside a copy only")
    add("--tiny", action="store_true", help="shrink every shape; this also runs without a GPU")
    add("--output", type=Path, help="where the page goes (default: in place, after a full run)")
    add("--build", type=Path, default=Path(wf.__file__).parents[2], help="the build folder")
    return parser.parse_args()


def find_gpu() -> tuple[str, int] | None:
    """Its name and its memory."""
    if not torch.cuda.is_available():
        return None
    properties = torch.cuda.get_device_properties()
    return properties.name, properties.total_memory


def measure(row: Row, settings: Settings, worker: Worker) -> Cells:
    try:
        cells = row.measure(settings, worker)
    except Exception as error:
        cells = {"Failure": str(error).partition("\n")[0] or type(error).__name__}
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
    gpu = in_new_process(find_gpu)
    if not gpu and not arguments.tiny:
        sys.exit("The benchmark needs an NVIDIA GPU. To try it without one, pass --tiny.")
    hardware, memory = gpu or ("CPU", 0)
    settings = Settings("cuda" if gpu else "cpu", arguments.tiny, arguments.peers, arguments.build)

    if "inductor" in settings.peers:
        # Inductor compiles ahead, one row to a process, so it needs no pool of its own.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        jobs = [partial(row.warm, settings) for rows in tables.values() for row in rows if row.warm]
        attempt_in_parallel(jobs, min(os.cpu_count() or 1, memory // BYTES_PER_PROCESS))

    # Only a full table of real shapes may replace the one in the docs.
    is_full = not arguments.rows and not arguments.tiny and set(arguments.peers) == set(PEERS)
    output = arguments.output or (PAGE if is_full else None)
    page, summary, failed = PAGE.read_text(), "", False
    with closing(Worker()) as worker:
        for name, rows in tables.items():
            results = [measure(row, settings, worker) for row in rows]
            failed |= any("Failure" in cells for cells in results)
            shapes = ", tiny shapes" if settings.tiny else ""
            text = f"{hardware}, PyTorch {torch.__version__}{shapes}.\n\n{to_markdown(results)}"
            summary += f"\n{name}: {text}\n"
            page = replace_section(page, name, text)
            if output:
                output.write_text(page)
    if output == PAGE:
        chart.redraw()
    print(summary)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
