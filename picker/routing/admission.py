"""Holds requests while every pod that could take them is full, and releases them one booking at a time."""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from picker.errors import RejectedError
from picker.faults import report_fault
from picker.load.demand import Demand, Hints
from picker.payloads.request import Api, RequestPayload
from picker.pool.endpoint import Endpoint
from picker.routing import eligibility, roles, saturation
from picker.routing.backlog import request_seconds
from picker.routing.cached import cached_tokens_on
from picker.routing.dispatch import Dispatch
from picker.routing.fair_queue import Decision, FairQueue, Ticket
from picker.routing.headroom import Headroom
from picker.routing.queue_limits import Bound, QueueLimits
from picker.routing.room import Room, has_room
from picker.routing.router import Router

MAX_SUMMARY_ROWS = 50
# Sending the first request to whichever pod frees would throw the caches away when they matter most.
# So one that is cached there may overtake it, if it is of the same tenant and due only a little later.
OVERTAKING_SECONDS = 3.0
MAX_OVERTAKERS = 256
NEGLIGIBLE_TOKENS = 256

# Told of each wait that ends: the request, the seconds, and the decision, or None if the client left.
WaitObserver = Callable[[Ticket, float, Decision | None], None]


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
        self._headroom = Headroom()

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
        ticket = Ticket(self.router.size_up(payload, now, hints), hinted, size_bytes, on_decision)
        self.pump(now)  # so that room goes first to those that wait, in any lane
        decision: Decision | None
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

    def _decide_on_arrival(self, ticket: Ticket, now: float) -> Dispatch | None:
        """None if it must wait. Raises RejectedError."""
        demand = ticket.demand
        if demand.api is Api.OTHER and not ticket.size_bytes:  # such as a model list, which is no work
            return self.router.book(demand, self.router.eligible(demand, ticket.subset))
        if self.router.pool.ready or not self.limits.empty_pool_seconds:
            endpoints = self.router.eligible(demand, ticket.subset)
            room = self._room(demand, endpoints, now)
            if self.router.policy.permits:
                ticket.permitted = frozenset(room.permitted)
            # Headroom may fit a short prompt and not the long one ahead of it, which must not starve.
            behind_others = room.is_rationed and ticket.lane in self.queue.lanes
            if not (behind_others or room.is_full_for(demand)):
                # Left to choose freely, the policy could pile it on a pod whose headroom is gone.
                among = room.narrowed_to(room.pods_for(demand)) if room.is_rationed else endpoints
                dispatch = self._book(demand, among, endpoints)
                self._note_arrival(ticket, dispatch.cached_tokens)
                return dispatch
            self._size_up_wait(ticket, room.permitted)
            if ticket.hints.priority < 0:
                cause = "This low-priority request was shed: the pool is saturated."
                raise RejectedError(429, "saturated", cause)
        else:
            self._size_up_wait(ticket, [])
        if self._closed:
            raise RejectedError(503, "shutting_down", "The router is shutting down.")
        if ticket.size_bytes > min(
            self.limits.max_bytes, self.limits.bands.of(ticket.hints.priority).max_bytes
        ):
            raise _queue_full()  # it would push others out, only to be refused itself
        return None

    def _size_up_wait(self, ticket: Ticket, permitted: list[Endpoint]) -> None:
        tokens = ticket.demand.prompt_tokens
        uncached = {each: tokens - cached_tokens_on(each, ticket.demand) for each in permitted}
        least = min(uncached.values(), default=tokens)
        ticket.cold_on = frozenset(
            each for each in permitted if uncached[each] > 2 * least + NEGLIGIBLE_TOKENS
        )
        self._note_arrival(ticket, tokens - least)

    def _note_arrival(self, ticket: Ticket, cached_tokens: int) -> None:
        ready, queued = self.router.pool.ready, len(self.queue.tickets)
        ticket.work_seconds = request_seconds(ticket.demand, cached_tokens, ready)
        self._headroom.note_arrival(ticket.hints.priority, ticket.work_seconds, ready, queued, self._now)

    def _enqueue(self, ticket: Ticket) -> None:
        limits, queue = self.limits, self.queue
        # With no target, the time limit is the deadline, so that requests with one cannot starve it.
        patience = min(ticket.hints.targets.ttft or math.inf, limits.timeout_seconds)
        ticket.rank = (ticket.arrived_at + patience, next(self._arrivals))
        queue.add(ticket)
        priority = ticket.hints.priority
        while surplus := queue.surplus(limits.bands.of(priority), priority):
            self._refuse(surplus, _queue_full())
        while surplus := queue.surplus(Bound(limits.max_requests, limits.max_bytes)):
            self._refuse(surplus, _queue_full())

    def _release_one(self, now: float) -> bool:
        """Whether it decided any request."""
        if self._is_closed_to_all(now):
            return False
        for first in self.queue.heads():
            try:
                room = self._room(first.demand, self.router.eligible(first.demand, first.subset), now)
            except RejectedError as error:  # its pods have left, or the first to come serve another model
                self._refuse(first, error.with_traceback(None))
                return True
            ticket, pods = self._match(first, room, now)
            if pods or not room.permitted:  # with none permitted, routing says why
                self._release(ticket, room.narrowed_to(pods), room.endpoints, now)
                return True
        return False

    def _is_closed_to_all(self, now: float) -> bool:
        """A short cut. It does not hold with an unhealthy pod, which a lane that has no other may try."""
        ready = self.router.pool.ready
        decoders = roles.decoders(ready)
        return (
            bool(decoders)
            and not any(has_room(each, self.limits.has_room) for each in eligibility.healthy(decoders, now))
            and all(each.reachable and each.health.admits(now) for each in ready)
        )

    def _match(self, first: Ticket, room: Room, now: float) -> tuple[Ticket, list[Endpoint]]:
        """The request to release, and the pods that may take it. There are none if all must wait."""
        pods = [each for each in room.open_pods if saturation.takes_backlog(each, now)]
        if pods and first.hints.targets.ttft is None:
            for ticket in itertools.islice(self.queue.alongside(first), MAX_OVERTAKERS):
                if ticket.rank[0] > first.rank[0] + OVERTAKING_SECONDS:
                    break
                warm = [each for each in pods if each not in ticket.cold_on]
                if fitting := room.pods_for(ticket.demand, warm):
                    return ticket, fitting
        return first, room.pods_for(first.demand, pods)

    def _release(self, ticket: Ticket, among: list[Endpoint], eligible: list[Endpoint], now: float) -> None:
        hints = ticket.hints._replace(queued_seconds=max(0.0, now - ticket.arrived_at))
        try:
            dispatch = self._book(replace(ticket.demand, at=now, hints=hints), among, eligible)
        except RejectedError as error:
            self._refuse(ticket, error.with_traceback(None))
        except Exception:
            report_fault("request")
            self._refuse(
                ticket, RejectedError(500, "internal_error", "The router failed to route the request.")
            )
        else:
            self.queue.remove(ticket, served=True)
            self._conclude(ticket, dispatch)

    def _book(self, demand: Demand, among: list[Endpoint], eligible: list[Endpoint]) -> Dispatch:
        try:
            return self.router.book(demand, among)
        except RejectedError as error:
            # A filter that has no permit may keep only pods that are full, which is no reason to refuse it.
            if error.code != "no_candidates" or len(among) == len(eligible):
                raise
        return self.router.book(demand, eligible)

    def _room(self, demand: Demand, endpoints: list[Endpoint], now: float) -> Room:
        return Room(demand, endpoints, self.router.policy.permits, self.limits.has_room, self._headroom, now)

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
