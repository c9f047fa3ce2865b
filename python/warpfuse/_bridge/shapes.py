"""The lengths of a call's results, as formulas of the lengths of its inputs.

Warpfuse traces concrete shapes, and torch.compile wants symbolic ones. So the formulas are fitted
to a few traces at other sizes. They are only a guess: a guard checks them against the real trace of
each new size, so a wrong one costs a recompilation, and never a wrong result.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

# A value for each symbol in the lengths.
Sizes = dict[Any, int]
# The lengths of the inputs, and those of the results.
Sample = tuple[Sequence[int], Sequence[int]]


class Formula(NamedTuple):
    """(scale * the sum or product of some input lengths + offset) // divisor, times others."""

    offset: int
    scale: int = 0
    divisor: int = 1
    places: tuple[int, ...] = ()
    adds: bool = False
    factors: tuple[int, ...] = ()

    def of(self, lengths: Sequence[Any]) -> Any:
        """The lengths are integers or SymInts."""
        chosen = [lengths[place] for place in self.places]
        term = sum(chosen) if self.adds else math.prod(chosen)
        factor = math.prod(lengths[place] for place in self.factors)
        return (self.scale * term + self.offset) // self.divisor * factor


def probe(sizes: Sizes, sample_at: Callable[[Sizes], Sample | None]) -> list[Sample]:
    """Samples with each symbol grown, and with all grown. `sample_at` gives None if it cannot."""
    samples = []

    def grows(factors: Sizes) -> bool:
        sample = sample_at({s: size * factors.get(s, 1) for s, size in sizes.items()})
        samples.append(sample)
        return sample is not None

    # An odd factor keeps a length's parity, and any factor keeps what divides it.
    groups = [[symbol] for symbol in sizes if grows({symbol: 3})]
    # The others may have to stay equal to one another, as the batch sizes of q, k and v do.
    tied = [symbol for symbol in sizes if [symbol] not in groups]
    for size in dict.fromkeys(sizes[symbol] for symbol in tied):
        equal = [symbol for symbol in tied if sizes[symbol] == size]
        if len(equal) > 1 and grows(dict.fromkeys(equal, 3)):
            groups.append(equal)
    if groups:
        grows({symbol: 5 + 2 * (i % 2) for i, group in enumerate(groups) for symbol in group})
    return [sample for sample in samples if sample is not None]


def candidates(inputs: list[Sequence[int]], results: Sequence[int]) -> Iterator[Formula]:
    """The simplest first. Each goes through the samples with the least and the greatest term."""
    histories = {history: place for place, history in enumerate(zip(*inputs, strict=True))}
    varying = [place for history, place in histories.items() if len(set(history)) > 1]
    choices = [(), *((place,) for place in varying)]
    for factors, count, adds in itertools.product(choices, (1, 2, 3), (False, True)):
        factor = Formula(1, factors=factors)
        rests = [
            n // max(factor.of(lengths), 1) for lengths, n in zip(inputs, results, strict=True)
        ]
        for places in itertools.combinations_with_replacement(varying, count):
            term = Formula(0, 1, 1, places, adds)
            points = sorted(zip(map(term.of, inputs), rests, strict=True))
            (low, at_low), (high, at_high) = points[0], points[-1]
            scale, divisor = Fraction(at_high - at_low, max(high - low, 1)).as_integer_ratio()
            yield Formula(at_low * divisor - scale * low, scale, divisor, places, adds, factors)


def fit_one(inputs: list[Sequence[int]], results: Sequence[int]) -> Formula:
    constant = Formula(results[0])
    formulas = itertools.chain([constant], candidates(inputs, results))
    return next((f for f in formulas if list(map(f.of, inputs)) == list(results)), constant)


def fit(samples: list[Sample]) -> list[Formula]:
    """A formula for each length of the results. All hold for the first sample."""
    inputs = [lengths for lengths, _ in samples]
    histories = zip(*(results for _, results in samples), strict=True)
    return [fit_one(inputs, history) for history in histories]
