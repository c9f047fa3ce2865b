"""The back end of `torch.compile(model, backend="warpfuse")`."""

from ._backend import backend
from ._recording import Recording, record

__all__ = ["Recording", "backend", "record"]
