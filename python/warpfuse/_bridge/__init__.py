"""Jitted calls as PyTorch sees them: a node of its autograd, or an operator in a compiled graph.

    autograd     outside torch.compile: a call as a torch.autograd.Function
    entries      what Dynamo reads in place of a call, of `jit` and of `options`
    translation  what runs as it does so: traces the function, adds the operator, and guards it
    values       Dynamo's variables as plain Python values
    operators    `warpfuse::call` and its backward pass, in torch.library
    shapes       the lengths of the results as formulas

This package imports `_jit`, whose `bridge()` imports `entries` in turn. That one import is lazy on
purpose: `import warpfuse` must not import PyTorch, and nothing tells us that a compilation starts.
So Dynamo itself runs the import, when it first reads a jitted call.

Only `translation` and `values` use Dynamo's private names. No public interface reads a closure that
the compiled code has made, or adds a guard. Where a release lacks a name, the call breaks the
graph.
"""
