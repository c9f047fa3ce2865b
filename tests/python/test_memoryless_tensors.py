"""Tensors that have a shape and an offset, but no memory."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

import warpfuse as wf


def freed(x):
    part = x[4:]
    x.untyped_storage().resize_(0)
    return part


MAKERS = {
    "fake": lambda x: FakeTensorMode().from_tensor(x)[4:],
    "wrapper": lambda x: TwoTensor(x, x)[4:],
    "collective": lambda x: AsyncCollectiveTensor(x[4:]),
    "zeros": lambda x: torch._efficientzerotensor(8, device=x.device)[4:],
    "freed": freed,
}


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("kind", MAKERS)
def test_a_slice_with_no_memory_is_refused(device, kind):
    real = torch.ones(8, device=device)[4:]
    hollow = MAKERS[kind](torch.ones(8, device=device))
    with pytest.raises(wf.Error, match="memory"):
        wf.exp(hollow)
    with pytest.raises(wf.Error, match="memory"):
        wf.exp(real, out=hollow)
    assert wf.negative(real).tolist() == [-1] * 4
