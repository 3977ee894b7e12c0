"""Whether a pod can take more. It reads the ledger, so each booking counts before the next is judged."""

from collections.abc import Sequence
from itertools import takewhile

from picker.pool.endpoint import Endpoint

MAX_PREFILL_SECONDS = 2.0
MAX_WAITING = 8


def has_room(endpoint: Endpoint) -> bool:
    return _fullness(endpoint) < 1


def pool_saturation(endpoints: Sequence[Endpoint]) -> float:
    """1 or more when the mean pod is full, and 1 for an empty pool."""
    return sum(map(_fullness, endpoints)) / len(endpoints) if endpoints else 1.0


def _fullness(endpoint: Endpoint) -> float:
    ledger, report = endpoint.ledger, endpoint.report
    queue = 0.0
    if report.waiting:  # then whatever was sent since the scrape waits too
        unseen = takewhile(lambda lease: lease.started_at > endpoint.reported_at, reversed(ledger.leases))
        queue = (report.waiting + sum(lease.sequences for lease in unseen)) / MAX_WAITING
    if not report.kv_capacity_tokens:  # a pod that does not say its size is not judged on a guess
        return queue
    prefill = endpoint.speed.costs.prefill_seconds(ledger.prefill_tokens, ledger.prefill_attention)
    memory = (ledger.context_tokens + endpoint.outside.context_tokens) / report.kv_capacity_tokens
    return max(queue, prefill / MAX_PREFILL_SECONDS, memory)
