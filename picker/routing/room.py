"""Which of a request's endpoints can take more now."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

from picker.latency.costs import attention_of
from picker.load.demand import Demand
from picker.pool.endpoint import Endpoint
from picker.routing import eligibility, roles, saturation
from picker.routing.cached import cached_tokens_on
from picker.routing.headroom import Headroom
from picker.routing.policy import Permit

# A config's saturation detector: whether a pod has room.
Detector = Callable[[Endpoint], bool]


class Room:
    """At one moment, for one request and for any other of its lane."""

    def __init__(
        self,
        demand: Demand,
        endpoints: list[Endpoint],
        permits: Iterable[Permit],
        detector: Detector | None,
        headroom: Headroom,
        now: float,
    ) -> None:
        self.endpoints = endpoints
        self.permitted = roles.decoders(endpoints)
        for permit in permits:
            self.permitted = [each for each in self.permitted if permit(demand, each)]
        self._priority, self._detector, self._now = demand.hints.priority, detector, now
        self._headroom = headroom if headroom.applies_to(self._priority, now) else None
        # A dead pod holds no load, and must not pass for room.
        self._takers = eligibility.healthy(self.permitted, now)

    @property
    def is_rationed(self) -> bool:
        return self._headroom is not None

    def is_full_for(self, demand: Demand) -> bool:
        """Not if no pod could ever take it: routing then says why."""
        if self._headroom:
            return bool(self._takers) and not self.pods_for(demand)
        return bool(self._takers) and not any(has_room(each, self._detector) for each in self._takers)

    def pods_for(self, demand: Demand, among: Iterable[Endpoint] | None = None) -> list[Endpoint]:
        """`among` are some of `open_pods`."""
        return [
            each
            for each in (self.open_pods if among is None else among)
            if self.open_pods[each] == math.inf or _prefill_seconds(demand, each) < self.open_pods[each]
        ]

    @cached_property
    def open_pods(self) -> dict[Endpoint, float]:
        """With the seconds of prefill that each may be given."""
        pods = [each for each in self._takers if has_room(each, self._detector)]
        if self._headroom is None:
            return dict.fromkeys(pods, math.inf)
        seconds = {each: self._headroom.prefill_allowance(self._priority, each, self._now) for each in pods}
        return {each: allowance for each, allowance in seconds.items() if allowance}

    def narrowed_to(self, pods: list[Endpoint]) -> list[Endpoint]:
        """Endpoints that it cannot decode on stay, as one of them may run its prompt."""
        closed = set(self.permitted).difference(pods)
        return [each for each in self.endpoints if each not in closed]


def has_room(endpoint: Endpoint, detector: Detector | None) -> bool:
    return saturation.has_room(endpoint) and (detector is None or detector(endpoint))


def _prefill_seconds(demand: Demand, endpoint: Endpoint) -> float:
    uncached = demand.prompt_tokens - cached_tokens_on(endpoint, demand)
    attention = attention_of(demand.prompt_tokens, uncached, demand.prompts)
    return endpoint.speed.costs.prefill_seconds(uncached, attention)
