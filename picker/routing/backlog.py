"""Work that is yet to be done, in seconds of one pod's time."""

from collections.abc import Sequence

from picker.latency.costs import Costs, attention_of
from picker.load.demand import Demand
from picker.pool.endpoint import Endpoint


def request_seconds(demand: Demand, endpoints: Sequence[Endpoint]) -> float:
    """Of a request that has no pod yet, so none of it counts as cached."""
    costs = endpoints[0].speed.costs if endpoints else Costs()
    tokens = demand.prompt_tokens
    prefill = costs.prefill_seconds(tokens, attention_of(tokens, tokens, max(1, demand.prompts)))
    return prefill + _decode_seconds(costs, demand, 0)


def booked_seconds(endpoint: Endpoint) -> float:
    ledger, costs = endpoint.ledger, endpoint.speed.costs
    decode = sum(_decode_seconds(costs, lease.demand, lease.generated_tokens) for lease in ledger.leases)
    return costs.prefill_seconds(ledger.prefill_tokens, ledger.prefill_attention) + decode


def _decode_seconds(costs: Costs, demand: Demand, generated: int) -> float:
    """Only what it adds to each step: a step's fixed cost is paid however few requests share it."""
    left = max(demand.expected_output_tokens - generated, 1)
    context = (demand.prompt_tokens + generated + left / 2) / max(1, demand.sequences)
    return left * (costs.token + costs.context * context)
