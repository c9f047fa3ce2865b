"""What every table of the benchmark shares: its rows, their settings, and its place in the docs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

from worker import Worker

# A row's results, by column heading.
Cells = dict[str, str]
# The fastest peer's time over ours, unless a row asks for more.
LEAST_OF_PEER = 0.98


@dataclass(frozen=True)
class Settings:
    device: str  # as PyTorch names it
    tiny: bool  # shrink every shape, to try the benchmark itself
    peers: Sequence[str]
    build: Path


@dataclass(frozen=True)
class Row:
    name: str
    # Runs in the main process, which must start no CUDA: GPU work goes to a Worker.
    measure: Callable[[Settings, Worker], Cells]
    # Fills the peers' compile caches. Many of these run at once, before anything is timed.
    warm: Callable[[Settings], None] | None = None

    @staticmethod
    def in_worker(
        name: str, job: Callable[[Settings], Cells], warm: Callable[[Settings], Any] | None = None
    ) -> "Row":
        return Row(name, lambda settings, worker: worker.call(partial(job, settings)), warm)


def verdict(holds: bool) -> str:
    return "yes" if holds else "**no**"


def to_markdown(rows: Sequence[Cells]) -> str:
    return str(tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True))


def replace_section(page: str, name: str, text: str) -> str:
    """Puts `text` between the page's `<!-- name -->` and the next `<!-- end -->`."""
    start, end = f"<!-- {name} -->", "<!-- end -->"
    section = re.search(f"{start}.*?{end}", page, re.DOTALL)
    if not section:
        raise ValueError(f"the page has no section from {start} to {end}")
    return page.replace(section[0], f"{start}\n{text}\n{end}")
