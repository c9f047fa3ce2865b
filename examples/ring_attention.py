"""Attention over a sequence that several ranks share, with a mask on positions in the whole.

torchrun --nproc-per-node 2 examples/ring_attention.py
"""

import os
from typing import Any

import torch
from torch import distributed

import warpfuse as wf

LENGTH = 512


def same_document(documents: Any) -> wf.masks.Mask:
    return lambda b, h, i, j: (j <= i) & (documents[i] == documents[j])


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    group = wf.dist.Group()

    @wf.jit
    def attend(q: Any, k: Any, v: Any, documents: Any) -> Any:
        return wf.dist.ring_attention(q, k, v, group, mask=same_document(documents))

    # Every rank makes the whole sequence here, only to check its part.
    torch.manual_seed(0)
    whole = torch.randn(3, 1, 4, LENGTH, 64).to(device, torch.bfloat16)
    documents = torch.arange(LENGTH, device=device) // 200
    q, k, v = (wf.dist.shard(x, group, axis=2).requires_grad_() for x in whole)
    out = attend(q, k, v, documents)
    out.sum().backward()

    expected = wf.attention(whole[0], whole[1], whole[2], mask=same_document(documents))
    torch.testing.assert_close(out, wf.dist.shard(expected, group, axis=2), atol=0.02, rtol=0.02)
    print(f"rank {group.rank} of {group.size} matches one device")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
