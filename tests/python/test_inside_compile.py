"""Jitted functions inside code that torch.compile compiles."""

import collections
import dataclasses
import functools
import gc
import inspect
import re
import weakref

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import is_cudagraph_unsafe_fx_node
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import warpfuse as wf
from emulator import uncompiled
from test_captures import READINGS
from test_processes import finish, start
from warpfuse._bridge import operators, tracers, translation, values

Pair = collections.namedtuple("Pair", "first second")
scaled = wf.jit(lambda x, factor: x * factor)
table, power = None, 1


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    with uncompiled():
        yield


def compiled(function, backend="aot_eager", fullgraph=True, **options):
    """Also gives what counts its compilations."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=fullgraph, **options), counter


def value_and_gradients(function, *args, wrt):
    torch.manual_seed(1)
    value = function(*args)
    return value, torch.autograd.grad(value.float().sin().sum(), wrt, allow_unused=True)


def assert_same_training(made, plain, *args, wrt, **tolerance):
    wrt = list(wrt)
    found, expected = (value_and_gradients(f, *args, wrt=wrt) for f in (made, plain))
    assert_close(found, expected, **tolerance)


class Block(torch.nn.Module):
    def __init__(self, index=0):
        super().__init__()
        self.index, self.eps = index, 1e-6
        self.norm = torch.nn.Parameter(torch.randn(8))
        self.up = torch.nn.Linear(8, 8)
        self.unused = torch.nn.Buffer(torch.zeros(2, dtype=torch.complex64))

    @wf.jit
    def inner(self, x):
        return wf.nn.gelu(wf.nn.rms_norm(x, self.norm, self.eps) @ self.up.weight.mT)

    def forward(self, x):
        return self.up(self.inner(x.transpose(0, 1)).transpose(0, 1)) + x


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_method_trains_at_any_size(device, backend):
    block = Block().to(device)
    made, counter = compiled(block, backend)
    for size in range(12):
        x = torch.randn(2 + size, 3 + 2 * size, 8, device=device, requires_grad=True)
        assert_same_training(made, block, x, wrt=[x, *block.parameters()])
    assert counter.frame_count == 2
    with torch.no_grad():
        assert_close(made(x), block(x))


def test_inductor(device):
    block = Block().to(device)

    def model(x, factor):
        return scaled(block.inner(x.mT), factor)

    made, _ = compiled(model, "inductor", dynamic=True)
    for rows, factor in (3, 0.5), (5, 0.25), (6, 3.0):
        x = torch.randn(8, rows, device=device, requires_grad=True)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            assert_same_training(made, model, x, factor, wrt=[x, block.norm, block.up.weight])


@pytest.mark.gpu
def test_inductors_cuda_graphs():
    block = Block().cuda()

    def model(x, factor):
        return scaled(block(x), factor).cos()

    made = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    # Each graph warms up, is captured and is replayed: first for a constant, then for any float.
    for factor in 0.5, 0.5, 0.5, 0.5, 0.25, 0.75, 1.25, 1.5, -0.5:
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(4, 3, 8, device="cuda", requires_grad=True)
        assert_same_training(made, model, x, factor, wrt=[x, block.norm], rtol=1e-4, atol=1e-4)


def test_only_calls_with_run_time_floats_stay_out_of_cuda_graphs():
    def compiler(graph, inputs):
        calls = [node for node in graph.graph.nodes if "warpfuse" in str(node.target)]
        unsafe.append(list(map(is_cudagraph_unsafe_fx_node, calls)))
        return make_boxed_func(graph)

    unsafe, x = [], torch.randn(3, requires_grad=True)
    backend = aot_autograd(fw_compiler=compiler)
    made = torch.compile(lambda x, factor: scaled(wf.sin(x), factor), backend=backend)
    for factor in 0.5, 0.25:
        made(x, factor).sum().backward()
    assert unsafe == [[False, False], [False, False], [False, True], [True, False]]


def test_warpfuse_may_be_imported_first():
    script = """
        import warpfuse as wf
        import torch
        module = torch.nn.Module()
        module.sum = wf.sum
        made = torch.compile(lambda x: module.sum(x, axis=0) + 1, backend="eager", fullgraph=True)
        print(made(torch.ones(2, 3)).tolist())
    """
    assert finish(start(script)) == [3, 3, 3]


def test_the_first_thing_compiled_may_be_a_jitted_forward():
    """Warpfuse's own frames, which all such modules share, must not use up Dynamo's recompiles."""
    script = """
        import torch, warpfuse as wf
        torch._dynamo.config.recompile_limit = 2
        def total(factor):
            class Scale(torch.nn.Module):
                forward = wf.jit(lambda self, x: x * factor)
            made = torch.compile(Scale(), backend="eager", fullgraph=True)
            return made(torch.ones(1)).item()
        print([total(factor) for factor in range(5)])
    """
    assert finish(start(script)) == [0, 1, 2, 3, 4]


def test_a_name_that_pytorch_lacks_at_import_breaks_the_graph():
    script = """
        import json, torch, torch._dynamo.comptime, warpfuse as wf
        del torch._dynamo.comptime.comptime
        class Model(torch.nn.Module):
            @wf.jit
            def double(self, x):
                return x * 2
            def forward(self, x):
                with wf.options(portable=True):
                    x = self.double(x + 1)
                return wf.sum(wf.jit(lambda y: x * y)(x)) - 1
        x = torch.ones(2, requires_grad=True)
        total = torch.compile(Model(), backend="eager")(x)
        total.backward()
        try:
            torch.compile(lambda x: wf.exp(x), backend="eager", fullgraph=True)(x)
        except torch._dynamo.exc.Unsupported as error:
            print(json.dumps([total.item(), x.grad.tolist(), str(error)]))
    """
    total, gradient, message = finish(start(script))
    assert (total, gradient) == (31, [16, 16])
    assert "cannot import name 'comptime'" in message


class Without:
    """A module as the bridge would see it in another release. Dynamo keeps the real one."""

    def __init__(self, module, name):
        self.module, self.name = module, name

    def __getattr__(self, name):
        if name == self.name:
            raise AttributeError(name)
        return getattr(self.module, name)


MODULES = tracers, translation, values
BRIDGE = "".join(map(inspect.getsource, MODULES))
PRIVATE_NAMES = set(re.findall(r"(?<![.\w])(guards|source|variables)\.(\w+)", BRIDGE))


@pytest.mark.parametrize(("holder", "name"), sorted(PRIVATE_NAMES))
def test_a_name_that_pytorch_lacks_later_breaks_the_graph(monkeypatch, holder, name):
    for module in (module for module in MODULES if hasattr(module, holder)):
        monkeypatch.setattr(module, holder, Without(getattr(module, holder), name))
    monkeypatch.setitem(globals(), "table", torch.randn(8))
    block, x = Block(), torch.randn(3, 8)
    shifted = wf.jit(lambda y: y + x + table)

    def model(x):
        return shifted(block.inner(x.sin())).cos()

    made, _ = compiled(model, "eager", fullgraph=False)
    assert_same_training(made, model, x, wrt=[block.norm])


def test_nothing_in_pytorch_is_patched():
    script = """
        import json, sys, torch, torch._dynamo
        def members():
            modules = [m for name, m in sys.modules.items() if name.startswith("torch._dynamo")]
            classes = [c for m in modules for c in vars(m).values() if type(c) in (type, Meta)]
            return [item for holder in modules + classes for item in vars(holder).items()]
        Meta = type(torch._dynamo.variables.VariableTracker)
        import warpfuse as wf
        torch.compile(lambda x: wf.exp(x), backend="eager", fullgraph=True)(torch.ones(2))
        functions = [(name, f) for name, f in members() if type(f) is type(members)]
        print(json.dumps([name for name, f in functions if "warpfuse" in str(f.__module__)]))
    """
    assert finish(start(script)) == []


def test_a_handle_says_what_a_cached_graph_assumes(monkeypatch):
    def handle_in_a_new_process(axis):
        def backend(graph, inputs):
            handles.extend(n.args[-1] for n in graph.graph.nodes if "warpfuse" in str(n.target))
            return graph

        handles = []
        torch.compiler.reset()
        monkeypatch.setattr(operators, "name_counts", collections.Counter())
        torch.compile(lambda x: wf.sum(x, axis=axis), backend=backend)(torch.ones(2, 3))
        return handles

    first, other, again = map(handle_in_a_new_process, (0, 1, 0))
    assert first == again != other


def test_layers_share_one_graph(device):
    blocks = [Block(index).to(device) for index in range(10)]
    x, counter = torch.randn(2, 3, 8, device=device), CompileCounterWithBackend("aot_eager")
    for block in blocks:
        made = torch.compile(block, backend=counter, fullgraph=True)
        assert_same_training(made, block, x, wrt=block.parameters())
    assert counter.frame_count == 1
    blocks[0].eps = 5.0  # the graph, which was made from this block, has a copy of the old value
    assert_close(made(x), block(x))

    weight = weakref.ref(blocks[0].norm)
    del blocks
    gc.collect()
    assert weight() is None


def test_a_module_whose_forward_is_jitted(device):
    class Scale(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(width, device=device))

        @wf.jit
        def forward(self, x):
            return x * self.weight

    for width in range(2, 13):
        module, x = Scale(width), torch.randn(width, device=device)
        made = torch.compile(module, backend="eager", fullgraph=True)
        assert_same_training(made, module, x, wrt=module.parameters())
    nested = torch.nn.Sequential(module, torch.nn.Tanh())
    for function in nested, module.forward:
        assert_same_training(compiled(function)[0], function, x, wrt=module.parameters())
    assert_close(compiled(scaled)[0](x, 2.0), x * 2)


def test_functions_that_an_instance_holds(device):
    class Stack(torch.nn.Module):
        offsets = torch.arange(4.0, device=device)

        def __init__(self, activation):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
            self.gains = torch.nn.ParameterList([torch.randn(4)])
            self.activation, self.fused = activation, wf.jit(self.plain)

        def plain(self, x):
            for layer in self.layers:
                x = self.activation(wf.nn.linear(x, layer.weight, layer.bias))
            return x * self.gains[0] + self.offsets

        def forward(self, x):
            return self.activation(self.fused(x))

    made, x = compiled(lambda module, x: module(x))[0], torch.randn(3, 4, device=device)
    for activation in wf.nn.gelu, wf.tanh:
        module = Stack(activation).to(device)
        assert_same_training(made, Stack.__call__, module, x, wrt=module.parameters())
    module.forward = wf.sin
    assert_close(made(module, x), x.sin())


def test_a_function_is_a_method_only_where_a_class_holds_it(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            return self.held(x) + self.late(x)

    Model.late = wf.jit(lambda self, x: x * self.gain)
    Model.oddly_named = wf.jit(lambda module, x=None: x - module.gain)
    model, x = Model(), torch.randn(3, device=device)
    model.gain, model.held = 3, wf.jit(lambda x, shift=1: x + shift)
    assert_close(compiled(model)[0](x), 4 * x + 1)
    assert_close(compiled(lambda x: model.oddly_named(x), fullgraph=False)[0](x), x - 3)
    assert_close(model.held.__get__(x)(2), x + 2)


@pytest.mark.parametrize(
    ("first", "second", "read"),
    [
        ({1, 2}, {1, 3}, sum),
        (frozenset({1, 2}), frozenset({1, 3}), sum),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, lambda d: next(iter(d.values()))),
        (collections.OrderedDict(a=1), collections.OrderedDict(a=1, b=2), len),
        (collections.defaultdict(int, a=1), collections.defaultdict(int, a=2), lambda d: d["a"]),
        (collections.deque([1]), collections.deque([1, 2]), len),
        (Pair(1, "a"), Pair(1, "ab"), lambda pair: len(pair.second)),
        (range(3), range(0, 3, 2), len),
        (functools.partial(max, 1), functools.partial(max, 2), lambda f: f(0)),
    ],
)
def test_what_an_attribute_holds_is_never_stale(first, second, read):
    class Model(torch.nn.Module):
        scale = wf.jit(lambda self, x: x * read(self.held))

        def forward(self, x):
            return self.scale(x)

    model, x = Model(), torch.ones(2)
    made, _ = compiled(model, "eager")
    for model.held in first, second:
        assert_close(made(x), x * read(model.held))


def test_nests_and_objects(device):
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        shift: int

    @wf.jit
    def f(pair, batch, *, extra, rows, dtype):
        total = (pair.first + pair.second[0] * extra["rate"] + batch.x + batch.shift)[rows]
        return {"pair": Pair(total, [wf.argmax(total), "text"]), "cast": total.astype(dtype)}, None

    def model(x, given):
        keywords = {"extra": {"rate": 0.5}, "rows": slice(1, None), "dtype": wf.float64}
        return [f(Pair(x, [x.cos()]), batch, **keywords) for batch in (given, Batch(x * 2, 3))]

    made, counter = compiled(model)
    for _ in range(3):
        x, y = torch.randn(2, 4, 5, device=device)
        for (found, none), (expected, _) in zip(
            made(x, Batch(y, 1)), model(x, Batch(y, 1)), strict=True
        ):
            assert (none, found["pair"].second.pop()) == (None, expected["pair"].second.pop())
            assert_close(found, expected)
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_floats_and_integers_that_change(device, backend):
    def model(x, factor, shift):
        return wf.roll(scaled(x, factor), shift) + wf.reshape(x, (x.shape[0], -1)).sum()

    made, counter = compiled(model, backend)
    for step in range(2, 14):
        x = torch.randn(step, 3, device=device, dtype=torch.float64, requires_grad=True)
        assert_same_training(made, model, x, 1 / step, step, wrt=[x], rtol=1e-13, atol=1e-13)
    assert counter.frame_count <= 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x: wf.concat([x, x[1:]]).reshape(-1),
        lambda x: x[::2],
        lambda x: x @ x.mT,
        lambda x: wf.sum(x, axis=0) if len(x) < 6 else wf.sum(x, axis=1),
        lambda x: wf.nn.linear_cross_entropy(x, x, wf.arange(len(x))),
    ],
)
def test_the_shape_of_a_result_follows_any_size(device, function):
    f = wf.jit(function)
    made, _ = compiled(lambda x: f(x) * 2, dynamic=True)
    for rows in range(2, 16):
        x = torch.randn(rows, 17, device=device, requires_grad=True)
        assert_same_training(made, lambda x: f(x) * 2, x, wrt=[x])


def test_attention_with_functions_made_in_the_compiled_code(device):
    def normal(*shape):
        return torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)

    slopes = normal(4)

    def model(q, k, v, ids, given):
        offset, mine = k.shape[2] - q.shape[2], ids + 1
        mask = wf.masks.both(given, lambda b, h, i, j: (j <= i + offset) | (mine[b, j] == 1))
        score = lambda s, b, h, i, j, cap=2.0: cap * wf.tanh(s) + slopes[h] * (j - i)  # noqa: E731
        return wf.attention(q, k, v, mask=mask, score=score, scale=0.3)

    made, counter = compiled(model)
    for size in range(2, 13):
        q = normal(size, 4, size + 1, 8)
        k, v = (normal(size, 2, 2 * size, 8) for _ in "kv")
        ids = torch.randint(2, (size, 2 * size), device=device)
        given = wf.masks.key_padding(torch.randint(1, 2 * size, (size,), device=device))
        assert_same_training(made, model, q, k, v, ids, given, wrt=[q, k, v, slopes])
    assert counter.frame_count == 2


def test_attributes_are_never_stale(device):
    block, x = Block().to(device), torch.randn(2, 3, 8, device=device)
    made, _ = compiled(block)
    for change in (
        lambda: None,
        lambda: block.norm.data.mul_(2),
        lambda: setattr(block, "norm", torch.nn.Parameter(torch.randn(8, device=device))),
        lambda: setattr(block, "eps", 3.0),
        lambda: setattr(block, "eps", 4.0),
        lambda: setattr(block, "up", torch.nn.Linear(8, 8, device=device)),
        lambda: setattr(block, "inner", torch.sin),
    ):
        change()
        assert_same_training(made, block, x, wrt=block.parameters())


def test_globals_are_never_stale(device, monkeypatch):
    f = wf.jit(lambda x: (x + table) ** power)
    made, counter = compiled(lambda x: f(x) * 2)
    x = torch.randn(4, device=device, dtype=torch.float64)
    for exponent in 1, 2, 3:
        monkeypatch.setitem(globals(), "table", torch.randn_like(x, requires_grad=True))
        for value in exponent, exponent + 1:
            monkeypatch.setitem(globals(), "power", value)
            for _ in range(2):
                table.data += 1
                assert_same_training(made, lambda x: (x + table) ** power * 2, x, wrt=[table])
    assert counter.frame_count == 6


def test_what_the_compiled_code_changes_is_seen(device, monkeypatch):
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.zeros(4, device=device))

        @wf.jit
        def read(self, x):
            return x * self.total + self.last + table

        def forward(self, x):
            self.last = x.sin()
            before = self.read(x)
            self.total.add_(x)
            table.mul_(-1)
            return before, self.read(x)

    results, x = [], torch.randn(4, device=device)
    for module in Stateful(), compiled(Stateful())[0]:
        monkeypatch.setitem(globals(), "table", torch.ones(4, device=device))
        results.append([module(x), module(2 * x)])
    assert_close(*results)

    f = wf.jit(lambda x: x**power)

    def rebinds(x):
        global power
        power = 3
        return f(x)

    monkeypatch.setitem(globals(), "power", 1)
    with pytest.raises(Unsupported, match="changes power"):
        compiled(rebinds)[0](x)
    assert_close(compiled(rebinds, fullgraph=False)[0](x), x**3)


def test_an_object_keeps_its_identity_and_a_trace_its_side_effects(device, monkeypatch):
    class Mode:
        pass

    monkeypatch.setitem(globals(), "table", Mode())
    monkeypatch.setitem(globals(), "power", [])

    @wf.jit
    def f(x, mode):
        power.append(None)
        return x + 1 if mode is table else x

    made, counter = compiled(lambda x, mode: f(f(x, None)[None], mode)[0], dynamic=True)
    for rows in 2, 3, 4:
        x = torch.zeros(rows, device=device)
        assert_close(made(x, table), x + 1)
    assert counter.frame_count == 1
    assert_close(made(x, Mode()), x)


def test_autocast(device):
    x, w = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))

    def inside(x):
        with torch.autocast(device, torch.bfloat16):
            return wf.nn.linear(x, w)

    assert_same_training(compiled(inside)[0], inside, x, wrt=[x, w])
    made, _ = compiled(lambda x: wf.nn.linear(x, w))
    assert made(x).dtype == torch.float32
    with torch.autocast(device, torch.bfloat16):
        assert_close(made(x), inside(x))
    assert made(x).dtype == torch.float32


def test_each_size_is_traced_in_the_grad_mode_of_its_call():
    f = wf.jit(lambda x: x + torch.is_grad_enabled())

    def model(x):
        with torch.no_grad():
            without = f(x)
        return without, f(x)

    made, _ = compiled(model, dynamic=True)
    for rows in 2, 4, 7:
        x = torch.zeros(rows, requires_grad=True)
        assert_close(made(x), (x, x + 1))


class Calls(TorchDispatchMode):
    """Records Warpfuse's operators, and the options that each gives its program."""

    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "warpfuse":
            options = operators.sites[args[-1]].options
            self.seen.append((operator.name(), *(name for name in options if options[name])))
        return operator(*args, **(kwargs or {}))


def test_options_hold_for_both_passes_and_each_pass_runs_once(device):
    def model(x):
        with wf.options(portable=True):
            x = wf.nn.softmax(x @ x)
        return wf.exp(x).sum()

    made, x = compiled(model)[0], torch.randn(4, 4, device=device, requires_grad=True)
    for outer in (), ("deterministic",), ():
        with Calls() as calls:
            with wf.options(deterministic=bool(outer)):
                loss = made(x)
            loss.backward()
        assert calls.seen == [
            ("warpfuse::call", *outer, "portable"),
            ("warpfuse::call", *outer),
            ("warpfuse::call_backward", *outer),
            ("warpfuse::call_backward", *outer, "portable"),
        ]


def test_random_numbers_come_from_torchs_generator(device):
    def layer(x):
        return wf.nn.dropout(x * x, 0.5) * x

    x = torch.ones(4096, device=device, requires_grad=True)
    made, _ = compiled(lambda x: torch.stack([layer(x), layer(x)]))
    assert_same_training(made, lambda x: torch.stack([layer(x), layer(x)]), x, wrt=[x])
    first, second = made(x), made(x)
    assert not torch.equal(first, second)
    assert not torch.equal(*first)

    result = compiled(lambda x: checkpoint(layer, x, use_reentrant=False))[0](x)
    assert 0.45 < (result == 0).float().mean() < 0.55
    assert_close(torch.autograd.grad(result.sum(), x)[0], 3 * result)


def test_out(device):
    @wf.jit
    def store(cache, slots, rows):
        cache[slots] = rows
        return wf.sum(cache), cache

    def model(cache, slots, rows):
        before = cache.sum()
        total, same = store(cache, slots, rows, out=(None, cache))
        return before, total, same

    cache, slots = torch.zeros(5, 2, device=device), torch.tensor([1, 3], device=device)
    made, _ = compiled(model)
    before, total, same = made(cache, slots, torch.ones(2, 2, device=device))
    assert (before, total, cache[:, 0].tolist()) == (0, 4, [0, 1, 0, 1, 0])
    assert same is cache

    exp, _ = compiled(lambda x, out: wf.exp(x, out=out), fullgraph=False)
    with pytest.raises(wf.Error):
        exp(cache[0], cache)
    with pytest.raises(wf.Error, match="need gradients"):
        exp(torch.ones(5, 2, device=device, requires_grad=True), cache)
    assert cache.sum() == 4


def test_gradient_transforms_and_a_function_jitted_in_place(device):
    rounded = wf.custom_vjp(lambda x: wf.round(x))
    rounded.defvjp(lambda x: (wf.round(x), x), lambda x, g: (g * x,))
    slope = wf.grad(lambda x: wf.sum(wf.sin(x)))

    def model(x):
        y = x.cos()
        return rounded(x) + slope(x) + wf.jit(lambda x: x * y)(x)

    x = torch.randn(6, device=device, requires_grad=True)
    assert_same_training(compiled(model)[0], model, x, wrt=[x])


def test_an_output_that_goes_unused_gives_no_gradient(device):
    both = wf.jit(lambda x, y: (wf.sin(x), wf.log(y), wf.argmax(x)))
    x, y = (torch.zeros(3, device=device, requires_grad=True) for _ in range(2))
    compiled(lambda x, y: both(x, y)[0].sum())[0](x, y).backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([1, 1, 1], [0, 0, 0])


def test_a_call_that_cannot_join_the_graph_runs_outside_it():
    offsets = np.ones(3, np.float32)
    f = wf.jit(lambda x: x + offsets)
    x = torch.randn(3)
    with pytest.raises(Unsupported, match="ndarray"):
        compiled(lambda x: f(x.sin()) * 2)[0](x)
    assert_close(compiled(lambda x: f(x.sin()) * 2, fullgraph=False)[0](x), (x.sin() + 1) * 2)

    made, _ = compiled(lambda x, y: wf.add(x.sin(), y), fullgraph=False, dynamic=True)
    assert_close(made(x, x), x.sin() + x)
    with pytest.raises(wf.Error, match="broadcast"):
        made(x, torch.ones(4))


def test_values_that_only_other_code_names_are_fresh():
    @dataclasses.dataclass
    class Settings:
        level: int = 1

        def __len__(self):
            return self.level

    class Doubles(torch.nn.Module):
        def forward(self, x):
            return x * 2

    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 2.0)
    settings, layer, x = Settings(), Doubles(), torch.ones(3)
    reads = [len, lambda s: sum(dataclasses.astuple(s)), lambda s: scheduler.get_last_lr()[0]]
    for read in reads:
        jitted = wf.jit(lambda x, given, read=read: x * read(given))
        function, _ = compiled(lambda x, jitted=jitted: jitted(x, settings))
        for settings.level in (2, 3):
            optimizer.step()
            scheduler.step()
            assert_close(function(x), x * read(settings))
        torch.compiler.reset()
    jitted = wf.jit(lambda x: layer(x))
    function, _ = compiled(lambda x: jitted(x))
    assert_close(function(x), x * 2)
    with layer.register_forward_hook(lambda module, given, y: y * 3):
        assert_close(function(x), x * 6)
    assert_close(function(x), x * 2)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_modules_that_share_a_graph_keep_their_own_hooks(order):
    class Double(torch.nn.Module):
        def forward(self, x):
            return x * 2

    layers, x = [Double() for _ in range(4)], torch.ones(3)
    layers[1].register_forward_hook(lambda module, given, y: y + 1)
    layers[2].register_forward_pre_hook(lambda module, given: given[0] * 5)
    apply = wf.jit(lambda layer, x: layer(x))
    function, counter = compiled(lambda layer, x: apply(layer, x))
    for i in *order, 3:
        assert_close(function(layers[i], x), layers[i](x))
    assert counter.frame_count == 3
    layers[3].register_forward_hook(lambda module, given, y: -y)
    assert_close(function(layers[3], x), -2 * x)


@pytest.mark.parametrize(
    "way", ["AttributeError", "match", "new in vars", "equal namespaces", "a namespace's repr"]
)
def test_objects_that_share_a_graph_keep_what_no_code_names(way):
    make, read, change = READINGS[way]
    first, second, x = make(), make(), torch.ones(3)
    scale = wf.jit(lambda holder, x: x * read(holder))
    function, counter = compiled(lambda holder, x: scale(holder, x))
    assert_close([function(first, x), function(second, x)], [x * 2, x * 2])
    assert counter.frame_count == 1
    change(second)
    assert_close([function(first, x), function(second, x)], [x * 2, x * 3])
