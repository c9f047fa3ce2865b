"""Views that are stated in strides. PyTorch's own samples take them only of the caller's memory."""

import pytest
import torch
import torch.nn.functional as F

from backend_checks import assert_agrees, fresh, leaves  # noqa: F401
from emulator import uncompiled

pytestmark = pytest.mark.usefixtures("fresh")

VIEWS = {
    "a run": lambda y: y.as_strided((3, 1, 4), (1, 7, 3), 5),
    "overlapping": lambda y: y.as_strided((5, 3, 2), (2, 1, 0), 1),
    "scattered": lambda y: y.flatten().as_strided_scatter(y[0, :2, 0] * 3, (2, 5), (20, 2), 3),
    "pooled": lambda y: F.adaptive_avg_pool2d(y, 1),
    "windows": lambda y: y.unfold(3, 3, 1).unfold(2, 2, 2),
    "constant": lambda y: y * torch.tensor([1.0, 2, 3, 4, 5], device=y.device),
}


@pytest.mark.parametrize("name", VIEWS)
def test_strided_views_cut_no_plan(device, name):
    x = leaves((2, 4, 5, 3), device=device)[0].permute(0, 3, 1, 2)
    with uncompiled():
        assert_agrees(lambda x: VIEWS[name](x.sin()).cos(), x)
