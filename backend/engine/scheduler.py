"""Decides what runs in each step.

Each sequence has computed tokens trying to catch up with known tokens, under one budget of tokens
a step. Chunked prefill, decoding, cache hits and resuming after preemption all follow from that.
"""

from collections import deque
from dataclasses import dataclass, field

from backend.engine.kv_cache import KVCache
from backend.engine.limits import EngineLimits
from backend.engine.sequence import Sequence, Status
from backend.engine.step import Chunk, StepPlan


@dataclass(slots=True)
class Batch:
    scheduled_at: float
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # one for each of the plan's chunks
    num_tokens: int = 0
    num_preemptions: int = 0


class Scheduler:
    """First come, first served; when blocks run out, the latest to be admitted gives way."""

    def __init__(self, limits: EngineLimits, cache: KVCache) -> None:
        self._cache = cache
        self._token_budget = limits.max_num_batched_tokens
        self._max_num_seqs = limits.max_num_seqs
        # Room for those already running to grow, so that a newcomer is not preempted at once.
        self._spare_blocks = limits.runner.num_blocks // 100
        self._waiting: deque[Sequence] = deque()
        # In order of admission. Only the last can be part way through a prefill, so decoding comes first.
        self._running: list[Sequence] = []
        # Both count samples, including those that have not forked yet.
        self.num_waiting = 0
        self.num_running = 0

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)
        self.num_waiting += len(sequence.draws)

    def schedule(self, now: float) -> Batch:
        batch = Batch(now)
        self._continue_running(batch)
        # Not after a preemption: memory is short, and a swap-in could overwrite a block that this
        # step has freed but still has to copy from.
        if not batch.num_preemptions:
            self._admit_waiting(batch)
        return batch

    def mark_computed(self, sequence: Sequence, num_computed: int) -> None:
        self._cache.mark_computed(sequence, num_computed)

    def fork(self, sequence: Sequence) -> list[Sequence]:
        """Starts the other samples of a computed prompt, in the seats that were kept for them."""
        siblings = sequence.fork()
        for sibling in siblings:
            self._cache.share(sibling)
        after = self._running.index(sequence) + 1
        self._running[after:after] = siblings
        return siblings

    def finish(self, sequence: Sequence) -> None:
        """The one place where a sequence ends and gives back what it holds."""
        if sequence.status is Status.RUNNING:
            self._running.remove(sequence)
            self.num_running -= len(sequence.draws)
        elif sequence.status is Status.WAITING:
            self._waiting.remove(sequence)
            self.num_waiting -= len(sequence.draws)
        sequence.status = Status.FINISHED
        self._cache.release(sequence)

    def _continue_running(self, batch: Batch) -> None:
        running, scheduled = self._running, batch.sequences
        while len(scheduled) < len(running) and batch.num_tokens < self._token_budget:
            sequence = running[len(scheduled)]
            if self._cache.try_extend(sequence, batch.plan):
                self._add_chunk(sequence, batch)
            else:
                self._preempt_latest(batch)  # possibly this very sequence, never one already scheduled

    def _preempt_latest(self, batch: Batch) -> None:
        sequence = self._running.pop()
        self._cache.evict(sequence, batch.plan)
        sequence.status = Status.WAITING
        self._waiting.appendleft(sequence)
        self.num_running -= len(sequence.draws)
        self.num_waiting += len(sequence.draws)
        batch.num_preemptions += 1

    def _admit_waiting(self, batch: Batch) -> None:
        # Stops at the first that does not fit: passing it over could starve a long prompt for ever.
        while self._waiting and batch.num_tokens < self._token_budget:
            sequence = self._waiting[0]
            seats = len(sequence.draws)
            if self.num_running + seats > self._max_num_seqs:
                return
            if not self._cache.try_admit(sequence, batch.plan, self._spare_blocks if self._running else 0):
                return
            self._running.append(self._waiting.popleft())
            sequence.status = Status.RUNNING
            self.num_waiting -= seats
            self.num_running += seats
            self._add_chunk(sequence, batch)

    def _add_chunk(self, sequence: Sequence, batch: Batch) -> None:
        start, known = sequence.num_computed, len(sequence.token_ids)
        end = min(known, start + self._token_budget - batch.num_tokens)
        draws = sequence.draws if end == known else ()
        batch.plan.chunks.append(Chunk(sequence.token_ids, start, end, sequence.block_ids, draws))
        batch.sequences.append(sequence)
        batch.num_tokens += end - start
