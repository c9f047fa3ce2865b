"""Where in the user's model an FX node comes from."""

import re

from torch.fx import Node

FRAME = re.compile(r'^ *File "(.*)", line (\d+)', re.MULTILINE)
# Dynamo starts a path at a variable of the compiled frame: L['self'].layers.0.mlp.
ROOT = re.compile(r"^[LG]\['(\w+)'\]")


def origin_of(node: Node) -> tuple[str, str, int]:
    """The innermost module's path, file and line. A backward node has its forward node's."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next(reversed(modules.values()), [""])[0]
    # A module's own frame calls it `self`, and Dynamo's wrapper of a built-in one, `fn`.
    path = re.sub(r"^(self|fn)(\.|$)", "", ROOT.sub(r"\1", path))
    file, line = (FRAME.findall(node.meta.get("stack_trace") or "") or [("", 0)])[-1]
    return path, file, int(line)
