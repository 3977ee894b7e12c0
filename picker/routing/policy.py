"""A policy: filter the eligible candidates, score those left, pick the best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple, Protocol

from picker.load.demand import Demand
from picker.pool.endpoint import Endpoint

DEFAULT_SCRAPE_INTERVAL_SECONDS = 0.2


class Candidate(NamedTuple):
    endpoint: Endpoint
    cached_tokens: int  # of this request's prompt, by the prefix index


# Returns at least one of its candidates.
Filter = Callable[[Demand, Sequence[Candidate]], Sequence[Candidate]]
# Gives each candidate a value from 0 to 1, the best.
Scorer = Callable[[Demand, Sequence[Candidate]], Sequence[float]]


class Weighted(NamedTuple):
    scorer: Scorer
    weight: float = 1.0


class Latency(NamedTuple):
    """Of a request that completed, in seconds from its pick. The first two are None unless it streamed."""

    ttft: float | None
    tpot: float | None
    total: float


class Observer(Protocol):
    """For parts of a policy that keep state. Each `picked` is followed by exactly one `ended`."""

    def picked(self, demand: Demand, candidate: Candidate) -> None:
        """Called before the booking, so the endpoint is as the scorers saw it."""

    def ended(self, demand: Demand, endpoint: Endpoint, latency: Latency | None) -> None:
        """`latency` is None if it failed, was aborted, expired, or moved to another endpoint."""


@dataclass(frozen=True, slots=True)
class Policy:
    scorers: Sequence[Weighted]
    filters: Sequence[Filter] = ()
    observers: Sequence[Observer] = ()
    scrape_interval_seconds: float = DEFAULT_SCRAPE_INTERVAL_SECONDS  # what it was designed for

    def pick(self, demand: Demand, candidates: Sequence[Candidate], random: Random) -> Candidate:
        for keep in self.filters:
            candidates = keep(demand, candidates)
        totals = [0.0] * len(candidates)
        for scorer, weight in self.scorers:
            scores = scorer(demand, candidates)
            totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
        best = max(totals)
        return random.choice([each for each, total in zip(candidates, totals, strict=True) if total == best])
