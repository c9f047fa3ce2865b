"""Calls each row's formula at its full size, for `make plan-dumps`, under which nothing runs."""

import ctypes
from pathlib import Path

import torch

import run
import warpfuse as wf
from backward_passes import Backward
from table import Settings
from workload import Workload

BUILD = Path(wf.__file__).parents[2]
SETTINGS = Settings("cpu", False, [], BUILD)


def main() -> None:
    ctypes.CDLL(str(BUILD / "tests/libwarpfuse_emulator.so"))
    torch.randn = torch.empty  # memory that is never touched costs nothing
    for rows in run.TABLES.values():
        for row in rows:
            if isinstance(row.work, Workload | Backward):
                row.work.contenders(row.work.inputs(SETTINGS), SETTINGS)["warpfuse"]()


if __name__ == "__main__":
    main()
