"""Runs a function on several ranks: processes that meet over loopback.

On a GPU they all share the first one. NCCL allows that if each rank claims a host of its own.
"""

import contextlib
import datetime
import multiprocessing
import os
import tempfile
import traceback

import cloudpickle

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
# Its processes have imported PyTorch, but have not started CUDA or any thread.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp", "ranks"])


def serve(pipe, rank, size, device, folder, environment):
    os.environ.update(environment, **LOOPBACK, NCCL_HOSTID=f"rank{rank}")
    import torch
    from torch import distributed

    import warpfuse as wf

    torch.set_num_threads(1)
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=120),
    )
    group = wf.dist.Group(timeout=120)
    while job := pipe.recv():
        try:
            pipe.send((True, cloudpickle.loads(job)(group)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, size, device):
        self.size, self.device, self.pipes, self.processes = size, device, [], []
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(size):
            ours, theirs = PROCESSES.Pipe()
            arguments = theirs, rank, size, device, self.folder.name, dict(os.environ)
            self.processes.append(PROCESSES.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, job, answering=None):
        """What `job(group)` returns on each rank, or on those that are `answering`."""
        for pipe in self.pipes:
            pipe.send(cloudpickle.dumps(job))
        results = []
        for rank in answering or range(self.size):
            in_time = self.pipes[rank].poll(150)
            succeeded, result = self.pipes[rank].recv() if in_time else (False, "no answer")
            if not succeeded:
                self.kill()
                raise AssertionError(f"rank {rank}: {result}")
            results.append(result)
        return results

    def end(self):
        """The exit codes, after all have been told to return."""
        for pipe in self.pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for process in self.processes:
            process.join(20)
        codes = [process.exitcode for process in self.processes]
        self.kill()
        return codes

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
        self.folder.cleanup()
