"""Bounded windows of observed latencies."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from picker.latency.features import Floats, Snapshot

MIN_SAMPLES = 100
BUCKET_ROWS = 256
HELD_OUT_ROWS = 500  # for calibrating, and as many again for judging
MAX_TRAINING_ROWS = 20_000
_QUEUE_EDGES = (0, 2, 5, 10)
_PROMPT_EDGES = (512, 4096, 16_384)
_KV_STEPS = 10
_PREFIX_STEPS = 4
# Neighbours in time shared their steps and so their luck. Holding out runs keeps a model from peeking.
_RUN_LENGTH = 5
_RUNS_PER_CYCLE = 10
_CALIBRATION_RUN, _JUDGING_RUN = 4, 9


class Samples(NamedTuple):
    snapshots: Floats
    seconds: Floats


class Dataset(NamedTuple):
    """A copy, so another thread may read it. No sample is ever in two of its parts."""

    training: Samples
    calibration: Samples
    judging: Samples


class _Ring:
    def __init__(self, capacity: int) -> None:
        self._rows = np.empty((capacity, len(Snapshot._fields) + 1))
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def add(self, snapshot: Snapshot, seconds: float) -> None:
        self._rows[self._added % len(self._rows)] = (*snapshot, seconds)
        self._added += 1

    def newest(self, count: int) -> Floats:
        positions = np.arange(self._added - min(count, len(self)), self._added)
        return self._rows[positions % len(self._rows)]


class SampleWindows:
    """One window for each kind of load, so that a quiet night does not push out the rush hour."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[int, ...], _Ring] = {}
        self._calibration = _Ring(HELD_OUT_ROWS)
        self._judging = _Ring(HELD_OUT_ROWS)
        self.added = 0

    @property
    def training_size(self) -> int:
        return sum(map(len, self._buckets.values()))

    @property
    def held_out_size(self) -> int:
        return len(self._calibration) + len(self._judging)

    @property
    def enough(self) -> bool:
        held_out = MIN_SAMPLES * 2 // _RUNS_PER_CYCLE
        return self.held_out_size >= held_out and self.training_size >= MIN_SAMPLES - held_out

    def forget(self, *, training: bool, held_out: bool) -> None:
        if training:
            self._buckets = {}
        if held_out:
            self._calibration, self._judging = _Ring(HELD_OUT_ROWS), _Ring(HELD_OUT_ROWS)

    def add(self, snapshot: Snapshot, seconds: float) -> None:
        run = self.added // _RUN_LENGTH % _RUNS_PER_CYCLE
        self.added += 1
        if run == _CALIBRATION_RUN:
            ring = self._calibration
        elif run == _JUDGING_RUN:
            ring = self._judging
        elif (key := _bucket_of(snapshot)) in self._buckets:
            ring = self._buckets[key]
        else:
            ring = self._buckets[key] = _Ring(BUCKET_ROWS)
        ring.add(snapshot, seconds)

    def dataset(self) -> Dataset:
        """Call only once there is `enough`."""
        sizes = np.array([len(ring) for ring in self._buckets.values()])
        # The fullest buckets give way first.
        each = BUCKET_ROWS
        while np.minimum(sizes, each).sum() > MAX_TRAINING_ROWS:
            each = each * 9 // 10
        training = np.concatenate([ring.newest(each) for ring in self._buckets.values()])
        parts = (training, self._calibration.newest(HELD_OUT_ROWS), self._judging.newest(HELD_OUT_ROWS))
        return Dataset(*(Samples(rows[:, :-1], rows[:, -1]) for rows in parts))


def _bucket_of(snapshot: Snapshot) -> tuple[int, ...]:
    return (
        bisect_left(_QUEUE_EDGES, snapshot.num_request_waiting),
        bisect_left(_PROMPT_EDGES, snapshot.input_token_length),
        min(int(snapshot.kv_cache_percentage * _KV_STEPS), _KV_STEPS - 1),
        min(int(snapshot.prefix_cache_score * _PREFIX_STEPS), _PREFIX_STEPS - 1),
    )
