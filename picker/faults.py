"""Bugs in routing or accounting that a request survived."""

import logging
import time
from collections import Counter

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 60.0

# Process-wide, like the log that they accompany. Places are fixed names in the code.
faults_total: Counter[str] = Counter()
_logged_at: dict[str, float] = {}


def report_fault(place: str) -> None:
    """Call from an `except` block. Each place gets one traceback a minute, however busy it is."""
    faults_total[place] += 1
    now = time.monotonic()
    if place not in _logged_at or now - _logged_at[place] >= _LOG_EVERY_SECONDS:
        _logged_at[place] = now
        log.exception("internal error; the request goes on", extra={"place": place})
