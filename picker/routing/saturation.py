"""Whether a pod can take more. It reads the ledger, so each booking counts before the next is judged."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from picker.load.ledger import Lease
from picker.pool.endpoint import Endpoint

MAX_PREFILL_SECONDS = 2.0
MAX_WAITING = 8
UNSIZED_PACE_SECONDS = 0.5  # long enough for a scrape to show what the last releases did

# What lower priorities may fill. A pod cannot reorder its work, so the rest is all that a higher one gets.
# Times are in the pod's own empty steps, so that slow hardware still batches.
HEADROOM_PREFILL_STEPS = 30.0
HEADROOM_DECODE_STEPS = 2.5
HEADROOM_MEMORY = 0.7
PACE_STEPS = 4.0  # for each token of a reply without a target of its own
STALL_STEPS = 80.0  # what a typical prompt takes
PRIORITY_MEMORY_SECONDS = 10.0
CONTENDED_FROM = 0.5  # of the mean pod's fullness
CONTENTION_MEMORY_SECONDS = 15.0  # a lapse lets the whole queue in at once


class Contention:
    """Headroom costs throughput, so it is kept only on a crowded pool, and for a priority that is in use."""

    def __init__(self) -> None:
        self._seen_at: dict[int, float] = {}  # few: priorities come from the operator
        self._crowded_at = -math.inf

    def note_arrival(self, priority: int, endpoints: Sequence[Endpoint], queued: int, now: float) -> None:
        self._seen_at[priority] = now
        if len(self._seen_at) > 1 and _is_crowded(endpoints, queued):
            self._crowded_at = now

    def outranked(self, priority: int, now: float) -> bool:
        if now - self._crowded_at >= CONTENTION_MEMORY_SECONDS:
            return False
        since = now - PRIORITY_MEMORY_SECONDS
        return any(other > priority and at > since for other, at in self._seen_at.items())


def _is_crowded(endpoints: Sequence[Endpoint], queued: int) -> bool:
    # Headroom keeps the pods light, so then only a queue longer than they could absorb shows the overload.
    if queued > sum(endpoint.ledger.requests for endpoint in endpoints):
        return True
    # Capped, so that one huge prompt does not speak for the pool.
    return sum(min(1.0, _fullness(endpoint)) for endpoint in endpoints) > CONTENDED_FROM * len(endpoints)


def has_room(endpoint: Endpoint) -> bool:
    return _fullness(endpoint) < 1


def takes_backlog(endpoint: Endpoint, now: float) -> bool:
    """A new or silent pod never looks full, so it is given the queue a few requests at a time."""
    if endpoint.report.kv_capacity_tokens:
        return True
    newest = islice(reversed(endpoint.ledger.leases), MAX_WAITING)
    return sum(now - lease.started_at < UNSIZED_PACE_SECONDS for lease in newest) < MAX_WAITING


def has_headroom(endpoint: Endpoint, priority: int, now: float) -> bool:
    """Whether it is light enough to take more and still serve a higher priority on time."""
    if not endpoint.report.kv_capacity_tokens:
        return True
    ledger, costs = endpoint.ledger, endpoint.speed.costs
    return (
        _prefill_seconds(endpoint) < HEADROOM_PREFILL_STEPS * costs.step
        and costs.step_seconds(ledger.sequences, ledger.context_tokens) < HEADROOM_DECODE_STEPS * costs.step
        and _memory_share(endpoint) < HEADROOM_MEMORY
        and all(
            _can_bear_a_stall(lease, costs.step, now)
            for lease in ledger.leases
            if lease.demand.hints.priority > priority
        )
    )


def _can_bear_a_stall(lease: Lease, step: float, now: float) -> bool:
    """A new prompt stalls every reply on its pod, so each must be far enough ahead of its pace."""
    if not lease.generated_tokens:
        return False
    allowed = (lease.demand.targets.tpot or PACE_STEPS * step) * lease.generated_tokens / lease.sequences
    return now - lease.decoding_since + STALL_STEPS * step < allowed


def pool_saturation(endpoints: Sequence[Endpoint]) -> float:
    """1 or more when the mean pod is full, and 1 for an empty pool."""
    return sum(map(_fullness, endpoints)) / len(endpoints) if endpoints else 1.0


def _fullness(endpoint: Endpoint) -> float:
    report = endpoint.report
    queue = 0.0
    if report.waiting:  # then whatever was sent since the scrape waits too
        queue = (report.waiting + sum(lease.sequences for lease in _since_scrape(endpoint))) / MAX_WAITING
    if not report.kv_capacity_tokens:  # a pod that does not say its size is not judged on a guess
        return queue
    return max(queue, _prefill_seconds(endpoint) / MAX_PREFILL_SECONDS, _memory_share(endpoint))


def _since_scrape(endpoint: Endpoint) -> Iterator[Lease]:
    return takewhile(lambda lease: lease.started_at > endpoint.reported_at, reversed(endpoint.ledger.leases))


def _prefill_seconds(endpoint: Endpoint) -> float:
    ledger = endpoint.ledger
    return endpoint.speed.costs.prefill_seconds(ledger.prefill_tokens, ledger.prefill_attention)


def _memory_share(endpoint: Endpoint) -> float:
    ledger, capacity = endpoint.ledger, endpoint.prefixes.capacity_tokens
    booked = (ledger.context_tokens + endpoint.outside.context_tokens) / capacity
    if (usage := endpoint.report.kv_usage) is None:
        return booked
    # The ledger counts a shared prefix once per request; the pod knows better but misses what is on its way.
    started = sum(lease.uncached_tokens for lease in _since_scrape(endpoint) if lease.generated_tokens)
    return min(booked, usage + (ledger.prefill_tokens + started) / capacity)
