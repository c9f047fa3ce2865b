"""What compiled models did, and what they left to PyTorch."""

import contextlib
import dataclasses
from collections.abc import Iterator

from .._core import Report


@dataclasses.dataclass(eq=False)
class Recording:
    target: str | None
    left_to_pytorch: dict[str, str] = dataclasses.field(default_factory=dict)  # and why
    plans: list[Report] = dataclasses.field(default_factory=list)  # in the order that they ran

    def __str__(self) -> str:
        lines = [f"  {name}: {why}" for name, why in sorted(self.left_to_pytorch.items())]
        heading = "Left to PyTorch:" if lines else "Nothing was left to PyTorch."
        return "\n".join([*map(str, self.plans), heading, *lines])


# Not a context variable, since a backward pass runs on a thread of its own.
recordings: list[Recording] = []


@contextlib.contextmanager
def record(target: str | None = None) -> Iterator[Recording]:
    """Notes what the back end leaves to PyTorch in all that runs inside the block.

    With a `target`, such as "h100", it also explains each part that Warpfuse runs.
    """
    recordings.append(recording := Recording(target))
    try:
        yield recording
    finally:
        recordings.remove(recording)
