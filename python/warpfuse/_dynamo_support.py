"""The way into _dynamo.py, which builds on internals that change between PyTorch's releases."""

import torch

from ._core import Error

__all__ = ["bound", "call", "jitted", "traced_options"]

try:
    from ._dynamo import bound, call, jitted, traced_options
except (ImportError, AttributeError) as error:
    raise Error(
        f"jitted functions inside torch.compile need PyTorch 2.11, and this is {torch.__version__} "
        f"({error}). Call them outside the compiled code, or under torch.compiler.disable"
    ) from error
