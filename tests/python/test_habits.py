"""PyTorch's spellings inside `jit` raise errors that show Warpfuse's."""

import re
import traceback

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import warpfuse as wf
from warpfuse._habits import SPELLINGS

X = torch.ones(2, 3)
LINEAR = torch.nn.Linear(3, 3)

HABITS = [
    (lambda x: x.float(), "x.astype(warpfuse.float32)"),
    (lambda x: x.to(torch.float16), "x.astype(dtype)"),
    (lambda x: x.size(0), "x.shape[axis]"),
    (lambda x: x.size()[0], "x.shape[axis]"),
    (lambda x: x.view(-1), "x.reshape(shape)"),
    (lambda x: x.unsqueeze(0), "warpfuse.expand_dims(x, axis)"),
    (lambda x: x.masked_fill_(x > 0, 0), "warpfuse.where(mask, value, x)"),
    (lambda x: x.max(-1).values, "warpfuse.argmax"),
    (lambda x: x.var(), "correction=1"),
    (lambda x: x.rsqrt(), "warpfuse.rsqrt(x"),
    (lambda x: x.softmax(-1), "warpfuse.nn.softmax(x, axis=-1)"),
    (lambda x: x.sum(dim=0), "axis=, as in warpfuse.sum(x"),
    (lambda x: x.mean(-1, keepdim=True), "keepdims=, as in warpfuse.mean(x"),
    (lambda x: wf.nn.softmax(x, dim=0), "axis=, as in warpfuse.nn.softmax(x"),
    (lambda x: wf.cat([x, x]), "warpfuse.concat(arrays, axis)"),
    (lambda x: wf.softmax(x), "warpfuse.nn.softmax(x"),
    (lambda x: torch.exp(x), "warpfuse.exp(x"),
    (lambda x: torch.cat([x, x]), "warpfuse.concat(arrays, axis)"),
    (lambda x: F.softmax(x, dim=-1), "warpfuse.nn.softmax(x, axis=-1)"),
    (lambda x: LINEAR(x), "warpfuse.nn.linear(x, weight, bias=None)"),
    (lambda x: torch.linalg.det(x), "with Warpfuse's own functions"),
]


@pytest.mark.parametrize(("function", "ours"), HABITS)
def test_a_habit_shows_our_spelling_and_the_users_line(function, ours):
    with pytest.raises(wf.Error, match=re.escape(ours)) as raised:
        wf.jit(function)(X)
    assert function.__code__ in [frame.f_code for frame, _ in traceback.walk_tb(raised.tb)]


def test_a_keyword_outside_jit():
    with pytest.raises(wf.Error, match=r"'dim'.*axis="):
        wf.sum(np.ones(3), dim=0)


def test_every_spelling_names_what_exists():
    text = " ".join(SPELLINGS.values())
    assert all(hasattr(wf, name) for name in re.findall(r"warpfuse\.(\w+)", text))
    assert all(hasattr(wf.Expr, name) for name in re.findall(r"\bx\.(\w+)", text))


def takes_no_dim(x):
    return x


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x.no_such_thing, AttributeError),
        (lambda x: "text".view(), AttributeError),
        (lambda x: x.ndim(), TypeError),
        (lambda x: takes_no_dim(x, dim=0), TypeError),
    ],
)
def test_other_mistakes_stay_as_they_are(function, kind):
    with pytest.raises(kind) as raised:
        wf.jit(function)(X)
    assert not isinstance(raised.value, wf.Error)


def test_code_that_asks_first_sees_no_method():
    cast = wf.jit(lambda x: x.float() if hasattr(x, "float") else x + 1)
    assert torch.equal(cast(X), X + 1)


@pytest.mark.parametrize("function", [torch.Tensor.__mul__, torch.Tensor.__pow__])
def test_a_tensors_operators_still_give_way_to_an_expr(function):
    def traced(x):
        assert function(torch.ones(3), x) is NotImplemented
        return x

    wf.jit(traced)(X)
