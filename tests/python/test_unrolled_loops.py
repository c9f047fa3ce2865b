"""What Python loops trace to: long sums, joins of products, and chains of assignments."""

import pytest
import torch
import torch.nn.functional as F

import warpfuse as wf
import warpfuse.torch
from gradient_checks import KERNELS, on


def small_integers(*shape, device):
    """Their products, and float32 sums of those, are exact."""
    return torch.randint(-2, 3, shape).to(device, torch.bfloat16)


@on(*KERNELS)
def test_a_stored_total_is_not_rounded(device):
    a, b = small_integers(32, 768, 8, device=device), small_integers(32, 8, 512, device=device)
    total = wf.jit(lambda a, b: sum((abs(a[i] @ b[i]) for i in range(32)), start=1001))
    for target, family in ("h100", "matmul"), ("b200", "map"):
        assert [step.family for step in total.explain(a, b, target=target).steps].count(family) > 1
    assert torch.equal(total(a, b), (1001 + (a.double() @ b.double()).abs().sum(0)).bfloat16())


@on(*KERNELS)
@pytest.mark.parametrize("turned", [False, True])
def test_short_products_are_joined_along_k(device, turned):
    a, b = small_integers(20, 40, 8, device=device), small_integers(20, 8, 24, device=device)

    @wf.jit
    def total(x, a, b):
        for i in range(20):
            x = x + ((b[i].mT @ a[i].mT).mT if turned else a[i] @ b[i])
        return x

    x = small_integers(40, 24, device=device)
    steps = total.explain(x, a, b, target="h100").steps
    assert sum("matmul" in step.operations for step in steps) == 2
    assert torch.equal(total(x, a, b).double(), x + (a.double() @ b.double()).sum(0))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [256, 1024])
@pytest.mark.parametrize("stacked", [False, True])
def test_products_accumulate_in_float32(k, stacked):
    torch.manual_seed(0)
    a, b = (torch.randn(40, 2048, k, device="cuda").bfloat16() for _ in range(2))

    @wf.jit
    def total(a, b):
        terms = [a[i] @ b[i].mT for i in range(40)]
        return wf.sum(wf.stack(terms), 0) if stacked else sum(terms)

    exact = sum(x.double() @ y.double().mT for x, y in zip(a, b, strict=True))
    assert (total(a, b) - exact).norm() < 1.5 * (exact.bfloat16() - exact).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_a_loss_in_chunks_has_the_gradients_of_one(compiles):
    torch.manual_seed(0)
    x, w = (torch.randn(n, 512, device="cuda").bfloat16() / 4 for n in (8192, 32768))
    labels = torch.randint(32768, (8192,), device="cuda")

    def loss(x, w, labels, cross_entropy=F.cross_entropy):
        chunks = [slice(i, i + 512) for i in range(0, 8192, 512)]
        return sum(cross_entropy(x[rows] @ w.mT, labels[rows]) for rows in chunks)

    def through_autograd(function, dtype):
        leaves = [v.detach().to(dtype).requires_grad_() for v in (x, w)]
        return torch.autograd.grad(function(*leaves, labels), leaves)

    if compiles:
        found = through_autograd(torch.compile(loss, backend="warpfuse"), torch.bfloat16)
    else:
        found = wf.grad(lambda *args: loss(*args, wf.nn.cross_entropy), (0, 1))(x, w, labels)
    for ours, exact in zip(found, through_autograd(loss, torch.float64), strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


@on(*KERNELS)
def test_a_compiled_loop_of_assignments_takes_one_pass_for_each(device):
    def relax(u):
        u = u.clone()
        for _ in range(3):
            u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
            u[2:, :-1] += (u[:-2, 1:] - u[1:-1, 1:] + u[2:, 1:] - u[1:-1, :-1]) / 8
        return u

    u = torch.randn(37, 72).to(device)
    torch.compiler.reset()
    with wf.torch.record("h100") as recording:
        found = torch.compile(relax, backend="warpfuse", fullgraph=True)(u)
    torch.testing.assert_close(found, relax(u))
    (plan,) = recording.plans
    assert [step.bytes for step in plan.steps] == [2 * u.nbytes] * 6, plan


@on(*KERNELS)
def test_an_assignment_inside_a_thick_shell_takes_one_pass(device):
    @wf.jit
    def step(u):
        return u.at[10:-9, 12:].set(u[9:-10, 12:] + u[11:-8, 11:-1])

    u = torch.randn(90, 72).to(device)
    expected = u.clone()
    expected[10:-9, 12:] = u[9:-10, 12:] + u[11:-8, 11:-1]
    assert len(step.explain(u, target="h100").steps) == 1
    assert torch.equal(step(u), expected)
    assert torch.equal(step(u, out=u), expected)


@on(*KERNELS)
def test_joined_products_that_read_one_another_are_written_to_their_places(device):
    @wf.jit
    def chain(x, w):
        first = x @ w
        second = abs(first[:16] @ w)
        return wf.concat([first, second, first, x[8:] @ w])

    x, w = small_integers(40, 8, device=device), small_integers(8, 8, device=device)
    first = x @ w
    assert torch.equal(chain(x, w), torch.cat([first, (first[:16] @ w).abs(), first, first[8:]]))
