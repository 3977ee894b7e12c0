"""The policies that --policy can name."""

from collections.abc import Callable

from picker.routing import scorers
from picker.routing.delay import least_delay
from picker.routing.policy import Policy, Weighted

DEFAULT_POLICY = "tokenway"

POLICIES: dict[str, Callable[[], Policy]] = {
    DEFAULT_POLICY: lambda: Policy([Weighted(least_delay)]),
    "weighted": lambda: Policy(
        [
            Weighted(scorers.prefix_cache, 3),
            Weighted(scorers.token_load, 2),
            Weighted(scorers.queue, 1),
            Weighted(scorers.kv_cache, 1),
            Weighted(scorers.lora_affinity, 3),
        ]
    ),
}
