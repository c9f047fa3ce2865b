"""A program that assigns through what NumPy makes a view gives NumPy's result, or raises."""

import contextlib
import operator
import random

import numpy as np
import pytest

import warpfuse as wf
from libraries import assert_equal

A = np.arange(24.0).reshape(4, 6)


def run(source, xp, a):
    scope = {"a": a, "xp": xp, "i": xp.argmax(a[:2, 0]), "rows": xp.asarray([0, 2])}
    exec(source, scope)
    return scope["a"]


@pytest.mark.parametrize(
    "source",
    [
        "inner = a[1:-1]; inner += 1",
        "for row in a: row *= 2",
        "for row in xp.unstack(a, axis=1): row *= 2",
        "def fix(wall): wall[:] = 0\nfix(a[:, 0])",
        "a[1][2] = 5",
        "a[1][2] += 5",
        "a[i][2] = 5",
        "a.T[0] = 5",
        "a.mT[0] = 5",
        "a.reshape(-1)[7] = 5",
        "xp.flip(a)[0] = 5",
        "xp.moveaxis(a[None], 0, 2)[0] = 5",
        "xp.einsum('ii->i', a[:, :4])[:] = 5",
        "b = xp.asarray(a); b += 1",
        "b = xp.diff(a, n=0); b += 1",
        "b = a[1:].T[::2]; b[rows] = 1",
        "top = a[0]; a += 1; a = top",
        "b = xp.broadcast_to(a[0], (2, 6)); a[0, 1] = 9; a = b",
        "flat = a.reshape(24); a[a > 3] = 0; a = flat",
        "a[0], a[1] = a[1], a[0]",
        "low, high = a[:3], a[2:]; low += 1; a = high",
        "b = a[1:]; b += 1; a[1:3] = b[:2]",
        "b = a[1:]; b += 1; a = a[rows]",
        "b = a[1:]; b += 1; a = a * 1",
    ],
)
def test_a_lost_assignment_raises(source):
    with pytest.raises(wf.Error, match=r"missed an assignment.*a\[1:-1\] \+= 1"):
        wf.jit(lambda a: run(source, wf, a))(A)


@pytest.mark.parametrize(
    "source",
    [
        "a[1:-1] += 1",
        "a[1:-1, ::-2] *= a[:2, :3]",
        "a[i] += 1; a[i - 1, 2:] += a[0, 0]",
        "a[rows] += 1",
        "a[0] = a[1]; a[:, -1] = a[:, -2]",
        "inner = a[1:-1]; inner += 1; a = inner",
        "inner = a[1:-1]; inner += 1; a[1:-1] = inner; a = a[:2] + inner",
        "inner = a[1:-1]; inner += 1; a = a[0] + a[-1, 2] + xp.zeros_like(a) + len(a)",
        "inner = a[1:-1].copy(); inner += 1",
        "for n, row in enumerate(a): row[1:] *= 2; a[n] = row",
        "flat = a.reshape(-1); flat[5:9] = 0; a[:] = flat.reshape(4, 6)",
        "even, odd = a[:, ::2], a[:, 1::2]; even += odd; odd *= even; a = even + odd",
        "left = a[:, :2]; a[::2, 2:] = 0; a = left",
        "a[0, 0], a[1, 1] = a[1, 1], a[0, 0]",
        "corner = a[0, 1]; corner += 1",
        "picked = a[rows]; picked += 1",
        "flat = a.T.reshape(-1); flat += 1",
        "b = xp.astype(a, a.dtype); b += 1",
        "top = a[0]; a = a + 1; a += top",
        "a = a.T; a[0] = 1",
    ],
)
def test_what_numpy_would_give_too_works(source):
    assert_equal(wf.jit(lambda a: run(source, wf, a))(A), run(source, np, A.copy()))


@pytest.mark.parametrize("scalar", ["xp.sum(a)", "a[1, 1]"])
def test_a_scalar_that_was_updated_under_another_name_raises(scalar):
    source = f"old = new = {scalar}; new += 1; new *= 2; a = a * "
    assert_equal(wf.jit(lambda a: run(source + "new", wf, a))(A), run(source + "new", np, A))
    with pytest.raises(wf.Error, match="under another name"):
        wf.jit(lambda a: run(source + "old", wf, a))(A)


def test_a_part_may_be_put_back_with_at():
    def f(a, update):
        inner = a[1:-1]
        inner += 1
        return getattr(a.at[1:-1], update)(inner)

    assert_equal(wf.jit(f)(A, "set"), run("a[1:-1] += 1", np, A.copy()))
    with pytest.raises(wf.Error, match="missed an assignment"):
        wf.jit(f)(A, "add")


def random_view(rng, xp, a):
    def cut(n):
        ends = sorted(rng.sample(range(n + 1), 2))
        return rng.choice([slice(*ends, rng.randint(1, 3)), slice(None, None, -rng.randint(1, 2))])

    for _ in range(rng.randint(1, 3)):
        a = rng.choice(
            [
                lambda a: a[tuple(map(cut, a.shape))],
                lambda a: a[None, ..., rng.randrange(a.shape[-1])],
                lambda a: xp.permute_dims(a, rng.sample(range(a.ndim), a.ndim)),
                lambda a: xp.flip(a, axis=-1),
                lambda a: xp.reshape(
                    a, (rng.choice([n for n in (1, 2, 3) if a.size % n == 0]), -1)
                ),
            ]
        )(a)
    return a


def test_random_views_are_refused_just_where_numpy_shares_memory():
    def views(seed, xp, a):
        rng = random.Random(seed)
        return random_view(rng, xp, a), random_view(rng, xp, a)

    base, refused = np.zeros((4, 6, 3)), []

    def f(a):
        for seed in range(400):
            written, read = views(seed, wf, a.copy())
            operator.iadd(written, 1)
            refused.append(True)
            with contextlib.suppress(wf.Error):
                refused[-1] = -read is None
        return a

    wf.Jitted(f)(base)
    assert refused == [np.shares_memory(*views(seed, np, base)) for seed in range(400)]
