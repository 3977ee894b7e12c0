"""The order in which waiting requests go: by priority, then by tenants' share of tokens, then by deadline."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from picker.errors import RejectedError
from picker.load.demand import Demand, Hints
from picker.payloads.request import Api
from picker.pool.endpoint import Endpoint
from picker.routing.dispatch import Dispatch
from picker.routing.queue_limits import Bound

MAX_IDLE_TENANTS = 1000  # of each priority

Decision = Dispatch | RejectedError


class Lane(NamedTuple):
    """Requests that the same pods may take. One that is blocked holds up no other."""

    model: str | None
    known_api: bool
    subset: frozenset[str] | None
    permitted: frozenset[Endpoint]  # by the config's filters, when it arrived; empty if it has none
    priority: int


@dataclass(slots=True, eq=False)
class Ticket:
    demand: Demand  # as of its arrival
    subset: frozenset[str] | None
    size_bytes: int
    on_decision: Callable[[Decision], None]
    permitted: frozenset[Endpoint] = frozenset()
    # These matter only if it waits.
    cold_on: frozenset[Endpoint] = frozenset()  # pods that lack much of what another has cached
    work_seconds: float = 0.0
    rank: tuple[float, int] = (0.0, 0)  # its deadline, then its place in the order of arrival

    @property
    def hints(self) -> Hints:
        return self.demand.hints

    @property
    def arrived_at(self) -> float:
        return self.demand.at

    @property
    def tokens(self) -> int:
        return self.demand.prompt_tokens + round(self.demand.expected_output_tokens)

    @property
    def lane(self) -> Lane:
        model, known_api = self.demand.model, self.demand.api is not Api.OTHER
        return Lane(model, known_api, self.subset, self.permitted, self.hints.priority)


@dataclass(slots=True, eq=False)
class Flow:
    """One tenant's requests of one priority."""

    priority: int
    tenant: str
    served: float  # tokens, on its band's clock
    tickets: dict[Ticket, None] = field(default_factory=dict)  # oldest first
    tokens: int = 0
    size_bytes: int = 0


@dataclass(slots=True)
class _Band:
    clock: float = 0.0  # a tenant that arrives starts here, so that being idle saves up nothing
    flows: dict[str, Flow] = field(default_factory=dict)
    debts: dict[str, float] = field(default_factory=dict)  # `served` of those that have nothing waiting
    requests: int = 0
    size_bytes: int = 0


_RANK = attrgetter("rank")


def _turn(head: tuple[Flow, Ticket]) -> tuple[int, float, tuple[float, int]]:
    flow, ticket = head
    return -flow.priority, flow.served, ticket.rank


class FairQueue:
    """Start-time fair queueing, with tokens for lengths."""

    def __init__(self) -> None:
        self.tickets: dict[Ticket, None] = {}  # oldest first
        self.lanes: dict[Lane, dict[Flow, list[Ticket]]] = {}  # each list by rank
        self._bands: dict[int, _Band] = {}

    @property
    def size_bytes(self) -> int:
        return sum(band.size_bytes for band in self._bands.values())

    @property
    def flows(self) -> list[Flow]:
        return [flow for band in self._bands.values() for flow in band.flows.values()]

    def add(self, ticket: Ticket) -> None:
        priority, tenant = ticket.hints.priority, ticket.hints.tenant
        band = self._bands.setdefault(priority, _Band())
        if (flow := band.flows.get(tenant)) is None:
            flow = band.flows[tenant] = Flow(priority, tenant, max(band.clock, band.debts.pop(tenant, 0)))
        self.tickets[ticket] = flow.tickets[ticket] = None
        bisect.insort(self.lanes.setdefault(ticket.lane, {}).setdefault(flow, []), ticket, key=_RANK)
        self._count(flow, ticket, 1)

    def remove(self, ticket: Ticket, *, served: bool = False) -> None:
        band = self._bands[ticket.hints.priority]
        flow, lane = band.flows[ticket.hints.tenant], self.lanes[ticket.lane]
        if served:
            # A flow that was blocked falls behind the clock, and must not make up for it in a burst.
            band.clock = max(band.clock, flow.served)
            flow.served = band.clock + ticket.tokens
        del self.tickets[ticket], flow.tickets[ticket]
        del lane[flow][bisect.bisect_left(lane[flow], ticket.rank, key=_RANK)]
        self._count(flow, ticket, -1)
        if not lane[flow]:
            del lane[flow]
        if not lane:
            del self.lanes[ticket.lane]
        if not flow.tickets:
            self._retire(band, flow)

    def heads(self) -> list[Ticket]:
        """The first of each lane, in the order in which they should go."""
        firsts = (
            min(((flow, each[0]) for flow, each in lane.items()), key=_turn) for lane in self.lanes.values()
        )
        return [ticket for _, ticket in sorted(firsts, key=_turn)]

    def alongside(self, ticket: Ticket) -> list[Ticket]:
        """Its tenant's requests in its lane, by deadline. Their order changes nobody's share."""
        return self.lanes[ticket.lane][self._bands[ticket.hints.priority].flows[ticket.hints.tenant]]

    def surplus(self, bound: Bound, priority: int | None = None) -> Ticket | None:
        """The one to refuse if the queue, or this priority's part of it, is past the bound.

        It is the newest request of the tenant that takes the most room, in the lowest priority.
        """
        bands = [band for each, band in sorted(self._bands.items()) if priority in (None, each)]
        by_bytes = sum(band.size_bytes for band in bands) > bound.max_bytes
        if not by_bytes and sum(band.requests for band in bands) <= bound.max_requests:
            return None

        def room_taken(flow: Flow) -> tuple[int, float]:
            newest = next(reversed(flow.tickets))
            return flow.size_bytes if by_bytes else len(flow.tickets), newest.rank[1]

        return next(reversed(max(bands[0].flows.values(), key=room_taken).tickets))

    def _count(self, flow: Flow, ticket: Ticket, sign: int) -> None:
        flow.tokens += sign * ticket.tokens
        flow.size_bytes += sign * ticket.size_bytes
        band = self._bands[flow.priority]
        band.requests += sign
        band.size_bytes += sign * ticket.size_bytes

    def _retire(self, band: _Band, flow: Flow) -> None:
        del band.flows[flow.tenant]
        if not band.flows:
            del self._bands[flow.priority]
        elif flow.served > band.clock:
            band.debts[flow.tenant] = flow.served
            if len(band.debts) > MAX_IDLE_TENANTS:
                del band.debts[next(iter(band.debts))]
