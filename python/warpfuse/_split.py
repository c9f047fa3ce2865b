"""A traced function as a forward pass and a backward pass that runs later."""

from collections.abc import Sequence
from typing import Any

from . import _core


class Split:
    def __init__(self, program: _core.Program, wanted: list[bool]) -> None:
        self.halves = _core.SplitProgram(program, wanted)
        self.forward = self.halves.forward()
        self.saved = self.halves.saved
        self.constant_outputs = [
            i for i, flows in enumerate(self.halves.differentiable) if not flows
        ]
        self.input_count = len(wanted)
        # By which outputs have a cotangent.
        self.backwards: dict[tuple[bool, ...], tuple[_core.Program, list[int]]] = {}

    @staticmethod
    def of(program: _core.Program, wanted: list[bool]) -> "Split":
        """`wanted` says which inputs need gradients."""
        key = tuple(wanted)
        if key not in program.splits:
            program.splits[key] = Split(program, wanted)
        split: Split = program.splits[key]
        return split

    def run_forward(
        self, inputs: Sequence[Any], scalars: list[float]
    ) -> tuple[list[Any], list[Any]]:
        """The outputs, with those that are only kept, and what the backward pass takes."""
        outputs = self.forward(inputs, scalars)
        arrays = [*inputs, *outputs]
        return outputs, [arrays[place] for place in self.saved]

    def backward(self, given: tuple[bool, ...]) -> tuple[_core.Program, list[int]]:
        """For a cotangent of each output that is `given`. Also says which inputs it reaches."""
        if given not in self.backwards:
            self.backwards[given] = self.halves.backward(given)
        return self.backwards[given]

    def run_backward(
        self,
        saved: Sequence[Any],
        cotangents: Sequence[Any],
        scalars: list[Any],
        inline: bool = False,
    ) -> list[Any]:
        """A gradient for each input. Here and in `cotangents`, None stands for zeros.

        With `inline`, the arrays are Exprs of the trace in progress.
        """
        program, reached = self.backward(tuple(cotangent is not None for cotangent in cotangents))
        arrays = [*saved, *(cotangent for cotangent in cotangents if cotangent is not None)]
        run = program.inline if inline else program
        gradients = dict(zip(reached, run(arrays, scalars) if reached else (), strict=True))
        return [gradients.get(i) for i in range(self.input_count)]
