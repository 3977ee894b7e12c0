"""How much of a prompt an endpoint is expected to have cached."""

from picker.load.demand import Demand
from picker.pool.endpoint import Endpoint


def cached_tokens_on(endpoint: Endpoint, demand: Demand) -> int:
    matched = 0
    for chain in demand.chains:
        matched += endpoint.prefixes.matched_tokens(chain)
    # A pod always computes the last token, for its logits.
    return min(matched, demand.prompt_tokens - 1)
