"""What the tests of scaled, grouped and emulated products share."""

import math

import torch

import warpfuse as wf

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def expanded(scales, block, shape):
    for axis, length in zip((-2, -1), block, strict=True):
        scales = scales.repeat_interleave(shape[axis] if length == -1 else length, axis)
    return scales[..., : shape[-2], : shape[-1]].double()


def uneven(shape, block, device):
    """Every block has a size of its own."""
    pairs = zip(shape[-2:], block, strict=True)
    counts = [1 if length == -1 else math.ceil(n / length) for n, length in pairs]
    sizes = expanded(torch.randn(*shape[:-2], *counts).mul(2).exp(), block, shape)
    return (torch.randn(shape) * sizes).to(device, torch.bfloat16)


def operand(shape, dtype, block, device):
    """Values, their scales, and what they stand for."""
    x = uneven(shape, block or (1, -1), device)
    if block is None:
        return x.to(dtype), None, x.to(dtype).double()
    values, scales = wf.quantize(x, dtype, block)
    return values, scales, values.double() * expanded(scales, block, shape)


def check_product(found, exact, sizes, unit):
    """`sizes` are the sums of the terms' magnitudes."""
    assert ((found - exact).abs() <= unit * sizes).all()
    assert (found - exact).norm() <= unit * exact.norm()


def families(function, *specs, target="h100"):
    return [step.family for step in wf.jit(function).explain(*specs, target=target).steps]
