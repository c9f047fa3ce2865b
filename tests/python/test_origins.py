"""Where a step comes from: its arrays, the user's lines and modules, and its kernel's name."""

import functools
import inspect
import re

import pytest
import torch

import warpfuse as wf
import warpfuse.torch

X, W = wf.spec((64, 256)), wf.spec((96, 256))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (offset,) = (i for i, line in enumerate(lines) if text in line)
    return first + offset


def lines(step):
    assert {origin.file for origin in step.origins} == {__file__}
    return {origin.line for origin in step.origins}


def shapes(specs):
    return [spec.shape for spec in specs]


def activation(x):
    return wf.tanh(x)


def layer(x, w):
    scaled = wf.nn.rms_norm(x)
    mixed = scaled @ w.mT
    return -activation(mixed)


def test_a_step_shows_its_arrays_and_the_innermost_lines():
    report = wf.jit(layer).explain(X, W, target="a100")
    norm, product, last = report.steps
    assert lines(norm) == {line_of(layer, "rms_norm")}
    assert lines(product) == {line_of(layer, "@")}
    assert lines(last) == {line_of(activation, "tanh"), line_of(layer, "return")}
    assert (shapes(product.reads), shapes(product.writes)) == ([X.shape, W.shape], [(64, 96)])

    text = str(report)
    assert f"from:  test_origins.py:{line_of(layer, '@')}\n" in text
    assert "in:    float32[64, 256], float32[96, 256]\n" in text
    assert "out:   float32[64, 96]\n" in text
    assert f"name:  {last.kernel}\n" in text
    assert repr(product.origins[0]) == f"{__file__}:{line_of(layer, '@')}"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[::2],
        lambda x: x.T,
        lambda x: x.at[wf.argmax(x[0])].add(1),
        lambda x: wf.cumulative_sum(x, 1),
        lambda x: wf.iterate(wf.sin, x, 3),
        lambda x: wf.grad(lambda y: wf.sin(y).sum())(x),
    ],
)
def test_every_kind_of_step_has_its_line(function):
    steps = wf.jit(function).explain(X, target="a100").steps
    assert steps
    assert all(lines(step) == {function.__code__.co_firstlineno} for step in steps)


def test_a_gradient_has_the_lines_of_what_it_differentiates():
    x, w = (torch.empty(spec.shape, requires_grad=True) for spec in (X, W))
    steps = wf.jit(layer).explain(x, w, target="a100").backward.steps
    products = [step for step in steps if step.family == "library"]
    assert [lines(step) for step in products] == [{line_of(layer, "@")}] * 2
    assert line_of(activation, "tanh") in lines(steps[0])


def test_an_operation_outside_jit_names_no_line_of_its_first_caller():
    assert wf.cosh.explain(X, target="a100").steps[0].origins == []


def test_a_batch_lists_all_its_steps():
    def update(arrays):
        return [wf.sqrt(x) for x in arrays]

    (step,) = wf.jit(update).explain([wf.spec(64 * n) for n in (1, 2, 3)], target="a100").steps
    assert shapes(step.writes) == [(64,), (128,), (192,)]
    assert len(step.origins) == 1
    assert re.fullmatch(r"warpfuse_map_sqrt_\w{4}_batch", step.kernel)


def kernel_of(function, x=X):
    (step,) = wf.jit(function).explain(x, target="a100").steps
    assert f"KERNEL({step.kernel}," in step.source
    return step.kernel


def test_kernels_are_named_for_their_work():
    assert re.fullmatch(r"warpfuse_reduce_max_\w*sum_exp\w*", kernel_of(wf.nn.softmax))
    assert re.fullmatch(r"warpfuse_map_multiply_add_\w{4}", kernel_of(lambda x: x * x + x))
    assert re.fullmatch(r"warpfuse_map_erf_\w{4}", kernel_of(wf.nn.gelu))
    assert kernel_of(wf.nn.gelu) != kernel_of(wf.nn.gelu, wf.spec(X.shape, wf.float16))


def test_equal_kernels_from_other_lines_and_sizes_compile_once():
    first = kernel_of(lambda x: wf.asinh(x) * 3)
    before = wf.stats()
    assert kernel_of(lambda y: wf.asinh(y) * 5, wf.spec((32, 512))) == first
    assert (wf.stats().compiles, wf.stats().disk_hits) == (before.compiles, before.disk_hits)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(16, 24, bias=False)

    def forward(self, x):
        hidden = self.up(x)
        return hidden.sin()


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Block()])

    @decorated
    def forward(self, x):
        return torch.nn.functional.softsign(self.layers[0](x))


def test_the_back_end_names_modules_in_both_passes():
    with wf.torch.record("a100") as recording:
        torch.compile(Model(), backend="warpfuse")(torch.ones(8, 16)).sum().backward()
    forward, backward = (
        {(o.module, o.file, o.line) for step in plan.steps for o in step.origins}
        for plan in recording.plans
    )
    assert forward == backward == {
        ("layers.0.up", __file__, line_of(Block, "self.up(x)")),
        ("layers.0", __file__, line_of(Block, "sin")),
        ("", __file__, line_of(Model, "softsign")),
    }  # fmt: skip
    assert f"layers.0.up at test_origins.py:{line_of(Block, 'self.up(x)')}" in str(recording)
