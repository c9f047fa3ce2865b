"""Errors that show Warpfuse's spelling of what a traced function wrote in PyTorch's."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ._core import Error, Expr

# By the names of PyTorch's methods and functions. One that Warpfuse has too, with the same meaning,
# needs no row.
SPELLINGS = {
    "float": "x.astype(warpfuse.float32)",
    "double": "x.astype(warpfuse.float64)",
    "half": "x.astype(warpfuse.float16)",
    "bfloat16": "x.astype(warpfuse.bfloat16)",
    "long": "x.astype(warpfuse.int64)",
    "int": "x.astype(warpfuse.int32)",
    "bool": "x.astype(warpfuse.bool)",
    "to type type_as": "x.astype(dtype)",
    "contiguous cuda cpu": "x as it is: the plan chooses layouts, and the call's arrays the device",
    "clone": "x.copy()",
    "detach data": "warpfuse.stop_gradient(x)",
    "size": "x.shape[axis]",
    "dim": "x.ndim",
    "numel": "x.size",
    "view view_as reshape_as flatten unflatten": "x.reshape(shape)",
    "unsqueeze": "warpfuse.expand_dims(x, axis) or x[:, None]",
    "t transpose swapaxes": "x.mT for the last two axes, or warpfuse.permute_dims(x, axes)",
    "permute": "warpfuse.permute_dims(x, axes)",
    "movedim": "warpfuse.moveaxis(x, source, destination)",
    "expand expand_as": "warpfuse.broadcast_to(x, shape)",
    "repeat": "warpfuse.tile(x, repetitions)",
    "repeat_interleave": "warpfuse.repeat(x, repeats, axis)",
    "cat concatenate": "warpfuse.concat(arrays, axis)",
    "chunk split narrow select": "slices, such as x[..., :n]",
    "unbind": "warpfuse.unstack(x, axis)",
    "pad": "warpfuse.pad(x, widths), with a (before, after) pair for each axis from the first",
    "new_zeros new_ones new_full new_empty": "warpfuse.full(shape, value, x.dtype)",
    "gather": "warpfuse.take_along_axis(x, indices, axis)",
    "index_select embedding": "x[indices] or warpfuse.take(x, indices, axis)",
    "scatter index_put index_copy": "x.at[indices].set(values)",
    "scatter_add index_add": "x.at[indices].add(values)",
    "masked_fill": "warpfuse.where(mask, value, x)",
    "clamp clamp_min clamp_max": "warpfuse.clip(x, min, max)",
    "sub": "x - y",
    "mul": "x * y",
    "div": "x / y",
    "neg": "-x",
    "mm bmm": "x @ y",
    "amax": "warpfuse.max(x, axis)",
    "amin": "warpfuse.min(x, axis)",
    "values indices": "warpfuse.max for the values alone, and warpfuse.argmax for the indices",
    "var": "warpfuse.var(x, axis, correction=1)",
    "std": "warpfuse.std(x, axis, correction=1)",
    "norm": "warpfuse.sqrt(warpfuse.sum(x * x, axis))",
    "cumsum": "warpfuse.cumulative_sum(x, axis)",
    "cumprod": "warpfuse.cumulative_prod(x, axis)",
    "topk": "warpfuse.top_k(x, k, axis)",
    "scaled_dot_product_attention": "warpfuse.attention(q, k, v, mask)",
}
KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims", "unbiased": "correction"}
WRONG_KEYWORD = re.compile(r"(\w+)\(\) got an unexpected keyword argument '(\w+)'")


class NoTensorError(Error, TypeError):
    """PyTorch's operators take a TypeError as their cue to leave `tensor * expr` to the Expr."""


def usage(name: str) -> str | None:
    """How Warpfuse's function of this name is called, if there is one."""
    for module in sys.modules["warpfuse"], sys.modules["warpfuse.nn"]:
        function: Any = getattr(module, name) if name in module.__all__ else None
        if hasattr(function, "__wrapped__"):
            parameters = inspect.signature(function.__wrapped__).parameters.values()
            plain = (str(each.replace(annotation=each.empty)) for each in parameters)
            return f"{module.__name__}.{name}({', '.join(plain)})"
    return None


def spelling(name: str) -> str | None:
    name = name.removesuffix("_")  # PyTorch's in-place forms
    return next((ours for names, ours in SPELLINGS.items() if name in names.split()), usage(name))


def refuse_torch_function(cls: type, function: Callable[..., Any], *details: Any) -> NoReturn:
    """`Expr.__torch_function__`."""
    name = function.__name__.partition(".")[0]
    ours = spelling(name)
    advice = f"write {ours}" if ours else "compute it with Warpfuse's own functions"
    raise NoTensorError(f"PyTorch's {name} cannot take a traced array: {advice}")


def advice_for(error: Exception) -> str | None:
    if isinstance(error, AttributeError):
        is_module = error.obj is sys.modules["warpfuse"] or error.obj is sys.modules["warpfuse.nn"]
        return spelling(error.name or "") if is_module or isinstance(error.obj, Expr) else None
    if type(error) is not TypeError:
        return None
    if wrong := WRONG_KEYWORD.search(str(error)):
        name, keyword = wrong.groups()
        ours = usage(name) if keyword in KEYWORDS else None
        return ours and f"{KEYWORDS[keyword]}=, as in {ours}"
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    calls_size = str(error) == "'int' object is not callable" and "size" in frame.f_code.co_names
    return spelling("size") if calls_size else None


def raise_if_habit(error: Exception) -> None:
    """For what a traced function has raised. Until then, `hasattr` and the like see no change."""
    if advice := advice_for(error):
        raise Error(f"{error}: write {advice}").with_traceback(error.__traceback__) from None
