"""Holds requests while every pod that could take them is full, and releases them one booking at a time."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from picker.errors import RejectedError
from picker.faults import report_fault
from picker.load.demand import Hints
from picker.payloads.request import Api, RequestPayload
from picker.pool.endpoint import Endpoint
from picker.routing import eligibility, roles, saturation
from picker.routing.backlog import request_seconds
from picker.routing.fair_queue import Decision, FairQueue, Lane, Ticket
from picker.routing.router import Router

__all__ = ["Admission", "Decision", "QueueLimits", "Ticket"]

MAX_SUMMARY_ROWS = 50

# Told of each wait that ends: the request, the seconds, and the decision, or None if the client left.
WaitObserver = Callable[[Ticket, float, Decision | None], None]


@dataclass(frozen=True, slots=True)
class QueueLimits:
    max_requests: int = 5000
    max_bytes: int = 256 * 2**20
    timeout_seconds: float = 60.0
    empty_pool_seconds: float = 0.0
    has_room: Callable[[Endpoint], bool] | None = None  # a config's detector, which a pod must also pass


class Admission:
    """Synchronous, like the router. Call `pump` after any first token, finish or sweep."""

    def __init__(self, router: Router, limits: QueueLimits) -> None:
        self.router = router
        self.limits = limits  # may be replaced at any time
        self.queue = FairQueue()
        self.on_wait: WaitObserver | None = None
        self._arrivals = itertools.count()
        self._now = 0.0
        self._pool_empty_at = -math.inf
        self._closed = False
        self._contention = saturation.Contention()

    def submit(
        self,
        payload: RequestPayload,
        subset: Collection[str] | None,
        now: float,
        hints: Hints,
        *,
        size_bytes: int,
        on_decision: Callable[[Decision], None],
    ) -> Ticket:
        """Calls `on_decision` exactly once, unless the ticket is cancelled first; at once if it can."""
        hinted = None if subset is None else frozenset(subset)
        ticket = Ticket(payload, hinted, hints, now, size_bytes, on_decision)
        self._contention.note_arrival(hints.priority, self.router.pool.ready, len(self.queue.tickets), now)
        self.pump(now)  # whatever still waits after this has no use for the room that is left
        try:
            decision = self._decide_on_arrival(ticket, now)
        except RejectedError as error:
            decision = error.with_traceback(None)
        if decision is None:
            self._enqueue(ticket)
        else:
            on_decision(decision)
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Does nothing once the ticket is decided."""
        if ticket in self.queue.tickets:
            self.queue.remove(ticket)
            self._observe(ticket, None)

    def pump(self, now: float) -> None:
        self._now = now
        if not self.queue.tickets:
            return
        if not self.router.pool.ready:
            self._pool_empty_at = now
            self._expire(now - self.limits.empty_pool_seconds, "no_endpoints", "The pool stayed empty.")
            return
        # Time spent waiting for the first pod has its own limit.
        if (arrived_by := now - self.limits.timeout_seconds) >= self._pool_empty_at:
            self._expire(arrived_by, "queue_timeout", "No endpoint had room within the queue's time limit.")
        while self.queue.tickets and self._release_one(now):
            pass

    def close(self, now: float) -> None:
        """Answers all that wait. From now on, a request is routed at once or refused."""
        self._closed = True
        self.pump(now)
        self._expire(math.inf, "shutting_down", "The router is shutting down.")

    def summary(self) -> list[dict[str, Any]]:
        flows = sorted(self.queue.flows, key=lambda flow: (-flow.priority, -flow.tokens))
        return [
            {
                "priority": flow.priority,
                "tenant": flow.tenant,
                "requests": len(flow.tickets),
                "tokens": flow.tokens,
                "oldest_wait_seconds": round(max(0.0, self._now - next(iter(flow.tickets)).arrived_at), 3),
            }
            for flow in flows[:MAX_SUMMARY_ROWS]
        ]

    def _decide_on_arrival(self, ticket: Ticket, now: float) -> Decision | None:
        """None if it must wait."""
        bodyless = ticket.payload.api is Api.OTHER and not ticket.size_bytes  # such as a model list
        awaits_pool = self.limits.empty_pool_seconds and not self.router.pool.ready
        if bodyless or not (awaits_pool or self._is_full(ticket, now)):
            if not bodyless and self._contention.outranked(ticket.hints.priority, now):
                # Left to choose freely, the policy could pile it on a pod whose headroom is gone.
                endpoints = self.router.eligible(ticket.payload, ticket.subset)
                return self._route(ticket, self._open_to(ticket, endpoints, now), now)
            return self.router.route(ticket.payload, ticket.subset, now, ticket.hints)
        if ticket.hints.priority < 0 and not awaits_pool:
            return RejectedError(
                429, "saturated", "This low-priority request was shed: the pool is saturated."
            )
        if self._closed:
            return RejectedError(503, "shutting_down", "The router is shutting down.")
        # Otherwise it would push others out, only to be refused itself.
        return _queue_full() if ticket.size_bytes > self.limits.max_bytes else None

    def _enqueue(self, ticket: Ticket) -> None:
        demand, limits, queue = self.router.size_up(ticket.payload, ticket.hints), self.limits, self.queue
        ticket.tokens = demand.prompt_tokens + round(demand.expected_output_tokens)
        ticket.work_seconds = request_seconds(demand, self.router.pool.ready)
        # With no target, the time limit is the deadline, so that requests with one cannot starve it.
        patience = min(ticket.hints.targets.ttft or math.inf, limits.timeout_seconds)
        ticket.rank = (ticket.arrived_at + patience, next(self._arrivals))
        queue.add(ticket)
        while (by_bytes := queue.size_bytes > limits.max_bytes) or len(queue.tickets) > limits.max_requests:
            self._refuse(queue.most_expendable(by_bytes=by_bytes), _queue_full())

    def _release_one(self, now: float) -> bool:
        """Whether it decided any request."""
        if not any(map(self._has_room, self._takers(self.router.pool.ready, now))) and self._all_admit(now):
            return False
        usable: dict[Lane, list[Endpoint] | None] = {}
        for lane in self.queue.lanes:
            ticket = self.queue.any_of(lane)
            try:
                endpoints = self.router.eligible(ticket.payload, ticket.subset)
            except RejectedError as error:  # its pods have left, or the first to come serve another model
                self._refuse(ticket, error.with_traceback(None))
                return True
            if not self._takers(endpoints, now):
                usable[lane] = None  # routing says why
                continue
            among = self._open_to(ticket, endpoints, now)
            among = [each for each in among if saturation.takes_backlog(each, now)]
            if not set(among).isdisjoint(roles.decoders(endpoints)):
                usable[lane] = among
        if not usable:
            return False
        ticket = self.queue.first_of(usable)
        decision = self._route(ticket, usable[ticket.lane], now)
        self.queue.remove(ticket, served=not isinstance(decision, RejectedError))
        self._conclude(ticket, decision)
        return True

    def _route(self, ticket: Ticket, among: list[Endpoint] | None, now: float) -> Decision:
        hints = ticket.hints._replace(queued_seconds=max(0.0, now - ticket.arrived_at))
        try:
            return self.router.route(ticket.payload, ticket.subset, now, hints, among=among)
        except RejectedError as error:
            # The policy's filters may allow only pods that are full, which is no reason to refuse it.
            if among and error.code == "no_candidates":
                return self._route(ticket, None, now)
            return error.with_traceback(None)
        except Exception:
            report_fault("request")
            return RejectedError(500, "internal_error", "The router failed to route the request.")

    def _is_full(self, ticket: Ticket, now: float) -> bool:
        takers = self._takers(self.router.eligible(ticket.payload, ticket.subset), now)
        return bool(takers) and not any(self._with_room(ticket, takers, now))

    def _open_to(self, ticket: Ticket, endpoints: list[Endpoint], now: float) -> list[Endpoint]:
        """The decoders that have room for it and, if there are any, the prefill pods."""
        with_room = list(self._with_room(ticket, self._takers(endpoints, now), now))
        decoders = set(roles.decoders(endpoints))
        return with_room and [*with_room, *(each for each in endpoints if each not in decoders)]

    def _with_room(self, ticket: Ticket, takers: list[Endpoint], now: float) -> Iterator[Endpoint]:
        if self._contention.outranked(priority := ticket.hints.priority, now):
            takers = [each for each in takers if saturation.has_headroom(each, priority, now)]
        return filter(self._has_room, takers)

    def _takers(self, endpoints: list[Endpoint], now: float) -> list[Endpoint]:
        """A dead pod holds no load, and must not pass for room."""
        return eligibility.healthy(roles.decoders(endpoints), now)

    def _all_admit(self, now: float) -> bool:
        """If not, a lane may have only unhealthy pods, which are then tried."""
        return all(each.reachable and each.health.admits(now) for each in self.router.pool.ready)

    def _has_room(self, endpoint: Endpoint) -> bool:
        configured = self.limits.has_room
        return saturation.has_room(endpoint) and (configured is None or configured(endpoint))

    def _expire(self, arrived_by: float, code: str, message: str) -> None:
        while (oldest := next(iter(self.queue.tickets), None)) and oldest.arrived_at <= arrived_by:
            self._refuse(oldest, RejectedError(503, code, message))

    def _refuse(self, ticket: Ticket, error: RejectedError) -> None:
        self.queue.remove(ticket)
        self._conclude(ticket, error)

    def _conclude(self, ticket: Ticket, decision: Decision) -> None:
        self._observe(ticket, decision)
        ticket.on_decision(decision)

    def _observe(self, ticket: Ticket, decision: Decision | None) -> None:
        if self.on_wait:
            self.on_wait(ticket, max(0.0, self._now - ticket.arrived_at), decision)


def _queue_full() -> RejectedError:
    return RejectedError(429, "queue_full", "The pool is saturated and the router's queue is full.")
