"""The default scorer: the seconds of delay that a pick adds, to the request and to everyone there."""

from collections.abc import Sequence
from typing import NamedTuple

from picker.latency.costs import attention_of
from picker.load.demand import Demand
from picker.routing.policy import Candidate
from picker.routing.scorers import adapter_readiness

# Recomputing a prefix also stores it twice, which pushes something else out of a cache.
RECOMPUTE_WEIGHT = 10.0
MEMORY_PRESSURE_FROM = 0.8
# Waiting for room is measured in steps, so that it scales with the hardware.
FULL_MEMORY_STEPS = 500.0
QUEUED_REQUEST_STEPS = 10.0
ADAPTER_SWAP_STEPS = 500.0


class Delay(NamedTuple):
    """Seconds, by cause."""

    backlog: float
    prefill: float
    decode: float
    pressure: float
    adapter: float


def added_delay(demand: Demand, candidate: Candidate) -> Delay:
    endpoint, cached_tokens = candidate
    ledger, outside, costs = endpoint.ledger, endpoint.outside, endpoint.speed.costs
    uncached_tokens = demand.prompt_tokens - cached_tokens
    own_prefill = costs.prefill_seconds(
        uncached_tokens, attention_of(demand.prompt_tokens, uncached_tokens, demand.prompts)
    )
    # Those still in prefill count as neighbours: they will be decoding when this request runs.
    neighbours = ledger.sequences + outside.running + outside.waiting
    context_tokens = ledger.context_tokens + outside.context_tokens
    suffered = costs.token * neighbours + costs.context * context_tokens
    caused = neighbours * (costs.token * demand.sequences + costs.context * demand.prompt_tokens)
    return Delay(
        # The size of an outsider's prompt is unknown; this request's is the guess at hand.
        backlog=costs.prefill_seconds(
            ledger.prefill_tokens + outside.waiting * demand.prompt_tokens, ledger.prefill_attention
        ),
        prefill=own_prefill * (RECOMPUTE_WEIGHT + neighbours),
        decode=(suffered + caused) * demand.expected_output_tokens / demand.sequences,
        pressure=costs.step * _pressure_steps(candidate, context_tokens, uncached_tokens),
        adapter=costs.step * ADAPTER_SWAP_STEPS * (1 - adapter_readiness(endpoint, demand.model)),
    )


def _pressure_steps(candidate: Candidate, context_tokens: int, uncached_tokens: int) -> float:
    endpoint = candidate.endpoint
    report, capacity = endpoint.report, endpoint.prefixes.capacity_tokens
    # The ledger counts a shared prefix once per request; the pod knows better but misses its queue.
    used = context_tokens
    if report.kv_usage is not None:
        used = min(used, int(report.kv_usage * capacity) + endpoint.ledger.prefill_tokens)
    excess = max(0.0, (used + uncached_tokens) / capacity - MEMORY_PRESSURE_FROM) / (1 - MEMORY_PRESSURE_FROM)
    return FULL_MEMORY_STEPS * excess**2 + QUEUED_REQUEST_STEPS * (report.waiting or 0)


def least_delay(demand: Demand, candidates: Sequence[Candidate]) -> list[float]:
    # The nanosecond keeps a free request (fully cached, on an idle pod) from dividing by zero.
    seconds = [sum(added_delay(demand, candidate)) + 1e-9 for candidate in candidates]
    least = min(seconds)
    return [least / each for each in seconds]
