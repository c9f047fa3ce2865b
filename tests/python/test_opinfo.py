"""PyTorch's own samples of its operations, through the back end.

Each sample that the back end takes whole must give PyTorch's results, strides and gradients, and
none may raise unless `aot_eager` does too. About half are transposed in memory. `--samples 0` runs
them all, both ways.
"""

import copy
import itertools
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import warpfuse as wf
import warpfuse.torch
from emulator import uncompiled

pytestmark = pytest.mark.filterwarnings("ignore")

# Their values are not a function of their arguments. test_backend.py checks the random ones.
UNREPEATABLE = ("empty", "rand", "dropout", "normal", "uniform", "bernoulli")
OPERATIONS = [op for op in op_db if not any(word in op.name for word in UNREPEATABLE)]


class Sample(torch.nn.Module):
    def __init__(self, op, sample):
        super().__init__()
        self.op = op
        self.leaves, self.form = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [x for x in self.leaves if torch.is_tensor(x)]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.leaves]
        first, args, kwargs = tree_unflatten(leaves, self.form)
        return tuple(x for x in tree_leaves(self.op(first, *args, **kwargs)) if torch.is_tensor(x))


def transposed(x):
    """The same values, with the axes in memory reversed."""
    axes = list(range(x.ndim))[::-1]
    return x.detach().permute(axes).contiguous().permute(axes).requires_grad_(x.requires_grad)


def can_transpose(x):
    return torch.is_tensor(x) and x.layout == torch.strided and sum(n > 1 for n in x.shape) > 1


def strides(x):
    """Those that matter."""
    pairs = zip(x.shape, x.stride(), strict=True) if x.layout == torch.strided and x.numel() else []
    return [stride for length, stride in pairs if length > 1]


def results_and_gradients(function, tensors):
    results = list(function(*tensors))
    flowing = [y for y in results if y.requires_grad and not y.is_complex()]
    variables = [x for x in tensors if x.requires_grad]
    if not flowing or not variables:
        return results, []
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randint(-4, 5, y.shape, generator=generator).to(y) / 4 for y in flowing]
    found = torch.autograd.grad(flowing, variables, cotangents, materialize_grads=True)
    return results, list(found)


def in_float64(module, tensors):
    def widened(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    wide = copy.copy(module)
    wide.leaves = [
        torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x
        for x in module.leaves
    ]
    return results_and_gradients(wide, list(map(widened, tensors)))


def is_close(x, y):
    try:
        torch.testing.assert_close(x, y, equal_nan=True)
    except AssertionError:
        return False
    return True


def assert_as_good(ours, theirs, exact):
    """A composite rounds at other places than PyTorch's kernel, and may cancel differently. So
    beside float64, it may err by twice what PyTorch does, and two roundings of the largest value.
    """
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert ours.is_floating_point(), (ours, theirs)
    finite = exact.isfinite() & theirs.isfinite()
    as_either = [(ours == y) | (ours.isnan() & y.isnan()) for y in (theirs, exact.to(ours.dtype))]
    assert (finite | as_either[0] | as_either[1]).all(), (ours, theirs)
    ours_error, their_error = ((x.double() - exact)[finite].abs() for x in (ours, theirs))
    if finite.any():
        rounding = torch.finfo(ours.dtype).eps * exact[finite].abs().max()
        assert ours_error.max() <= 2 * (their_error.max() + rounding) + 1e-5


def is_unspecified(op, sample):
    """PyTorch defines no integer remainder by zero. And unless a sort is stable, it gives equal
    values' indices in any order.
    """
    if op.name == "__rmod__":  # its samples keep zeros out of the dividend instead
        return not sample.input.is_floating_point() and not sample.input.all()
    if op.name not in ("sort", "argsort", "msort", "topk") or sample.kwargs.get("stable"):
        return False
    return sample.input.unique().numel() < sample.input.numel()


def check(module, tensors):
    """Returns whether Warpfuse took it."""
    try:
        expected = results_and_gradients(module, tensors)
    except Exception:
        return False
    try:
        compiled = wf.torch.backend(module, tensors)
        with wf.torch.record() as recording, uncompiled():
            found = results_and_gradients(compiled, tensors)
        wf.synchronize()
    except Exception:
        if aot_eager_runs(module, tensors):
            raise
        return False
    if recording.left_to_pytorch:
        return False
    ours, theirs = ([strides(y) for y in results] for results, _ in (found, expected))
    assert ours == theirs, f"strides {ours}, not {theirs}"
    if is_close(found, expected):
        return True
    if not is_close(found[0], list(compiled(*tensors))):
        return False  # it has dropout
    for arrays in zip(
        *map(tree_leaves, (found, expected, in_float64(module, tensors))), strict=True
    ):
        if not is_close(*arrays[:2]):
            assert_as_good(*(x.detach() for x in arrays))
    return True


def aot_eager_runs(module, tensors):
    try:
        results_and_gradients(torch._dynamo.lookup_backend("aot_eager")(module, tensors), tensors)
    except Exception:
        return False
    return True


def cases(op, samples, count, rng):
    """Each is a sample, its module and its tensors. A count of zero gives all."""
    rng.shuffle(samples)
    plain, turned = [], []
    for sample in samples:
        module = Sample(op, sample)
        plain.append((sample, module, module.tensors))
        places = [i for i, x in enumerate(module.tensors) if can_transpose(x)]
        # Where operands disagree, the result's layout follows the first.
        if places := rng.choice([places, places[:1]]):
            tensors = [transposed(x) if i in places else x for i, x in enumerate(module.tensors)]
            turned.append((sample, module, tensors))
    both = itertools.zip_longest(*rng.sample([plain, turned], 2))
    return [case for pair in both for case in pair if case][: count or None]


@pytest.mark.parametrize("op", OPERATIONS, ids=lambda op: op.full_name)
def test_samples(op, device, request):
    taken, failures, rng = 0, [], random.Random(op.full_name)
    for dtype in (torch.float32, torch.int64, torch.bool, torch.bfloat16):
        if dtype not in op.supported_dtypes(device):
            continue
        torch.manual_seed(0)
        learns = dtype == torch.float32 and op.supports_autograd
        samples = list(op.sample_inputs(device, dtype, requires_grad=learns))
        samples = [sample for sample in samples if not is_unspecified(op, sample)]
        for sample, module, tensors in cases(op, samples, request.config.option.samples, rng):
            try:
                taken += check(module, tensors)
            except Exception as error:
                layout = [strides(x) for x in tensors]
                failures.append(f"{dtype}: {error!r:.200} in {sample.summary()}, strides {layout}")
        if not taken and not failures:
            pytest.skip("left to PyTorch")
    request.node.user_properties.append(("samples", taken))
    assert not failures, f"{len(failures)} of {taken + len(failures)}\n" + "\n".join(failures[:3])
