"""Whether an endpoint answers. One that fails fast holds no load, so it would win every pick."""

import math
from dataclasses import dataclass

FIRST_EJECTION_SECONDS = 2.0
LONGEST_EJECTION_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class EjectionRules:
    failures: int = 3  # in a row; 0 turns ejection off
    silence_seconds: float = 30.0  # beyond what its work should take


class Health:
    def __init__(self, rules: EjectionRules) -> None:
        self._rules = rules
        self._failures = 0
        self._unanswered = 0
        self._all_due_at = -math.inf
        self._pause_seconds = FIRST_EJECTION_SECONDS
        self.answer_due_at = math.inf  # any progress on the endpoint sets this back
        self.probe_at: float | None = None  # None unless it is ejected

    @property
    def ejected(self) -> bool:
        return self.probe_at is not None

    def admits(self, now: float) -> bool:
        return self.probe_at is None or now >= self.probe_at

    def sent(self, expected_silence: float, now: float) -> None:
        if self.answer_due_at == math.inf:
            self._unanswered, self._all_due_at = 0, -math.inf
        self._unanswered += 1
        due_at = now + self._rules.silence_seconds + 3 * expected_silence
        self.answer_due_at, self._all_due_at = min(self.answer_due_at, due_at), max(self._all_due_at, due_at)
        if self.probe_at is not None and now >= self.probe_at:  # this request is the probe
            self._pause_seconds = min(2 * self._pause_seconds, LONGEST_EJECTION_SECONDS)
            self.probe_at = now + self._pause_seconds

    def succeeded(self) -> None:
        self._failures, self._pause_seconds = 0, FIRST_EJECTION_SECONDS
        self.answer_due_at, self.probe_at = math.inf, None

    def failed(self, now: float) -> None:
        self.answer_due_at = math.inf
        self._failures += 1
        if self._failures >= self._rules.failures:
            self._eject(now)

    def check_silence(self, open_requests: int, now: float) -> None:
        if now < self.answer_due_at:
            return
        self.answer_due_at = math.inf
        gave_up = self._unanswered - open_requests
        # One client that gave up proves nothing; several do, as does one that still waits.
        if gave_up >= self._rules.failures or (open_requests and (gave_up <= 0 or now >= self._all_due_at)):
            self._eject(now)
        elif open_requests:  # the overdue one may be the one that left, so the others get their own time
            self.answer_due_at, self._unanswered = self._all_due_at, open_requests

    def _eject(self, now: float) -> None:
        if self._rules.failures and self.probe_at is None:
            self.probe_at = now + self._pause_seconds
