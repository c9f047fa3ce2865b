"""What every table of the benchmark shares: its rows, their settings, and its place in the docs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from timing import Timer, device_time, wall_time

# A row's results, by column heading.
Cells = dict[str, str]
# The fastest peer's time over ours, unless a row asks for more.
LEAST_OF_PEER = 0.98


@dataclass(frozen=True)
class Settings:
    device: str  # as PyTorch names it
    tiny: bool  # shrink every shape, to try the benchmark itself
    peers: Sequence[str]  # of PyTorch's
    build: Path
    libraries: Sequence[str] = ()  # the other peers

    @property
    def timer(self) -> Timer:
        return device_time if self.device == "cuda" else wall_time


@dataclass(frozen=True)
class Row:
    name: str
    measure: Callable[[Settings], Cells]  # in a new process, which has started no CUDA
    work: object = None  # its Workload or Backward, if it has one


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
