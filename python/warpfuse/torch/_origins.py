"""Where in the user's model an FX node comes from."""

import os
import re

import torch
from torch.fx import Node

FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# Dynamo starts a path at a variable of the compiled frame, as in L['self'].layers.0.mlp. The model
# is `self` in its own frame, `args[0]` in a decorator's, and `fn` in Dynamo's wrapper.
ROOT = re.compile(r"^L\['(self|fn|args)'\](\[0\])?(\.|$)|^[LG]\['(\w+)'\]")


def origin_of(node: Node) -> tuple[str, str, int]:
    """The innermost module's path, file and line. A backward node has its forward node's."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    # A module that is a library's global is no part of the model.
    paths = [path for path, _ in modules.values() if not path.startswith("G['__import_")]
    frames = FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [(file, line) for file, line in frames if not file.startswith(TORCH_FOLDER)]
    file, line = frames[-1] if frames else ("", 0)
    return ROOT.sub(r"\4", paths[-1]) if paths else "", file, int(line)
