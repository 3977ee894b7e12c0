"""The engine: requests in, plans out, sampled tokens in, outputs out.

It does no I/O and never calls a runner. Whoever drives it does, on one thread:

    batch = engine.schedule()
    engine.complete(batch, runner.execute(batch.plan))
"""

from collections.abc import Callable
from random import Random

from backend.engine.kv_cache import KVCache
from backend.engine.limits import EngineLimits
from backend.engine.outputs import OutputProcessor
from backend.engine.request import Deliver, Request
from backend.engine.scheduler import Batch, Scheduler
from backend.engine.sequence import Sequence
from backend.engine.stats import IterationStats, Load
from backend.engine.step import SampledToken
from backend.engine.text import Vocabulary


class Engine:
    def __init__(
        self,
        limits: EngineLimits,
        vocabulary: Vocabulary,
        *,
        clock: Callable[[], float],
        random: Random,
        prefix_caching: bool = True,
    ) -> None:
        self.limits = limits
        self.cache = KVCache(limits.runner, prefix_caching=prefix_caching)
        self._scheduler = Scheduler(limits, self.cache)
        self._outputs = OutputProcessor(self._scheduler, vocabulary)
        self._clock = clock
        self._random = random

    @property
    def has_work(self) -> bool:
        return self._scheduler.num_running + self._scheduler.num_waiting > 0

    @property
    def load(self) -> Load:
        kv_usage = 1 - self.cache.num_free_blocks / self.limits.runner.num_blocks
        return Load(self._scheduler.num_running, self._scheduler.num_waiting, kv_usage)

    def add(self, request: Request, deliver: Deliver) -> None:
        """Queues a request, or raises RequestRefusedError. `deliver` must not call the engine."""
        self.limits.check(request)
        seed = self._random.getrandbits(64) if request.seed is None else request.seed
        sequence = Sequence.start(request, seed)
        self._scheduler.add(sequence)
        self._outputs.add(sequence, deliver)

    def abort(self, request: Request) -> None:
        """Frees the request's blocks now. Safe to repeat, after its end, and before `complete`."""
        self._outputs.abort(request, self._clock())

    def schedule(self) -> Batch:
        """Plans the next step. The batch must be completed before another is scheduled."""
        return self._scheduler.schedule(self._clock())

    def complete(self, batch: Batch, sampled: list[SampledToken]) -> None:
        self._outputs.process(batch, sampled, self._clock())

    def take_stats(self) -> IterationStats:
        return self._outputs.take_stats()
