"""Runs jobs side by side, each in a process of its own, and pauses the rest while one is timed.

A crash or an illegal address ends CUDA for a process, so no process outlives its job. The main
process must start no CUDA, since the others are its forks: they find everything imported.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

# Or a library that asks for a GPU while it is imported would start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

T = TypeVar("T")
PROCESSES = multiprocessing.get_context("fork")
CORES = len(os.sched_getaffinity(0))
Job = Callable[[], Any]
parent: "Connection[Any, Any] | None" = None  # in a job's process
paused_seconds = PROCESSES.RawValue("d")


class JobFailed(Exception):
    pass


def clock() -> float:
    """It stands still while a job is paused."""
    return time.perf_counter() - float(paused_seconds.value)


@contextlib.contextmanager
def turn(kind: str) -> Iterator[None]:
    if parent:
        parent.send(("wait", kind))
        parent.recv()
    try:
        yield
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if parent:
            parent.send(("leave", kind))


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Every other job is paused, so the GPU and the host's cores are this one's."""
    with turn("alone"):
        yield


@contextlib.contextmanager
def roomy() -> Iterator[None]:
    """For work that takes much of the GPU's memory, which only a few jobs do at once."""
    with turn("roomy"):
        yield
        torch.cuda.empty_cache()


def publish(result: Any) -> None:
    """What the job has so far, which stands if it fails later."""
    if parent:
        parent.send(("result", result))


def in_new_process(job: Callable[[], T]) -> T:
    """For a small result. The process takes its turns in its caller's name."""
    results = PROCESSES.SimpleQueue()
    process = PROCESSES.Process(target=lambda: results.put(job()))
    process.start()
    process.join()
    if process.exitcode != 0:
        raise JobFailed(f"the process ended with code {process.exitcode}")
    result: T = results.get()
    return result


def serve(job: Job, pipe: "Connection[Any, Any]", parents_end: "Connection[Any, Any]") -> None:
    global parent
    parent = pipe
    parents_end.close()  # so that this process ends if its parent is killed
    os.setpgrp()  # so that whatever it starts is paused and ended with it
    try:
        publish(job())
        pipe.send(("end", None))
    except Exception as error:
        traceback.print_exc()
        pipe.send(("end", f"{type(error).__name__}: {error}"))


@dataclass
class Outcome:
    number: int  # of the job
    result: Any = None
    failure: str | None = None
    seconds: float = 0
    seconds_alone: float = 0


class Child:
    def __init__(self, number: int, job: Job) -> None:
        self.outcome, self.start = Outcome(number), clock()
        self.pipe, theirs = PROCESSES.Pipe()
        sys.stdout.flush()
        self.process = PROCESSES.Process(target=serve, args=(job, theirs, self.pipe))
        self.process.start()
        theirs.close()

    def signal(self, number: int) -> None:
        assert self.process.pid
        with contextlib.suppress(ProcessLookupError):  # it has ended, or has no group yet
            os.killpg(self.process.pid, number)

    def receive(self) -> tuple[str, Any]:
        try:
            verb, value = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return "end", f"the process ended with code {self.process.exitcode}"
        if verb == "result":
            self.outcome.result = value
        return verb, value

    def grant(self) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports that
            self.pipe.send(None)

    def end(self, failure: str | None) -> Outcome:
        self.signal(signal.SIGKILL)
        self.process.kill()
        self.outcome.failure, self.outcome.seconds = failure, clock() - self.start
        return self.outcome


def time_alone(child: Child, others: list[Child], timeout: float) -> tuple[str, Any]:
    """Returns the message that ends its turn."""
    start = time.perf_counter()
    for other in others:
        other.signal(signal.SIGSTOP)
    child.grant()
    message: tuple[str, Any] = ("end", f"no result after {timeout:.0f} s alone")
    while child.pipe.poll(timeout):
        if (received := child.receive())[0] != "result":
            message = received
            break
    seconds = time.perf_counter() - start
    paused_seconds.value += seconds
    child.outcome.seconds_alone += seconds
    for other in others:
        other.signal(signal.SIGCONT)
    return message


def side_by_side(
    jobs: Sequence[Job],
    processes: int,
    rooms: int = 1,
    timeout: float = 300,
    timeout_alone: float = 120,
    limit: float = float("inf"),
) -> Iterator[Outcome]:
    """Yields each job's outcome as it ends. `timeout` is for a job, and `limit` for all of them."""
    deadline = time.perf_counter() + limit
    waiting, running = deque(enumerate(jobs)), list[Child]()
    in_line = list[Child]()  # for a room; the first few have one
    has_room, tried_twice = set[Child](), set[int]()
    try:
        while (waiting or running) and time.perf_counter() < deadline:
            while waiting and len(running) < processes:
                running.append(Child(*waiting.popleft()))
            wait([child.pipe for child in running], 1)
            for child in running.copy():
                verb, value = child.receive() if child.pipe.poll() else ("", None)
                if not verb and clock() - child.start > timeout:
                    verb, value = "end", f"no result after {timeout:.0f} s"
                if (verb, value) == ("wait", "alone"):
                    others = [other for other in running if other is not child]
                    verb, value = time_alone(child, others, timeout_alone)
                if (verb, value) == ("wait", "roomy"):
                    in_line.append(child)
                elif child in in_line and (verb == "end" or (verb, value) == ("leave", "roomy")):
                    in_line.remove(child)
                    has_room.discard(child)
                if verb == "end":
                    running.remove(child)
                    number = (outcome := child.end(value)).number
                    if "out of memory" in (value or "") and number not in tried_twice:
                        tried_twice.add(number)  # at the end, when fewer hold any
                        waiting.append((number, jobs[number]))
                    else:
                        yield outcome
            for child in set(in_line[:rooms]) - has_room:
                has_room.add(child)
                child.grant()
        while running:
            yield running.pop().end(f"cut off by the limit of {limit:.0f} s")
        for number, _ in waiting:
            yield Outcome(number, failure=f"not started within the limit of {limit:.0f} s")
    finally:
        for child in running:
            child.end(None)


def find_gpu(tiny: bool) -> tuple[str, int]:
    """Its name and its memory. Tiny rows may run on the CPU, which counts as having none."""

    def ask() -> tuple[str, int]:
        if not torch.cuda.is_available():
            return "CPU", 0
        properties = torch.cuda.get_device_properties()
        return properties.name, properties.total_memory

    hardware, memory = in_new_process(ask)
    if not memory and not tiny:
        sys.exit("The benchmark needs an NVIDIA GPU. To try it without one, pass --tiny.")
    return hardware, memory


def prepare_inductor() -> None:
    """Does once what each process would do before its first compile."""
    # The jobs fill the cores, so inductor needs no pool of its own.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import torch._inductor.compile_fx

    torch._inductor.config.compile_threads = 1
    torch._inductor.codecache.torch_key()
