"""Short chains of `torch.nn` layers on large inputs, drawn by seed."""

import math
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import torch

from steps import Case

Layer = tuple[Any, ...]  # a class of `torch.nn` by name, and its arguments
ACTIVATIONS = ["ReLU", "GELU", "SiLU", "Tanh", "Sigmoid", "ELU", "LeakyReLU", "Hardswish", "Mish"]
WIDTHS = [256, 768, 1000, 1024, 1027, 2048, 3072, 4096]
CHANNELS = [24, 32, 48, 64, 67, 96, 128, 256]
MOST_ELEMENTS, LEAST_ELEMENTS = 2**28, 2**22


def on_rows(random: Random, shape: list[int]) -> list[list[Layer]]:
    width = shape[-1]
    return [
        [("Linear", width, random.choice(WIDTHS))],
        [("LayerNorm", width), ("RMSNorm", width)],
        [("Softmax", -1), ("LogSoftmax", -1), ("Softmax", 1), ("GLU", -1), ("AvgPool1d", 2)],
    ]


def on_images(random: Random, shape: list[int]) -> list[list[Layer]]:
    width, out, side = shape[1], random.choice(CHANNELS), random.choice([1, 3, 3])
    groups = math.gcd(width, random.choice([8, 32]))
    return [
        [
            ("Conv2d", width, out, side, random.choice([1, 1, 2]), side // 2),
            ("Conv2d", width, out, side, 1, side // 2),
            ("Conv2d", width, width, 3, 1, 1, 1, width),
            ("ConvTranspose2d", width, out, 2, 2),
        ],
        [*[("BatchNorm2d", width), ("GroupNorm", groups, width)] * 2, ("InstanceNorm2d", width)],
        [
            ("MaxPool2d", 2),
            ("MaxPool2d", 3, 2, 1),
            ("AvgPool2d", 2),
            ("AvgPool2d", 3, 1, 1),
            ("AdaptiveAvgPool2d", 14),
            ("Upsample", None, 2, random.choice(["nearest", "bilinear"])),
            ("PixelShuffle", 2),
            ("ReflectionPad2d", 1),
            ("Softmax", 1),
            ("PReLU", width),
        ],
    ]


def made(layer: Layer) -> Any:
    return getattr(torch.nn, layer[0])(*layer[1:])


def shape_after(layer: Layer, shape: list[int]) -> list[int] | None:
    """None if it does not fit."""
    divisors = {"GLU": (shape[-1], 2), "PixelShuffle": (shape[1], 4)}
    length, divisor = divisors.get(layer[0], (0, 1))
    if length % divisor:
        return None
    with torch.device("meta"):
        after = made(layer)(torch.empty(shape))
    return list(after.shape) if LEAST_ELEMENTS <= after.numel() <= MOST_ELEMENTS else None


def build(layers: list[Layer], shape: list[int], trains: bool, tiny: bool) -> Any:
    x = torch.randn([2, *shape[1:]] if tiny else shape, requires_grad=trains)
    return torch.nn.Sequential(*map(made, layers)), {"input": x}


def chain(random: Random) -> Case:
    is_image = random.random() < 0.6
    if is_image:
        side = random.choice([28, 32, 56, 57, 64, 75, 112, 128])
        sample = [random.choice(CHANNELS), side, side]
    else:
        sample = [random.choice([128, 197, 512, 1001]), random.choice(WIDTHS)]
    first = shape = [random.randint(2**25, 2**27) // math.prod(sample), *sample]
    layers: list[Layer] = []
    count = random.randint(2, 5)
    while len(layers) < count:
        kinds = [*(on_images if is_image else on_rows)(random, shape), [(a,) for a in ACTIVATIONS]]
        layer = random.choice(random.choice(kinds))
        if layer not in layers[-1:] and (after := shape_after(layer, shape)):
            layers.append(layer)
            shape = after
    dtype = random.choice([torch.bfloat16, torch.bfloat16, torch.float32])
    last, trains = is_image and random.random() < 0.5, random.random() < 0.25
    mode = "training" if trains else "inference"
    words = [
        " ".join(f"{name}({','.join(map(str, rest))})" if rest else name for name, *rest in layers),
        "×".join(map(str, first)),
        *["float32"] * (dtype == torch.float32),
        *["channels last"] * last,
        mode,
    ]
    convolves = any(layer[0].startswith("Conv") for layer in layers)
    kind = "chains with a convolution" if convolves else "chains"
    builder = partial(build, layers, first, trains)
    return Case(", ".join(words), kind, mode, builder, dtype, last, cost=1 + trains / 2)


def draw(seed: int, count: int) -> Iterator[Case]:
    return (chain(Random(f"{seed} chain {number}")) for number in range(count))
