"""A value from outside the function is never stale: it is live, traces again, or raises."""

import array
import collections
import contextvars
import cProfile
import dataclasses
import enum
import functools
import gc
import importlib
import logging
import operator
import os
import pstats
import random
import sys
import threading
import types
import typing
import weakref

import numpy as np
import pytest

import warpfuse as wf
from libraries import assert_equal, each_library, put

X = np.arange(1, 7, dtype=np.float32)
factor = 2.0
weight = np.ones(6, np.float32)
trace_count = 0


def full(value):
    return np.full(6, value, np.float32)


def scaled(x):
    return x * factor


def weighted(x):
    return x * (1 + weight)


def test_rebinding_a_global_traces_again(monkeypatch):
    functions = [wf.jit(scaled), wf.jit(lambda x: scaled(x)), wf.jit(functools.partial(scaled))]
    functions.append(wf.jit(lambda x, inner=functions[0]: inner(x)))
    for value in (2.0, 3.0, full(4), 5):
        monkeypatch.setitem(globals(), "factor", value)
        for f in functions:
            assert_equal(f(X), X * value)
    monkeypatch.setitem(globals(), "scaled", lambda x: x * 7)
    assert_equal(functions[1](X), X * 7)


def test_rebinding_a_closure_variable_traces_again():
    f = wf.jit(lambda x: [x * gain for _ in range(1)])
    for value in (2.0, 3.0, full(4), full(5)):
        gain = value
        assert_equal(f(X)[0], X * value)


def test_a_captured_array_is_live_even_where_only_it_is_computed_on(monkeypatch):
    monkeypatch.setitem(globals(), "weight", full(1))
    direct, nested = wf.jit(weighted), wf.jit(lambda x: weighted(x) * weight[0])
    for value in (1, 2):
        weight[:] = value
        assert_equal(direct(X), X * (1 + value))
        assert_equal(nested(X), X * (1 + value) * value)


@each_library
def test_arrays_of_every_library_are_captured(library):
    gain = put(full(3), library)
    result = wf.jit(lambda: gain * gain)()
    assert type(result) is type(gain)
    assert_equal(result, full(9))


def test_a_captured_array_that_changes_shape_traces_again():
    gain = full(2)
    f = wf.jit(lambda: gain * gain)
    assert f().shape == (6,)
    gain.resize((2, 3), refcheck=False)
    assert f().shape == (2, 3)


def test_an_array_that_is_named_but_not_used_is_no_input():
    text = np.array(["unsupported"])
    assert_equal(wf.jit(lambda x, use: text if use else x + x)(X, False), X + X)


def test_items_and_attributes_are_watched():
    table = {"layers": [full(2)]}
    settings = types.SimpleNamespace(inner=types.SimpleNamespace(gain=1.0))
    module = types.ModuleType("settings")
    module.bias = full(0)

    @wf.jit
    def f(x):
        for layer in table["layers"]:
            x = x * layer
        return x * settings.inner.gain + -module.bias

    assert_equal(f(X), X * 2)
    table["layers"][0] = full(3)
    assert_equal(f(X), X * 3)
    table["layers"].append(full(2))
    assert_equal(f(X), X * 6)
    settings.inner.gain = 2.0
    assert_equal(f(X), X * 12)
    module.bias[:] = 1
    assert_equal(f(X), X * 12 - 1)


def test_attributes_of_functions_and_containers_are_watched():
    class Table(dict):
        pass

    table = Table()

    def f(x):
        return x * (f.gain * table.gain)

    jitted = wf.jit(f)
    for f.gain, table.gain in [(1.0, 2.0), (3.0, 2.0), (3.0, 4.0), (3.0, full(5))]:
        assert_equal(jitted(X), X * f.gain * table.gain)


class Layer:
    gain = 1.0

    def __init__(self, value):
        self.weight = full(value)
        self.traces = 0

    @property
    def scale(self):
        return self.weight * self.gain

    @wf.jit
    def __call__(self, x):
        self.traces += 1
        return x * self.scale


def test_a_method_follows_its_instance(monkeypatch):
    first, second = Layer(2), Layer(3)
    for _ in range(2):
        assert_equal(first(X), X * 2)
        assert_equal(second(X), X * 3)
    first.weight[:] = 4
    assert_equal(first(X), X * 4)
    assert first.traces == second.traces == 1
    first.weight = full(5)
    assert_equal(first(X), X * 5)
    monkeypatch.setattr(Layer, "gain", 2.0)
    assert_equal(first(X), X * 10)
    first.gain = 3.0
    assert_equal(first(X), X * 15)
    assert_equal(wf.jit(lambda x: first(x))(X), X * 15)
    assert len(first.__call__.explain(X).steps) == 1


def test_a_method_does_not_keep_its_instance_alive():
    layer = Layer(2)
    layer(X)
    references = weakref.ref(layer), weakref.ref(layer.weight)
    del layer
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("slots", [False, True])
def test_any_object_may_be_an_argument(slots):
    @dataclasses.dataclass(slots=slots)
    class Parameters:
        weight: np.ndarray

    parameters = Parameters(full(1))
    f = wf.jit(lambda x, given, combine: combine(x, 1 + given.weight))
    for value in (1, 2):
        parameters.weight[:] = value
        assert_equal(f(X, parameters, wf.multiply), X * (1 + value))
    parameters.weight = full(3)
    assert_equal(f(X, parameters, wf.multiply), X * 4)


def test_arrays_are_live_through_classes_too(monkeypatch):
    monkeypatch.setitem(globals(), "weight", full(1))
    subclasses = []

    class Base:
        table = full(1)

        def __init_subclass__(cls):
            subclasses.append(cls)

        def __call__(self, x):
            return x * weight

        def method(self, x):
            return x * weight * weight.max()

        @wf.jit
        def jitted(self, x):
            return x * self.table * self.table.max()

        @staticmethod
        def static(x):
            return x * weight * weight[0]

        @property
        def gain(self):
            return weight * weight[0]

    class Derived(Base):
        def __call__(self, x):
            return self.method(self.jitted(self.static(x))) * self.gain * weight[0]

    f = wf.jit(Derived())
    for value in (1, 2):
        weight[:] = Base.table[:] = value
        assert_equal(f(X), X * value**9)
    assert subclasses == [Derived]


def test_an_array_that_no_expr_can_replace_raises():
    gain = full(2)

    class Base:
        table = full(1)

        def method(self, x):
            return x * gain * gain.max()

    class Derived(Base):
        def method(self, x):
            return super().method(x)

    for stale in (lambda x: x * Base.table * Base.table.max(), Derived().method):
        with pytest.raises(wf.Error, match="stale copy"):
            wf.jit(stale)(X)


def test_the_methods_of_a_named_tuple_are_watched(monkeypatch):
    class Pair(typing.NamedTuple):
        x: np.ndarray

        def scaled(self):
            return self.x * factor

    f = wf.jit(lambda pair: pair.scaled())
    for value in (2.0, 3.0):
        monkeypatch.setitem(globals(), "factor", value)
        assert_equal(f(Pair(X)), X * value)


def test_tracing_runs_no_finalizer():
    finalized = []

    class Owner:
        def __del__(self):
            finalized.append(True)

    owner = Owner()
    owner.gain = full(2)
    assert_equal(wf.jit(lambda x: x * (1 + owner.gain))(X), X * 3)
    gc.collect()
    assert not finalized


def test_a_decorated_function_captures_arrays(monkeypatch):
    monkeypatch.setitem(globals(), "weight", full(1))
    inner = weighted
    f = wf.jit(functools.wraps(inner)(lambda x: inner(x)))
    for value in (1, 2):
        weight[:] = value
        assert_equal(f(X), X * (1 + value))


def test_a_value_that_the_function_sets_on_first_use_is_watched():
    settings = types.SimpleNamespace(gain=None)

    @wf.jit
    def f(x):
        if settings.gain is None:
            settings.gain = 2.0
        return x * settings.gain

    assert_equal(f(X), X * 2)
    settings.gain = 3.0
    assert_equal(f(X), X * 3)


def test_an_attribute_that_getattr_missed_is_watched():
    settings = types.SimpleNamespace()
    f = wf.jit(lambda x: x * getattr(settings, "gain", 2.0))
    assert_equal(f(X), X * 2)
    settings.gain = 3.0
    assert_equal(f(X), X * 3)


def test_an_array_that_another_thread_rebinds_during_the_trace_is_watched():
    gains = [full(2)]
    once = iter([threading.Thread(target=gains.__setitem__, args=(0, full(3)))])

    @wf.jit
    def f(x):
        for thread in once:
            thread.start()
            thread.join()
        return x * gains[0]

    f(X)
    assert_equal(f(X), X * 3)


def test_the_members_of_a_set_are_watched():
    features = {"double"}
    f = wf.jit(lambda x: x * (2 if "double" in features else 1))
    assert_equal(f(X), X * 2)
    features.symmetric_difference_update({"double", "other"})
    assert_equal(f(X), X)


def test_reloaded_code_traces_again():
    def helper(x):
        return x * 2

    f = wf.jit(lambda x: helper(x))
    assert_equal(f(X), X * 2)
    helper.__code__ = (lambda x: x * 3).__code__  # as IPython's autoreload does
    assert_equal(f(X), X * 3)


def test_a_function_that_is_an_argument_is_not_kept_alive():
    def double(x):
        return x * 2

    f, reference = wf.jit(lambda x, given: given(x)), weakref.ref(double)
    f(X, double)
    del double
    assert reference() is None


def test_a_torch_module_is_captured_with_its_parameters():
    import torch

    class Stack(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = torch.nn.ModuleList(torch.nn.RMSNorm(6) for _ in range(2))

        @wf.jit
        def forward(self, x):
            for norm in self.norms:
                x = x * (1 + norm.weight)
            return x

    model, x = Stack(), torch.from_numpy(X)
    with torch.no_grad():
        assert_equal(model(x), X * 4)
        model.norms[0].weight.fill_(2)
        assert_equal(model(x), X * 6)
        model.norms[1].weight = torch.nn.Parameter(torch.full((6,), 3.0))
        assert_equal(model(x), X * 12)
    model(x).sum().backward()
    assert_equal(model.norms[0].weight.grad, 4 * X.reshape(-1, 6).sum(0))


def test_what_the_function_changes_itself_does_not_trace_it_again(monkeypatch):
    monkeypatch.setitem(globals(), "trace_count", 0)
    count, log = 0, []

    @wf.jit
    def f(x, n):
        global trace_count
        nonlocal count
        trace_count += 1
        count += 1
        log.append(n)
        return x * weight

    for n in (1, 2, 1, 2):
        f(X, n)
    assert (trace_count, count, log) == (2, 2, [1, 2])


def test_the_state_of_other_packages_is_not_watched(monkeypatch):
    traces = []
    f = wf.jit(lambda x: (traces.append(pytest.approx(1)), x + x)[1])
    f(X)
    monkeypatch.setitem(pytest.approx.__globals__, "ApproxScalar", lambda *args, **kwargs: None)
    f(X)
    assert len(traces) == 1


def test_what_would_go_stale_or_be_lost_raises():
    gain = full(2)
    holder = types.SimpleNamespace(gain=gain)
    hidden = iter([gain])

    def assigns(x):
        gain[0] = 1
        return x

    def rebinds(x):
        holder.gain = holder.gain + x
        return x

    def rebinds_variable(x):
        nonlocal gain
        gain = gain + x
        return x

    for function, message in [
        (lambda x: x * np.ones(6, np.float32), "stale copy"),
        (lambda x: x * next(hidden), "stale copy"),
        (lambda x: x * float(gain[0]), "no value while tracing"),
        (lambda x: x * gain.sum().item(), "no value while tracing"),
        (assigns, "cannot assign to a captured array"),
        (rebinds, "return it instead"),
        (rebinds_variable, "return it instead"),
    ]:
        with pytest.raises(wf.Error, match=message):
            wf.jit(function)(X)
    assert holder.gain is gain
    assert_equal(gain, full(2))


class Gain:
    """Every way to read it leaves the attribute's name out of the reader's code."""

    def __init__(self, level=2):
        self.level = level

    def __len__(self):
        return self.level

    def __bool__(self):
        return self.level == 3

    def __float__(self):
        return float(self.level)

    def __matmul__(self, x):
        return x * self.level

    def __enter__(self):
        return self.level

    def __exit__(self, *details):
        pass

    def __contains__(self, n):
        return n == self.level

    def __format__(self, spec):
        return str(self.level)

    def __reversed__(self):
        yield self.level


@dataclasses.dataclass
class Settings:
    level: int = 2


@dataclasses.dataclass(slots=True)
class Slotted:
    level: int = 2


class Forwards:
    def __init__(self):
        self._level = 2

    def __getattr__(self, name):
        return vars(self)["_" + name]


class Local(threading.local):
    level = 2


NAME = "".join(["lev", "el"])


def setting(name=NAME):
    return lambda holder: setattr(holder, name, 3)


def item(key):
    return lambda holder: operator.setitem(holder, key, 3)


def or_two(holder):
    try:
        return holder.level
    except AttributeError:
        return 2


def or_two_on_any_error(holder):
    try:
        return holder.level
    except Exception:
        return 2


def entered(holder):
    with holder as found:
        return found


def matched(holder):
    match holder:
        case Settings(found):
            return found


def derived():
    return type("Derived", (type("Base", (), {NAME: 2}),), {})()


def nested():
    return types.SimpleNamespace(inner=Settings())


def cached():
    return functools.cache(lambda: Settings())


def weakly(kind):
    settings = Settings()
    return types.SimpleNamespace(weak=kind(settings), strong=settings)


def with_view(kind):
    table = {"level": 2}
    return types.SimpleNamespace(view=kind(table), table=table)


def with_default():
    return lambda level=2: level


# What makes an object, what reads 2 from it, and what makes that 3.
READINGS = {
    "len": (Gain, len, setting()),
    "bool": (Gain, lambda g: 3 if g else 2, setting()),
    "float": (Gain, float, setting()),
    "matmul": (Gain, lambda g: g @ 1, setting()),
    "with": (Gain, entered, setting()),
    "in": (Gain, lambda g: 3 if 3 in g else 2, setting()),
    "format": (Gain, lambda g: int(f"{g}"), setting()),
    "generator": (Gain, lambda g: next(reversed(g)), setting()),
    "vars": (Settings, lambda s: sum(vars(s).values()), setting()),
    "new in vars": (Settings, lambda s: len(vars(s)) + 1, setting("other")),
    "__dict__": (Settings, lambda s: s.__dict__[NAME], setting()),
    "asdict": (Settings, lambda s: sum(dataclasses.asdict(s).values()), setting()),
    "astuple of slots": (Slotted, lambda s: dataclasses.astuple(s)[0], setting()),
    "getattr": (Settings, lambda s: getattr(s, NAME), setting()),
    "getattr of a class": (lambda: type("C", (), {NAME: 2}), lambda c: getattr(c, NAME), setting()),
    "getattr of a path": (
        nested,
        lambda s: functools.reduce(getattr, f"{'INNER'.lower()} {NAME}".split(), s),
        lambda s: setting()(s.inner),
    ),
    "attrgetter": (Settings, operator.attrgetter(NAME), setting()),
    "str.format": (Settings, lambda s: int("{0.level}".format(s)), setting()),  # noqa: UP030, UP032
    "a number's attribute": (
        lambda: type("Odd", (int,), {NAME: 2})(),
        lambda s: s.level,
        setting(),
    ),
    "a function's attribute": (with_default, lambda f: getattr(f, "level", 2), setting()),
    "match": (Settings, matched, setting()),
    "equality": (Settings, lambda s: 2 if s == Settings() else 3, setting()),
    "equal namespaces": (
        lambda: types.SimpleNamespace(**{NAME: 2}),
        lambda s: 2 if s == types.SimpleNamespace(**{NAME: 2}) else 3,
        setting(),
    ),
    "a namespace's repr": (
        lambda: types.SimpleNamespace(inner=types.SimpleNamespace(**{NAME: 2})),
        lambda s: int(repr(s.inner)[-2]),
        lambda s: setting()(s.inner),
    ),
    "a namespace in a string": (
        lambda: types.SimpleNamespace(**{NAME: 2}),
        lambda s: int(f"{s}"[-2]),
        setting(),
    ),
    "getattr of either name": (Settings, lambda s: getattr(s, NAME or "other"), setting()),
    "__class__": (
        derived,
        lambda s: s.level,
        lambda s: setattr(s, "__class__", type("Other", (), {NAME: 3})),
    ),
    "a new __dict__": (Gain, lambda g: g.level, lambda g: setattr(g, "__dict__", {NAME: 3})),
    "Exception": (types.SimpleNamespace, or_two_on_any_error, setting()),
    "logger": (
        lambda: logging.Logger("some", logging.DEBUG),
        lambda log: 3 if log.getEffectiveLevel() > logging.DEBUG else 2,
        lambda log: log.setLevel(logging.INFO),
    ),
    "__getattr__": (Forwards, lambda s: s.level, setting("_level")),
    "AttributeError": (types.SimpleNamespace, or_two, setting()),
    "subclass": (derived, lambda s: s.level, lambda s: setting()(type(s))),
    "default": (with_default, lambda f: f(), lambda f: setattr(f, "__defaults__", (3,))),
    "deque": (lambda: collections.deque([2], 1), lambda d: d[-1], lambda d: d.append(3)),
    "ChainMap": (lambda: collections.ChainMap({}, {0: 2}), lambda m: m[0], item(0)),
    "UserDict": (lambda: collections.UserDict({0: 2}), lambda m: m[0], item(0)),
    "defaultdict": (lambda: collections.defaultdict(lambda: 2), lambda m: m[0], item(0)),
    "OrderedDict": (
        lambda: collections.OrderedDict.fromkeys([2, 3]),
        lambda m: next(iter(m)),
        lambda m: m.move_to_end(2),
    ),
    "order": (lambda: {2: 0, 3: 0}, lambda m: next(iter(m)), lambda m: m.update({2: m.pop(2)})),
    "set": (lambda: {Gain()}, lambda s: next(iter(s)).level, lambda s: setting()(*s)),
    "mappingproxy": (
        lambda: with_view(types.MappingProxyType),
        lambda s: s.view["level"],
        lambda s: item(NAME)(s.table),
    ),
    "built-in method": (
        lambda: with_view(lambda table: table.get),
        lambda s: s.view("level"),
        lambda s: item(NAME)(s.table),
    ),
    "local": (threading.local, lambda s: getattr(s, "level", 2), setting()),
    "local's class": (Local, lambda s: s.level, setting()),
    "ContextVar": (
        lambda: contextvars.ContextVar("", default=2),
        lambda v: v.get(),
        lambda v: v.set(3),
    ),
    "weakref": (
        lambda: weakly(weakref.ref),
        lambda s: s.weak().level,
        lambda s: setting()(s.strong),
    ),
    "proxy": (lambda: weakly(weakref.proxy), lambda s: s.weak.level, lambda s: setting()(s.strong)),
    "dead weakref": (
        lambda: weakly(weakref.ref),
        lambda s: 2 if s.weak() else 3,
        lambda s: delattr(s, "strong"),
    ),
    "cached object": (cached, lambda f: f().level, lambda f: setting()(f())),
    "enum": (
        lambda: enum.Enum("Mode", {"fast": [2]}),
        lambda m: m.fast.value[0],
        lambda m: item(0)(m.fast.value),
    ),
    "bytearray": (lambda: bytearray([2]), lambda b: b[0], item(0)),
    "array": (lambda: array.array("d", [2]), lambda b: b[0], item(0)),
    "record": (lambda: np.array([(2,)], [("a", "f4")])[0], lambda r: r["a"], item("a")),
    "array behind a cache": (
        lambda: functools.cache(lambda: np.full(1, 2)),
        lambda f: int(f()[0]),
        lambda f: item(0)(f()),
    ),
}


@pytest.mark.parametrize("way", READINGS)
def test_a_number_is_fresh_however_it_is_read(way):
    make, read, change = READINGS[way]
    holder, traces = make(), []
    f = wf.jit(lambda x: (traces.append(1), x * read(holder))[1])
    for expected in (2, 3):
        assert_equal(f(X), X * expected)
        f(X)
        settled = len(traces)
        assert_equal(f(X), X * expected)
        assert len(traces) == settled
        if expected == 2:
            change(holder)


def test_arrays_are_live_however_they_are_reached():
    gain, queue = Gain(full(2)), collections.deque([full(2)])
    for f in map(
        wf.jit,
        [lambda x: gain @ x, lambda x: x * getattr(gain, NAME).max(), lambda x: x * queue[0]],
    ):
        for value in (2, 3):
            gain.level[:] = queue[0][:] = value
            assert_equal(f(X), X * value)


def test_a_second_attempt_at_a_trace_starts_from_the_arguments():
    gain = Gain(full(2))

    def f(x):
        x += 1
        return gain @ x

    assert_equal(wf.jit(f)(X), (X + 1) * 2)


def test_what_is_too_large_to_check_raises():
    text, table = bytearray(1 << 20), functools.cache(lambda: np.zeros(1 << 20))
    for function, message in [
        (lambda x: x * text[0], "too many"),
        (lambda x: x * table()[0], "stale"),
    ]:
        with pytest.raises(wf.Error, match=message):
            wf.jit(function)(X)


def test_modules_and_the_environment_are_watched(monkeypatch):
    module = types.ModuleType("some_settings")
    monkeypatch.setitem(sys.modules, "some_settings", module)

    def imports():
        import some_settings

        return some_settings.level

    def imports_from():
        from some_settings import level

        return level

    for read in (
        imports,
        imports_from,
        lambda: importlib.import_module("some_settings").level,
        lambda: sys.modules["some_settings"].level,
        lambda: int(os.environ["SOME_LEVEL"]),
        lambda: int(os.getenv("SOME_LEVEL")),
        lambda: globals()["FACTOR".lower()],
        lambda: getattr(sys.modules[__name__], "FACTOR".lower()),
    ):
        f = wf.jit(lambda x, read=read: x * read())
        for module.level in (2, 3):
            monkeypatch.setenv("SOME_LEVEL", str(module.level))
            monkeypatch.setitem(globals(), "factor", module.level)
            assert_equal(f(X), X * module.level)


def test_each_thread_sees_its_own_local():
    local, results = Local(), []
    f = wf.jit(lambda x: x * local.level)
    local.level = 3
    assert_equal(f(X), X * 3)
    thread = threading.Thread(target=lambda: results.append(f(X)))
    thread.start()
    thread.join()
    assert_equal(results[0], X * 2)


def test_a_scheduler_is_watched():
    import torch

    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    f = wf.jit(lambda x: x * scheduler.get_last_lr()[0])
    for rate in (1, 0.5, 0.25):
        assert_equal(f(X), X * rate)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: lambda x: layer(x)])
def test_forward_hooks_are_watched(wrap):
    import torch

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.full((6,), 2.0))

        def forward(self, x):
            return x * self.gain

    layer, x, extra = Scale(), torch.from_numpy(X), torch.full((6,), 2.0)
    f = wf.jit(wrap(layer))
    for register, hook in [
        (layer.register_forward_hook, lambda module, given, y: y * (1 + extra)),
        (layer.register_forward_pre_hook, lambda module, given: given[0] * 3),
        (torch.nn.modules.module.register_module_forward_hook, lambda module, given, y: y * 3),
    ]:
        assert_equal(f(x), X * 2)
        with register(hook):
            assert_equal(f(x), X * 6)
        assert_equal(f(x), X * 2)


def test_the_modes_of_pytorch_are_watched(request):
    import torch

    for is_on, mode in [
        (lambda: not torch.is_grad_enabled(), torch.no_grad()),
        (torch.is_inference_mode_enabled, torch.inference_mode()),
        (lambda: torch.is_autocast_enabled("cpu"), torch.autocast("cpu")),
    ]:
        f = wf.jit(lambda x, is_on=is_on: x * (3 if is_on() else 2))
        assert_equal(f(X), X * 2)
        with mode:
            assert_equal(f(X), X * 3)
    f = wf.jit(lambda x: wf.astype(x, torch.get_default_dtype()))
    assert f(X).dtype == np.float32
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert f(X).dtype == np.float64


def test_what_no_code_reads_does_not_trace_again(caplog):
    import torch

    traces, logger = [], logging.getLogger(__name__)

    class Block(torch.nn.Module):
        def forward(self, x):
            return x * getattr(self, "gain", self.width // 2)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.activation = torch.nn.ModuleList([Block()]), "relu"
            self.blocks[0].width = 4

        @wf.jit
        def forward(self, x):
            traces.append(1)
            logger.warning("tracing")
            print("tracing")
            return getattr(wf.nn, self.activation)(self.blocks[0](x))

    model = Model()
    for step in range(3):
        model.step = model.blocks[0].step = step
        logger.warning("step")
        assert_equal(model(torch.from_numpy(X)), X * 2)
    assert len(traces) == 1


def test_code_that_does_not_run_does_not_trace_again():
    import torch

    traces = []

    class Model:
        def __init__(self):
            self.gain, self.steps = 2, 0

        def clone(self):  # no_grad calls a method of this name
            return self.steps

        @torch.no_grad()
        def forward(self, x):
            traces.append(random.gauss(0, 1))
            match self:
                case Model(gain=gain):
                    return x * gain

    model = Model()
    f = wf.jit(model.forward)
    for model.steps in range(3):
        random.gauss(0, 1)
        assert_equal(f(X), X * 2)
    assert len(traces) == 1


def test_a_cached_method_or_a_weak_reference_hides_no_array():
    class Grid:
        def __init__(self):
            self.cells = np.ones(1 << 16, np.float32)
            self.reference, self.proxy = weakref.ref(self), weakref.proxy(self)

        @functools.lru_cache  # noqa: B019
        def gain(self):
            return 2

        @wf.jit
        def total(self):
            return self.cells[0] * self.gain() + self.reference().cells[1] + self.proxy.cells[2]

    grid = Grid()
    grid.gain()
    for value in (1, 2):
        grid.cells[:] = value
        assert grid.total() == 4 * value


@pytest.mark.parametrize("kind", [Gain, types.SimpleNamespace])
def test_an_argument_that_refers_to_itself_is_not_kept_alive(kind):
    traces = []
    f = wf.jit(lambda x, given: (traces.append(1), x * given.child.parent.level)[1])
    holder = kind(level=full(2))
    holder.child = types.SimpleNamespace(parent=holder)
    for _ in range(2):
        assert_equal(f(X, holder), X * 2)
        gc.collect()
    assert len(traces) == 1
    reference = weakref.ref(holder.level)
    del holder
    gc.collect()
    assert reference() is None


def test_a_profiler_outlasts_a_trace():
    with cProfile.Profile() as profile:
        wf.jit(lambda x: x + x)(X)
        full(1)
    assert "full" in pstats.Stats(profile).get_stats_profile().func_profiles
