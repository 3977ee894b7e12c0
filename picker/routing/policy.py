"""A policy: score the eligible candidates, pick the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from picker.load.demand import Demand
from picker.pool.endpoint import Endpoint


class Candidate(NamedTuple):
    endpoint: Endpoint
    cached_tokens: int  # of this request's prompt, by the prefix index


# Gives each candidate a value from 0 to 1, the best.
Scorer = Callable[[Demand, Sequence[Candidate]], Sequence[float]]


class Weighted(NamedTuple):
    scorer: Scorer
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class Policy:
    scorers: Sequence[Weighted]

    def pick(self, demand: Demand, candidates: Sequence[Candidate], random: Random) -> Candidate:
        totals = [0.0] * len(candidates)
        for scorer, weight in self.scorers:
            scores = scorer(demand, candidates)
            totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
        best = max(totals)
        return random.choice([each for each, total in zip(candidates, totals, strict=True) if total == best])
