"""Everything known about one instance of one endpoint."""

import math
from typing import NamedTuple

from picker.latency.learner import EndpointCosts, PoolCosts
from picker.load.ledger import Census, LeaseLimits, Ledger
from picker.load.prefix import PrefixIndex
from picker.pool.health import EjectionRules, Health
from picker.pool.report import PodReport, ServedModels
from picker.pool.spec import EndpointSpec

NO_REPORT = PodReport()


class ScrapeStart(NamedTuple):
    at: float
    ended_sequences: int  # all that the ledger had ever booked and taken off again


class OutsideLoad(NamedTuple):
    """What the pod holds beyond our ledger: another picker's requests, or direct traffic."""

    running: int = 0
    waiting: int = 0
    context_tokens: int = 0


class Endpoint:
    def __init__(
        self,
        spec: EndpointSpec,
        limits: LeaseLimits,
        pool_costs: PoolCosts,
        ejection: EjectionRules,
        now: float,
    ) -> None:
        self.spec = spec
        self.address = spec.address
        self.ledger = Ledger(limits, now)
        self.prefixes = PrefixIndex()
        self.speed = EndpointCosts(pool_costs, now)
        # These three are empty whenever the last scrape is stale.
        self.report = NO_REPORT
        self.census: Census | None = None
        self.outside = OutsideLoad()
        self.reported_at = now
        self.reachable = True
        self.health = Health(ejection)
        self.joined_busy_pool_at = -math.inf
        self.models: ServedModels | None = None
        self.labelled_models: frozenset[str] = frozenset()

    @property
    def own_waiting(self) -> int:
        """Sequences of ours in the pod's queue."""
        return (self.report.waiting or 0) - self.outside.waiting

    def start_scrape(self, now: float) -> ScrapeStart:
        return ScrapeStart(now, self.ledger.booked_sequences_total - self.ledger.sequences)

    def accept_report(self, report: PodReport, start: ScrapeStart, now: float) -> None:
        if report.kv_usage != self.report.kv_usage:  # it is at work, even if on replies that we cannot see
            self.health.answer_due_at = math.inf
        self.report, self.reported_at = report, now
        self.labelled_models = report.model_names or self.labelled_models
        if report.kv_capacity_tokens:
            self.prefixes.capacity_tokens = report.kv_capacity_tokens
        if report.running is None:
            self.census, self.outside = None, OutsideLoad()
            return
        held = report.running + (report.waiting or 0)
        self.census = Census(start.at, held)
        # The pod counted at some moment of the scrape, so any lease alive during it may be included.
        ours = self.ledger.booked_sequences_total - start.ended_sequences
        if held >= ours:
            self.ledger.vouch(now)
        self.outside = self._outside_load(held - ours)

    def forget_report(self) -> None:
        self.report, self.census, self.outside = NO_REPORT, None, OutsideLoad()

    def _outside_load(self, sequences: int) -> OutsideLoad:
        if sequences <= 0:
            return OutsideLoad()
        waiting = min(sequences, self.report.waiting or 0)
        used_tokens = int((self.report.kv_usage or 0) * self.prefixes.capacity_tokens)
        return OutsideLoad(sequences - waiting, waiting, max(0, used_tokens - self.ledger.context_tokens))
