"""Empty results, and jobs in more chunks than can be planned."""

import numpy as np
import pytest

import warpfuse as wf

SOURCES = {
    "scan": lambda x: wf.cumulative_sum(x, axis=1),
    "sort": lambda x: wf.sort(x, axis=1),
    "argsort": lambda x: wf.argsort(x, axis=1),
    "top_k": lambda x: wf.top_k(x, x.shape[1])[0],
    "compress": lambda x: wf.compress(x > 2, x, axis=1)[0],
    "loop": lambda x: wf.iterate(wf.sin, x, 3),
    "records": lambda x: wf.iterate(lambda u: (u + 1, u[0]), x, 3, has_records=True)[1],
    "attention": lambda x: wf.attention(*[x[None, None]] * 3, return_lse=True)[1][0],
    "conv2d": lambda x: wf.nn.conv2d(x[None], x[None, None, :1, :1])[0],
}
USES = [
    lambda xp, y: xp.roll(y, 0, 1),
    lambda xp, y: xp.pad(y, ((0, 0), (1, 1)), mode="edge"),
    lambda xp, y: xp.diff(y[:, :1], axis=1),
    lambda xp, y: xp.sum(y[:0], axis=0),
    lambda xp, y: xp.concat([y[:, 3:1], y], axis=1),
    lambda xp, y: xp.broadcast_to(y, (0, *y.shape)),
    lambda xp, y: y[xp.arange(0)],
    lambda xp, y: y[:, :0] @ y[:, :0].T,
]


@pytest.mark.parametrize("shape", [(3, 4), (3, 1)])
@pytest.mark.parametrize("name", SOURCES)
def test_empty_parts_of_any_result(name, shape):
    def uses(x):
        y = SOURCES[name](x)
        return y, [use(wf, y) for use in USES]

    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    y, found = wf.jit(uses)(x)
    for result, use in zip(found, USES, strict=True):
        np.testing.assert_allclose(result, use(np, y), strict=True)
    if y.dtype == np.float32:
        assert not wf.grad(lambda x: wf.sum(SOURCES[name](x)[:, :0]))(x).any()


@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (wf.nn.conv2d, [wf.spec((1, 3, 1000, 1000)), wf.spec((4, 3, 3, 3))]),
        (wf.nn.conv2d, [wf.spec((10**6, 3, 3, 3)), wf.spec((4, 3, 3, 3))]),
        (
            wf.nn.linear_cross_entropy,
            [wf.spec((10**6, 8)), wf.spec((16, 8)), wf.spec(10**6, wf.int64)],
        ),
    ],
)
def test_too_many_chunks_are_refused(function, specs):
    with pytest.raises(wf.Error, match="chunks, and the limit is 4096"):
        wf.jit(lambda *x: function(*x, chunk_size=1)).explain(*specs, target="h100")


def test_the_limit_is_on_the_forward_passes_chunks():
    x, w = np.ones((1, 1, 65, 65), np.float32), np.ones((1, 1, 65, 65), np.float32)
    assert wf.nn.conv2d(x, w, chunk_size=1) == 65 * 65
