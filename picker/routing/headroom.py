"""Keeps pods light for higher priorities while the pool is overloaded.

A pod cannot reorder its work, and is late long before it is full, so going first in the queue is not enough.
Times are in the pods' own empty steps, so that the limits hold on slow hardware too.
"""

import math
from collections.abc import Sequence

from picker.load.ledger import Lease
from picker.pool.endpoint import Endpoint
from picker.routing import saturation
from picker.routing.misses import TPOT_TARGET_SECONDS

TOKEN_TARGET_STEPS = 6.0  # on hardware too slow for the default target

# Overload: arrivals are this far ahead of what the pods can sustain.
SUSTAINED_SHARE = 0.85  # of a pod's time; the rest goes to the fixed cost of its steps
EXCESS_STEPS = 200.0
MOST_STEPS_OF_ONE_REQUEST = 270.0  # one huge prompt ties up one pod, not the pool
MOST_EXCESS_SECONDS = 10.0
# Or, since reply lengths are a guess: the mean pod is this near to being full, or to stepping too slowly.
CROWDED_SHARE = 0.65

# What lower priorities may fill.
PREFILL_STEPS = 15.0
MEMORY_SHARE = 0.7
PACE_SHARE = 0.48  # of the target for a token; the rest is for the prompts that will stall it
MOST_STALL_STEPS = 300.0  # a longer prompt counts as this, or it would never get a pod

# After an overload the limits widen, by their own size in this time, so that the queue leaves gradually.
WIDENING_SECONDS = 5.0
LIFTED_AFTER_SECONDS = 15.0
PRIORITY_MEMORY_SECONDS = 10.0


class Headroom:
    """It costs throughput, so it is kept only under overload, and only for a priority that is in use."""

    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}  # few: priorities come from the operator
        self._excess_seconds = self._noted_at = 0.0
        self._overloaded_until = -math.inf

    def note_arrival(
        self, priority: int, work_seconds: float, endpoints: Sequence[Endpoint], queued: int, now: float
    ) -> None:
        """Counts work as it arrives: the pods' load cannot tell, as headroom itself keeps that low."""
        self._seen_at[priority] = now
        if not endpoints:
            return
        step = endpoints[0].speed.pool_costs.step
        left = max(0.0, self._excess_seconds - SUSTAINED_SHARE * (now - self._noted_at))
        added = min(work_seconds, MOST_STEPS_OF_ONE_REQUEST * step) / len(endpoints)
        limit = EXCESS_STEPS * step
        self._excess_seconds, self._noted_at = min(left + added, max(MOST_EXCESS_SECONDS, 2 * limit)), now
        if self._excess_seconds >= limit or (len(self._seen_at) > 1 and _is_crowded(endpoints)):
            self._overloaded_until = now + self._excess_seconds
        elif not queued and now > self._overloaded_until:
            self._overloaded_until = -math.inf

    def applies_to(self, priority: int, now: float) -> bool:
        if now - self._overloaded_until >= LIFTED_AFTER_SECONDS:
            return False
        since = now - PRIORITY_MEMORY_SECONDS
        return any(other > priority and at > since for other, at in self._seen_at.items())

    def prefill_allowance(self, priority: int, endpoint: Endpoint, now: float) -> float:
        """Seconds of prefill that the pod can take at this priority and still serve higher ones on time."""
        if not endpoint.report.kv_capacity_tokens:
            return math.inf
        step = endpoint.speed.costs.step
        width = 1 + max(0.0, now - self._overloaded_until) / WIDENING_SECONDS
        backlog = saturation.prefill_seconds(endpoint)
        pace = PACE_SHARE * _token_target(endpoint) * width
        if (
            backlog >= PREFILL_STEPS * step * width
            or _step_seconds(endpoint) >= pace
            or saturation.memory_share(endpoint) >= MEMORY_SHARE * width
        ):
            return 0.0
        higher = (lease for lease in endpoint.ledger.leases if lease.demand.hints.priority > priority)
        in_hand = min((_seconds_in_hand(lease, pace, now) for lease in higher), default=math.inf)
        return math.inf if in_hand >= MOST_STALL_STEPS * step else max(0.0, in_hand - backlog)


def _seconds_in_hand(lease: Lease, default_pace: float, now: float) -> float:
    """How long a new prompt may stall this reply before it falls behind its pace."""
    if not lease.generated_tokens:
        return 0.0
    pace = lease.demand.targets.tpot or default_pace
    return pace * lease.generated_tokens / lease.sequences - (now - lease.decoding_since)


def _is_crowded(endpoints: Sequence[Endpoint]) -> bool:
    return sum(map(_strain, endpoints)) > CROWDED_SHARE * len(endpoints)


def _strain(endpoint: Endpoint) -> float:
    if not saturation.has_room(endpoint):
        return 1.0
    return min(1.0, _step_seconds(endpoint) / _token_target(endpoint))


def _token_target(endpoint: Endpoint) -> float:
    return max(TPOT_TARGET_SECONDS, TOKEN_TARGET_STEPS * endpoint.speed.costs.step)


def _step_seconds(endpoint: Endpoint) -> float:
    return endpoint.speed.costs.step_seconds(endpoint.ledger.sequences, endpoint.ledger.context_tokens)
