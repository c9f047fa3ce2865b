"""The methods of Expr and DType that only lead to functions of the package."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

from . import _creation, _manipulation, _reductions, _views
from ._core import DType, Error, Expr
from ._habits import refuse_torch_function
from ._libraries import dtype_name

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")


def array_namespace(x: Expr, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, *API_VERSIONS):
        raise Error(f"array API version {api_version!r} is not one of {API_VERSIONS}")
    return sys.modules["warpfuse"]


def length(x: Expr) -> int:
    if x.ndim == 0:
        raise Error(f"{x} has no axes, so it has no length")
    return x.shape[0]


def iterate(x: Expr) -> Iterator[Expr]:
    return (x[i] for i in range(length(x)))


def reshape(x: Expr, *shape: Any) -> Any:
    return _manipulation.reshape(x, shape[0] if len(shape) == 1 else shape)


def copy(x: Expr) -> Any:
    return _creation.asarray(x, copy=True)


def to_device(x: Expr, device: None, /, *, stream: None = None) -> Any:
    return _creation.asarray(x, device=device)


def refuse_value(x: Expr, /, *args: object, **kwargs: object) -> NoReturn:
    raise Error(
        f"{x} has no value while tracing, since arrays and floats are run-time values: "
        "choose with warpfuse.where, and compute with Warpfuse's own functions"
    )


def same_dtype(dtype: DType, other: object) -> bool:
    """So that `x.dtype == torch.float16` takes the same branch inside a trace as outside."""
    return dtype is other or (not isinstance(other, DType) and dtype.name == dtype_name(other))


def install() -> None:
    _views.install()
    DType.__eq__ = same_dtype  # type: ignore[method-assign, assignment]
    members: dict[str, object] = {
        "__array_namespace__": array_namespace,
        "__array_ufunc__": None,  # so that NumPy leaves `scalar * expr` to us
        "__torch_function__": classmethod(refuse_torch_function),
        "__getitem__": _views.get_item,
        "__setitem__": _views.set_item,
        "__len__": length,
        "__iter__": iterate,
        "astype": _creation.astype,
        "copy": copy,
        "device": None,
        "mT": property(_manipulation.matrix_transpose),
        "T": property(_views.transposed),
        "reshape": reshape,
        "to_device": to_device,
    }
    for name in ("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "sum"):
        members[name] = getattr(_reductions, name)
    for name in ("array", "bool", "complex", "float", "index", "int"):
        members[f"__{name}__"] = refuse_value
    for name, member in {**members, "item": refuse_value, "tolist": refuse_value}.items():
        setattr(Expr, name, member)
