"""The oracle for random programs: what they see as `wf`, made of `bounds.py`'s intervals."""

from types import SimpleNamespace

import numpy as np

from bounds import (
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    Bounds,
    absolute,
    arg_extremum,
    astype,
    bool_,
    compute_type,
    computed,
    erf,
    exact,
    exp,
    int64,
    joined,
    log,
    log2,
    max_,
    maximum,
    min_,
    minimum,
    moved,
    prod,
    reduced_count,
    require,
    rounded,
    rsqrt,
    span,
    sqrt,
    square,
    sum_,
    summed,
    tanh,
    truth,
    unary,
    wave,
    where,
)

# Scans, sorts and loops.


def with_initial(result, axis, value):
    widths = [(int(a == axis % result.ndim), 0) for a in range(result.ndim)]
    return moved(np.pad)(result, widths, constant_values=value)


def cumulative_sum(x, axis, include_initial):
    x = x if x.is_float else astype(x, int64)
    result = summed(lambda part: np.cumsum(part(x), axis), x.dtype, x.shape[axis])
    return with_initial(result, axis, 0) if include_initial else result


def cumulative_prod(x, axis, include_initial):
    if x.is_float:
        prod(x, axis)  # for what it requires
        sign, size = np.cumprod(np.sign(x.low), axis), absolute(x)
        ends = [sign * np.cumprod(end, axis) for end in (size.low, size.high)]
        result = computed(*span(ends), x.dtype, x.shape[axis])
    else:
        result = exact(np.cumprod(x.low.astype(int64), axis), int64)
    return with_initial(result, axis, 1) if include_initial else result


def sort(x, axis, descending):
    """The nth value lies between the nth of the least values and the nth of the greatest."""
    result = moved(np.sort)(x, axis)
    return moved(np.flip)(result, axis) if descending else result


def argsort(x, axis, descending):
    x = moved(np.moveaxis)(rounded(x), axis, -1)
    # Ties keep their order either way.
    rows = x[..., ::-1] if descending else x
    order = np.argsort(rows.low, -1, stable=True)
    ranked = moved(np.take_along_axis)(rows, order, -1)
    earlier, later = ranked[..., :-1], ranked[..., 1:]
    require((earlier.is_point & later.is_point) | ~(earlier.high >= later.low))
    order = x.shape[-1] - 1 - order[..., ::-1] if descending else order
    return exact(np.moveaxis(order, -1, axis), int64)


def top_k(x, k, axis):
    first = (*[slice(None)] * (axis % x.ndim), slice(k))
    return sort(x, axis, True)[first], argsort(x, axis, True)[first]


def iterate(step, state, count, with_number=False, has_records=False):
    def stored(state):
        return tuple(map(rounded, state)) if isinstance(state, tuple) else rounded(state)

    states, records = [stored(state)], []
    for number in range(max(count, 1)):  # even with no steps, the records have a shape
        result = step(states[-1], *[exact(number, int64)] * with_number)
        states.append(stored(result[0] if has_records else result))
        records += [rounded(result[1])] if has_records else []
    return (states[count], joined(np.stack)(records, 0)[:count]) if has_records else states[count]


def scan(step, state, xs, reverse):
    def numbered(state, _):
        return step(state, xs[next(rows)])

    order = slice(None, None, -1 if reverse else 1)
    rows = iter(range(xs.shape[0])[order])
    last, ys = iterate(numbered, state, xs.shape[0], with_number=True, has_records=True)
    return last, ys[order]


# Compositions.


def mean(x, axis=None, keepdims=False):
    wide = Bounds(x.low, x.high, compute_type(x.dtype))
    total = sum_(wide, axis, keepdims)
    result = total / reduced_count(x, axis)
    return computed(result.low, result.high, x.dtype)


def var(x, axis=None, keepdims=False):
    return mean(square(x - mean(x, axis, True)), axis, keepdims)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softmax(x, axis):
    weights = exp(x - max_(x, axis, True))
    return weights / sum_(weights, axis, True)


def log_softmax(x, axis):
    shifted = x - max_(x, axis, True)
    return shifted - log(sum_(exp(shifted), axis, True))


def logsumexp(x, axis, keepdims):
    """A row whose maximum is infinite has that as its result."""
    top = max_(x, axis, True)
    infinite = exact(np.isinf(top.low), bool_)
    gaps = where(infinite, 0, x) - where(infinite, 0, top)
    result = where(infinite, top, log(sum_(exp(gaps), axis, True)) + top)
    return result if keepdims else moved(np.squeeze)(result, axis)


def diff(x, axis):
    whole = [slice(None)] * (axis % x.ndim)
    later, earlier = x[(*whole, slice(1, None))], x[(*whole, slice(-1))]
    return later != earlier if x.dtype == bool_ else later - earlier


def rms_norm(x, weight):
    return x * rsqrt(mean(square(x), -1, True) + 1e-6) * weight


def layer_norm(x, weight, bias):
    centred = x - mean(x, -1, True)
    if x.dtype not in NARROW_FLOATS:  # a second pass corrects the mean, and rounds in its turn
        centred = centred - mean(centred, -1, True)
    return centred * rsqrt(mean(square(centred), -1, True) + 1e-5) * weight + bias


# What a program sees as `wf`.
namespace = SimpleNamespace(
    **{dtype.name: dtype for dtype in [bool_, *INTEGERS, *FLOATS]},
    **{
        name: moved(getattr(np, name))
        for name in (
            *("broadcast_to", "flip", "pad", "permute_dims", "repeat", "reshape", "roll"),
            *("take", "take_along_axis", "tile", "tril", "triu"),
        )
    },
    **{
        name: unary(getattr(np, name))
        for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "expm1", "log1p", "sinh")
    },
    **{name: unary(getattr(np, name), 0) for name in ("ceil", "floor", "round", "sign", "trunc")},
    **{name: truth(getattr(np, name)) for name in ("all", "any")},
    **{name: arg_extremum(getattr(np, name)) for name in ("argmax", "argmin")},
    abs=absolute,
    arange=lambda stop, dtype: astype(exact(np.arange(stop), int64), dtype),
    argsort=argsort,
    astype=astype,
    clip=lambda x, low, high: minimum(maximum(x, low), high),
    concat=joined(np.concatenate),
    cos=wave(np.cos),
    count_nonzero=lambda x, **axes: sum_(astype(x, bool_), **axes),
    cumulative_prod=cumulative_prod,
    cumulative_sum=cumulative_sum,
    diff=diff,
    checkpoint=lambda function: lambda x: rounded(function(rounded(x))),
    erf=erf,
    exp=exp,
    isnan=lambda x: exact(np.isnan(x.low), bool_),
    iterate=iterate,
    log=log,
    log2=log2,
    max=max_,
    maximum=maximum,
    mean=mean,
    min=min_,
    minimum=minimum,
    prod=prod,
    rsqrt=rsqrt,
    scan=scan,
    sin=wave(np.sin),
    sort=sort,
    sqrt=sqrt,
    square=square,
    stack=joined(np.stack),
    std=lambda x, **axes: sqrt(absolute(var(x, **axes))),
    sum=sum_,
    tanh=tanh,
    top_k=top_k,
    var=var,
    where=where,
    nn=SimpleNamespace(
        layer_norm=layer_norm,
        log_softmax=log_softmax,
        logsumexp=logsumexp,
        relu=lambda x: maximum(x, 0),
        rms_norm=rms_norm,
        sigmoid=sigmoid,
        silu=lambda x: x * sigmoid(x),
        softmax=softmax,
    ),
)
