"""What each rank runs. All make the same whole arrays, and check their parts of the results."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import warpfuse as wf
import warpfuse.torch
from gradient_checks import assert_near
from lattices import star
from warpfuse import dist


def randn(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def compare(ours, whole, arrays, parts, part_of_result, tolerance=1e-5):
    """`parts[i]` takes this rank's part of array i. The loss is that of the whole result."""
    wide = [x.double().requires_grad_() for x in arrays]
    expected = whole(*wide)
    cotangent = torch.randn(expected.shape).to(arrays[0])
    gradients = torch.autograd.grad(expected, wide, cotangent.double())
    mine = [part(x).clone().requires_grad_() for part, x in zip(parts, arrays, strict=True)]
    found = ours(*mine)
    assert_near(found, part_of_result(expected), tolerance)
    found = torch.autograd.grad(found, mine, part_of_result(cotangent))
    for i, part in enumerate(parts):
        assert_near(found[i], part(gradients[i]), tolerance, f"gradient {i}")


def share(group, axis):
    return lambda x: x.chunk(group.size, axis)[group.rank]


def same(x):
    return x


def collectives(group, device):
    n = group.size

    def each(combine):
        return lambda x: torch.stack([combine(x, rank) for rank in range(n)])

    cases = [
        (lambda x: dist.all_reduce(x, group), each(lambda x, r: x.sum(0))),
        (lambda x: dist.all_reduce(x, group, "mean"), each(lambda x, r: x.mean(0))),
        (lambda x: dist.all_reduce(x, group, "max"), each(lambda x, r: x.amax(0))),
        (lambda x: dist.all_gather(x, group, -1), each(lambda x, r: torch.cat(list(x), 1))),
        (lambda x: dist.reduce_scatter(x, group, 1), each(lambda x, r: x.sum(0).chunk(n, 1)[r])),
        (
            lambda x: dist.all_to_all(x, group, 1, 0),
            each(lambda x, r: x.chunk(n, 2)[r].flatten(0, 1)),
        ),
        (lambda x: dist.shift(x, group, -1), lambda x: x.roll(-1, 0)),
    ]
    for ours, whole in cases:
        own = [lambda x: x[group.rank]]
        compare(ours, whole, randn(device, (n, 3, 8)), own, own[0])


def other_types_and_shapes(group, device):
    n, rank = group.size, group.rank
    for dtype in torch.bool, torch.int8, torch.int64, torch.bfloat16, torch.float8_e4m3fn:
        ones = torch.ones(5, device=device).to(dtype)
        assert dist.all_reduce(ones, group).double().tolist() == [n] * 5
        assert dist.all_gather(ones[1:], group).double().tolist() == [1] * 4 * n
    for value in 6e-8, 6e4:
        halves = torch.full((2,), value, dtype=torch.float16, device=device)
        assert torch.equal(dist.all_reduce(halves, group, "mean"), halves)
    mine = torch.tensor(float(rank), device=device)
    assert dist.all_gather(mine, group).tolist() == list(range(n))
    assert dist.all_reduce(mine / mine, group, "max").isnan()
    assert dist.all_gather(torch.ones(0, 2, device=device), group).shape == (0, 2)

    x = torch.full((4096,), float(rank), device=device)
    both = wf.jit(lambda x: (x + 1, dist.shift(x, group)))
    assert both(x, out=(x, None))[1].eq((rank - 1) % n).all()
    assert x.eq(rank + 1).all()


def ranks_whose_graphs_differ(group, device):
    @wf.grad
    def gradients(pair):
        a, b = dist.shift(pair[0], group), dist.shift(pair[1], group)
        return wf.sum(2 * a + 3 * b if group.rank == 0 else 3 * b + 2 * a)

    a, b = gradients(randn(device, 4, 4))
    assert (a.tolist(), b.tolist()) == ([2] * 4, [3] * 4)

    def step(state):
        count, *others = state
        return dist.shift(count, group) + 1, *(others[::-1] if group.rank else others)

    assert wf.iterate(step, (0 * a, a, b), 20)[0].eq(20).all()


def tensor_parallel(group, device):
    @wf.jit
    def ours(x, up, up_bias, down, down_bias):
        hidden = wf.nn.gelu(dist.column_parallel_linear(x, up, group, up_bias))
        return dist.row_parallel_linear(hidden, down, group, down_bias)

    def whole(x, up, up_bias, down, down_bias):
        return functional.linear(
            functional.gelu(functional.linear(x, up, up_bias)), down, down_bias
        )

    arrays = randn(device, (2, 5, 16), (32, 16), 32, (16, 32), 16)
    compare(
        ours, whole, arrays, [same, share(group, 0), share(group, 0), share(group, 1), same], same
    )


def halos(group, device):
    rows = share(group, 0)
    for mode, theirs in ("constant", "constant"), ("wrap", "circular"), ("reflect", "reflect"):

        def step(u, mode=mode):
            return star(wf.pad(dist.halo(u, group, 2, 0, mode), [(0, 0), (2, 2)], mode=mode), 2)

        def whole(u, theirs=theirs, count=3):
            for _ in range(count):
                u = star(functional.pad(u[None], [2] * 4, theirs)[0], 2)
            return u

        (u,) = randn(device, (3 * group.size, 40))
        compare(wf.jit(lambda u, step=step: wf.iterate(step, u, 3)), whole, [u], [rows], rows)
    assert_near(wf.iterate(step, rows(u), 50), rows(whole(u.double(), count=50)), 1e-5)

    def bent(u):  # its gradient exchanges halos again, from checkpoints
        return wf.iterate(lambda u: step(u) + wf.sin(u) / 50, u, 37)

    def whole_bent(u):
        for _ in range(37):
            u = whole(u, count=1) + u.sin() / 50
        return u

    compare(wf.jit(bent), whole_bent, [u], [rows], rows)


def ring(group, device, layout, length, dtype, **rules):
    def whole(q, k, v, slopes):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        i, j = torch.arange(length, device=device)[:, None], torch.arange(length, device=device)
        h, scores = torch.arange(2, device=device)[:, None, None], q @ k.mT / q.shape[-1] ** 0.5
        scores = scores + slopes[h] * (j - i) / length * ("score" in rules)
        scores = scores.masked_fill(~rules["mask"](0, h, i, j), -torch.inf)
        return scores.softmax(-1) @ v + scores.logsumexp(-1, keepdim=True)

    @wf.jit
    def ours(q, k, v, slopes):
        def alibi(s, b, h, i, j):
            return s + slopes[h] * (j - i) / length

        score = alibi if "score" in rules else None
        values, lse = dist.ring_attention(
            q, k, v, group, rules["mask"], score, return_lse=True, layout=layout
        )
        return (values + lse[..., None]).astype(values.dtype)

    def tokens(x):
        return dist.shard(x.detach(), group, 2, layout)

    shapes = (1, 2, length, 64), (1, 1, length, 64), (1, 1, length, 64)
    arrays = [*randn(device, *shapes, dtype=dtype), *randn(device, (2 * group.size))]
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    # Each rank owns some of the numbers that the slopes are made of.
    gathered = wf.jit(lambda q, k, v, w: ours(q, k, v, dist.all_reduce(w, group)))
    compare(
        gathered,
        lambda q, k, v, w: whole(q, k, v, w.view(-1, 2).sum(0)),
        arrays,
        [tokens] * 3 + [share(group, 0)],
        tokens,
        tolerance,
    )


def causal_ring(group, device):
    ring(
        group,
        device,
        "zigzag",
        136 * group.size,
        torch.bfloat16,
        mask=wf.masks.causal(),
        score=True,
    )


def windowed_ring(group, device):
    ring(
        group,
        device,
        "contiguous",
        24 * group.size,
        torch.float32,
        mask=wf.masks.sliding_window(9),
        score=True,
    )


def ring_with_arrays_and_dropout(group, device):
    length = 8 * group.size
    q, k, v = randn(device, *[(1, 2, length, 16)] * 3)
    mask = torch.rand(length, length).to(device) < 0.1  # some queries see nothing
    mine = [dist.shard(x, group, 2) for x in (q, k, v)]
    expected = dist.shard(wf.attention(q, k, v, mask), group, 2)
    assert_near(dist.ring_attention(*mine, group, mask), expected, 1e-5)

    # The result is linear in v, so its gradient gives it back if both passes drop alike.
    values = mine[2].requires_grad_()
    total = dist.ring_attention(*mine[:2], values, group, dropout=0.5).sum()
    total.backward()
    totals = dist.all_reduce(
        torch.stack([total.detach(), (values.grad * values.detach()).sum()]), group
    )
    torch.testing.assert_close(totals[0], totals[1], atol=1e-3, rtol=1e-4)


def expert_arrays(group, device, tokens, dtype=torch.float32):
    n, experts = group.size * tokens, 2 * group.size
    shapes = (n, 16), (n, experts), (experts, 24, 16), (experts, 24, 16), (experts, 16, 24)
    x, logits, *weights = randn(device, *shapes, dtype=dtype)
    return [x, logits, *(w / 4 for w in weights)]


def dense_moe(x, logits, gate, up, down):
    picked = logits.sort(descending=True, stable=True).indices[:, :2]
    weights = torch.zeros_like(logits).scatter(1, picked, logits.gather(1, picked).softmax(-1))
    hidden = functional.silu(x @ gate.mT) * (x @ up.mT)
    return (weights.T[..., None] * (hidden @ down.mT)).sum(0)


def in_turn(group, tokens):
    """Logits that send the tokens to each rank in turn."""
    ranks = torch.arange(tokens * group.size) % group.size
    return 100 * functional.one_hot(ranks).repeat_interleave(2, 1)


def experts(group, device):
    own = share(group, 0)
    for tokens, dtype, tolerance in (300, torch.float32, 1e-5), (7, torch.bfloat16, 0.03):
        arrays = expert_arrays(group, device, tokens, dtype)
        compare(lambda *x: dist.moe(*x, 2, group), dense_moe, arrays, [own] * 5, own, tolerance)

    # All tokens go to one rank.
    arrays = expert_arrays(group, device, 6)
    arrays[1][:, :2] += 100
    assert_near(dist.moe(*map(own, arrays), 2, group), own(dense_moe(*arrays)), 1e-5)
    # Then only the first rank's do, and it alone hears that they do not fit.
    arrays[1][6:] = in_turn(group, 6)[6:]
    overflow = pytest.raises(wf.Error, match="than its capacity of 5")
    with overflow if group.rank == 0 else contextlib.nullcontext():
        found = dist.moe(*map(own, arrays), 2, group, capacity=5)
        wf.synchronize()
        assert_near(found, own(dense_moe(*arrays)), 1e-5)
    arrays[1][:] = in_turn(group, 6)
    assert_near(dist.moe(*map(own, arrays), 2, group, capacity=3), own(dense_moe(*arrays)), 1e-5)


def captured_and_profiled(group, device):
    total = wf.jit(lambda x: dist.all_reduce(x * 2, group) + 1)
    x = torch.ones(1 << 16, device=device)
    total(x)
    assert [step.bound for step in total.profile(x).steps] == ["memory", "link", "memory"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = total(x)
    for value in 3, 4:
        x.fill_(value)
        graph.replay()
        assert y.eq(2 * value * group.size + 1).all()
    assert torch.equal(total(x), y)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = (
            torch.nn.Linear(16, 32),
            torch.nn.LayerNorm(32),
            torch.nn.Linear(32, 4),
        )

    def forward(self, x):
        return self.down(self.norm(functional.gelu(self.up(x))))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(16)
        self.q, self.k, self.v, self.out = (torch.nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        y = self.norm(x)
        heads = (f(y).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return x + self.out(y.transpose(1, 2).flatten(2))


def inside_torch_compile(group, device):
    @torch.compile(backend="warpfuse", fullgraph=True)
    def model(x):
        return dist.shift(dist.all_reduce(x.sin(), group) / group.size, group).cos()

    own = [lambda x: x[group.rank]]
    compare(
        model,
        lambda x: x.sin().mean(0).cos().expand_as(x),
        randn(device, (group.size, 5)),
        own,
        own[0],
    )


def train(group, device, wrap):
    alone = Model().to(device)
    shared = wrap(copy.deepcopy(alone))
    compiled = torch.compile(shared, backend="warpfuse")
    x, y = randn(device, (8 * group.size, 16), (8 * group.size, 4))
    own, losses = share(group, 0), []
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (alone, shared)]
    with wf.torch.record("h100") as recording:
        for _ in range(4):
            expected, found = (
                functional.mse_loss(alone(x), y),
                functional.mse_loss(compiled(own(x)), own(y)),
            )
            for loss, optimiser in zip((expected, found), optimisers, strict=True):
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            losses.append([expected.item(), dist.all_reduce(found.detach(), group, "mean").item()])
    assert recording.plans
    np.testing.assert_allclose(*zip(*losses, strict=True), rtol=1e-4)
    assert losses[-1][1] < losses[0][1]


def ddp(group, device):
    train(group, device, DistributedDataParallel)


def fsdp2(group, device):
    def wrap(model):
        mesh = init_device_mesh(device, (group.size,))
        fully_shard(model.norm, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    train(group, device, wrap)


def pipeline(group, device):
    whole = torch.nn.Sequential(*(Block() for _ in range(group.size))).to(device)
    own = copy.deepcopy(whole[group.rank])
    own.compile(backend="warpfuse")
    stage = PipelineStage(own, group.rank, group.size, torch.device(device))
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=functional.mse_loss)
    x, y = randn(device, (4, 6, 16), (4, 6, 16))
    with wf.torch.record("h100") as recording:
        schedule.step(x) if group.rank == 0 else schedule.step(target=y)
    assert recording.plans
    assert all(device != "cpu" and "attention" in name for name in recording.left_to_pytorch)
    functional.mse_loss(whole(x), y).backward()
    for ours, theirs in zip(own.parameters(), whole[group.rank].parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def dtensors(group, device):
    whole = Block().to(device)
    styles = dict.fromkeys("qkv", ColwiseParallel()) | {"out": RowwiseParallel()}
    mesh = init_device_mesh(device, (group.size,))
    shared = parallelize_module(copy.deepcopy(whole), mesh, styles)
    (x,) = randn(device, (4, 6, 16))
    with wf.torch.record("h100") as recording:
        found = torch.compile(shared, backend="warpfuse", fullgraph=True)(x)
        found.square().mean().backward()
    assert recording.plans
    left = "_c10d_functional.", "aten._scaled_dot_product_"  # a GPU has no float32 kernel of ours
    assert all(name.startswith(left) for name in recording.left_to_pytorch), recording
    (expected := whole(x)).square().mean().backward()
    torch.testing.assert_close(found, expected)
    for name in (*styles, "norm"):
        ours, theirs = (getattr(model, name).weight.grad for model in (shared, whole))
        torch.testing.assert_close(ours.full_tensor() if name in styles else ours, theirs)


# ---- Ranks that disagree, though their collectives have the same shapes.


def other_halves_of_an_exchange(group, x):
    wf.jit(lambda x: [dist.shift(x, group), dist.shift(x + 1, group)][group.rank])(x)


def other_gradients(group, x):
    wf.grad(lambda x: wf.sum([dist.all_gather(y, group) for y in x][group.rank]))([x, x])


def nothing_on_one_rank(group, x):
    dist.all_reduce(x[: group.rank], group)


def other_arguments(group, x):
    dist.all_reduce(x, group, ["sum", "mean"][group.rank])


def other_queries(group, x):
    keys = x.view(1, 1, 4, 2)
    dist.ring_attention(keys[:, :, : 2 + 2 * group.rank], keys, keys, group)


def a_call_that_one_rank_skips(group, x):
    total = wf.jit(lambda x: dist.all_reduce(x, group))
    if group.rank == 0:
        with pytest.raises(wf.Error, match="output 0 must be"):
            total(x, out=x[1:])
    total(x)


DISAGREEMENTS = [
    other_halves_of_an_exchange,
    other_gradients,
    nothing_on_one_rank,
    other_arguments,
    other_queries,
    a_call_that_one_rank_skips,
]


def disagreements(_, device):
    for case in DISAGREEMENTS:
        with pytest.raises(wf.Error, match=r"the ranks disagree|has died"):
            case(dist.Group(timeout=20), torch.ones(8, device=device))
