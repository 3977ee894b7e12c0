"""How much may wait in the picker, and for how long."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from picker.routing.room import Detector


class Bound(NamedTuple):
    max_requests: float = math.inf
    max_bytes: float = math.inf


@dataclass(frozen=True, slots=True)
class BandLimits:
    """For each priority on its own, within the whole queue's limits."""

    listed: Mapping[int, Bound] = field(default_factory=dict)
    default: Bound = field(default_factory=Bound)

    def of(self, priority: int) -> Bound:
        return self.listed.get(priority, self.default)


@dataclass(frozen=True, slots=True)
class QueueLimits:
    max_requests: int = 5000
    max_bytes: int = 256 * 2**20
    timeout_seconds: float = 60.0
    empty_pool_seconds: float = 0.0
    has_room: Detector | None = None  # which a pod must pass as well as our own test
    bands: BandLimits = field(default_factory=BandLimits)
