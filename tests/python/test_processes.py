"""Threads, forks, signals, exits, and processes that share a kernel cache."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import warpfuse as wf
from libraries import assert_close, assert_equal, get, normal, put

PRECOMPILE = """
    import warpfuse as wf
    wf.add.precompile(wf.spec(1024), wf.spec(1024), target="h100")
    print([wf.stats().compiles, wf.stats().disk_hits])
"""


def start(script, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return json.loads(output)


def test_importing_loads_no_cuda_and_no_array_library():
    loaded = start("""
        import json, sys, warpfuse
        files = open("/proc/self/maps").read()
        print(json.dumps(
            [name for name in ("libcuda.", "libnvrtc", "libcublas", "libtorch") if name in files]
            + [name for name in ("numpy", "torch", "jax", "cupy") if name in sys.modules]
        ))
    """)
    assert finish(loaded) == []


def test_import_then_fork_then_call(device):
    child = start(f"""
        import os, warpfuse as wf
        if os.fork() == 0:
            import {"numpy" if device == "cpu" else "cupy"} as xp
            print(wf.add(xp.ones(2), xp.ones(2)).tolist(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """)
    assert finish(child) == [2, 2]


def test_processes_share_a_cache_and_repair_it(tmp_path):
    def run(count):
        processes = [start(PRECOMPILE, WARPFUSE_CACHE_DIR=str(tmp_path)) for _ in range(count)]
        return [finish(process) for process in processes]

    assert all(counts in ([1, 0], [0, 1]) for counts in run(8))
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2]):
        entry.write_bytes(damaged)
        assert run(1) == [[1, 0]]
        assert run(1) == [[0, 1]]


def test_first_calls_from_new_threads_at_once(device):
    values = [normal(100, seed=seed) for seed in range(4)]
    arrays = [put(x, device) for x in values]
    in_trace = threading.Barrier(len(values), timeout=60)

    @wf.jit
    def f(x):
        in_trace.wait()
        return wf.maximum(x + x, x)

    with ThreadPoolExecutor(len(values)) as pool:
        results = list(pool.map(f, arrays))
    for x, result in zip(values, results, strict=True):
        assert_equal(result, (x + x).clip(min=x))


def test_other_threads_run_while_one_compiles(tmp_path):
    # With so long an interval, Python itself never takes the lock from a thread.
    script = """
        import json, sys, threading, warpfuse as wf
        sys.setswitchinterval(1000)
        compiler = threading.Thread(target=wf.exp.explain, args=[wf.spec(8)])
        compiler.start()
        print(json.dumps(compiler.is_alive()))
    """
    assert finish(start(script, WARPFUSE_CACHE_DIR=str(tmp_path)))


@pytest.mark.gpu
def test_a_warm_call_launches_once_and_compiles_nothing():
    x = put(normal(100), "cuda")
    wf.exp(x)
    before = wf.stats()
    wf.exp(x)
    after = wf.stats()
    assert (after.compiles, after.launches) == (before.compiles, before.launches + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("with_product", [False, True])
def test_a_loop_runs_while_another_thread_waits_for_the_gpu(with_product):
    import torch

    def step(u):
        return (u @ wf.eye(256) if with_product else wf.roll(u, 1, 0)) + 1

    loop = wf.jit(lambda u: wf.iterate(step, u, 400))
    x = torch.zeros(256, 256, device="cuda")
    done = threading.Event()

    def keep_waiting():
        while not done.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(keep_waiting)
        try:
            results = [loop(x) for _ in range(50)]
        finally:
            done.set()
        waiting.result()
    assert (torch.stack(results) == 400).all()


@pytest.mark.gpu
def test_a_replayed_step_keeps_its_clusters():
    @wf.jit
    def step(u):
        return u - wf.nn.softmax(u) * 100

    x = expected = put(normal(4, 100_000), "cuda")
    for _ in range(40):
        expected = step(expected)
    assert_close(wf.jit(lambda u: wf.iterate(step, u, 40))(x), get(expected), 1e-4)


def test_unseeded_numbers_differ_between_processes_and_forks():
    script = """
        import json, os, warpfuse as wf
        draw = lambda: wf.random.normal((2,)).tolist()

        def in_child():
            reader, writer = os.pipe()
            if os.fork() == 0:
                os.write(writer, json.dumps(draw()).encode())
                os._exit(0)
            return json.loads(os.read(reader, 100))

        unseeded = [draw(), in_child(), in_child(), draw()]
        wf.seed(5)
        print(json.dumps([unseeded, [in_child(), draw()]]))
    """
    runs = [start(script, WARPFUSE_ALSO_COMPILE="", OMP_NUM_THREADS="1") for _ in range(2)]
    (first, seeded), (second, seeded_again) = map(finish, runs)
    assert len({tuple(numbers) for numbers in first + second}) == 8
    assert seeded == seeded_again == [seeded[0]] * 2


def test_a_child_forked_during_a_compile_compiles_for_itself():
    script = """
        import json, os, signal, threading, time, warnings, warpfuse as wf
        warnings.simplefilter("ignore")
        compile_it = lambda: wf.nn.softmax.precompile(wf.spec((8, 999)), target="h100")
        threading.Thread(target=compile_it).start()
        while "libnvrtc" not in open("/proc/self/maps").read():
            time.sleep(0.001)
        if os.fork() == 0:
            signal.alarm(120)
            compile_it()
            wf.exp.precompile(wf.spec(8), target="h100")
            os._exit(0)
        print(os.wait()[1])
    """
    assert finish(start(script, WARPFUSE_CACHE_BYTES="0")) == 0


@pytest.mark.parametrize(
    "work",
    [
        "wf.jit(lambda x: wf.sum(x**n)).precompile(wf.spec(99), target='h100')",
        "wf.add(x, x)",
        "wf.jit(lambda x: [time.sleep(0.001) or x + 1 for _ in range(9999)])(x)",
        "wf.jit(lambda x: wf.iterate(wf.sin, x, 10**9))(x)",
    ],
    ids=["compiles", "calls", "traces", "evaluates"],
)
def test_the_process_ends_well_while_daemon_threads_work(work):
    script = f"""
        import itertools, threading, time, numpy as np, warpfuse as wf
        x = np.ones(4)

        def keep_working():
            for n in itertools.count(2):
                {work}

        for _ in range(2):
            threading.Thread(target=keep_working, daemon=True).start()
        time.sleep(0.3)
        print(1)
    """
    assert finish(start(script, WARPFUSE_CACHE_BYTES="0", WARPFUSE_ALSO_COMPILE=""))


def test_compiling_leaves_the_handlers_of_signals_as_they_were():
    script = """
        import ctypes, json, signal, warpfuse as wf

        def restarts_calls():
            action = (ctypes.c_uint32 * 38)()
            ctypes.CDLL(None).sigaction(signal.SIGINT, None, action)
            return bool(action[34] & 0x10000000)  # SA_RESTART, under which Ctrl-C ends no read

        signal.signal(signal.SIGINT, signal.default_int_handler)
        wf.exp.precompile(wf.spec(8), target="h100")
        print(json.dumps([wf.stats().compiles, restarts_calls()]))
    """
    assert finish(start(script, WARPFUSE_CACHE_BYTES="0")) == [1, False]


# Each would take many minutes, or is followed by a check that it was not finished.
LONG_WORK = {
    "loop": "wf.jit(lambda x: wf.iterate(wf.sin, x, 10**9))(np.ones(4))",
    "reduction": "wf.sum(np.broadcast_to(1.0, (4, 10**11)), axis=1)",
    "compile": "wf.attention.precompile(*[wf.spec((1, 1, 256, 64), 'float16')] * 3, target='h100')",
}


@pytest.mark.parametrize("work", LONG_WORK)
def test_ctrl_c_stops_long_work_and_the_next_call_runs(work):
    script = f"""
        import signal, numpy as np, warpfuse as wf
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            print(flush=True)
            {LONG_WORK[work]}
        except KeyboardInterrupt:
            print([wf.stats().compiles, *wf.add(np.ones(1), 1).tolist()])
    """
    process = start(script, WARPFUSE_CACHE_BYTES="0", WARPFUSE_ALSO_COMPILE="")
    process.stdout.readline()
    time.sleep(0.15)
    process.send_signal(signal.SIGINT)
    assert finish(process) == [0, 2]
