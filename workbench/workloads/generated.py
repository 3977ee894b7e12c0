"""Workloads that need no file. Arrivals are Poisson, at one request a second until rescaled."""

import heapq
from collections.abc import Callable, Iterator
from itertools import count
from random import Random

from workbench.workloads.request import Block, TraceRequest

_BLOCK_TOKENS = 512


class _Maker:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self._ids = count()

    def size(self, median: int, spread: float) -> int:
        """Log-normal, and at most twenty times the median."""
        return max(1, round(median * min(20, self.random.lognormvariate(0, spread))))

    def new_text(self, tokens: int) -> tuple[Block, ...]:
        starts = range(0, tokens, _BLOCK_TOKENS)
        return tuple(Block(next(self._ids), min(_BLOCK_TOKENS, tokens - start)) for start in starts)

    def arrivals(self, requests: int) -> Iterator[float]:
        now = 0.0
        for _ in range(requests):
            yield now
            now += self.random.expovariate(1)


def _request(at: float, blocks: tuple[Block, ...], output_tokens: int) -> TraceRequest:
    return TraceRequest(at, blocks, sum(block.tokens for block in blocks), output_tokens)


def hot_prompt(requests: int, seed: int, system_tokens: int = 4096) -> list[TraceRequest]:
    """One system prompt for all, short questions and long answers."""
    make = _Maker(seed)
    system = make.new_text(system_tokens)
    return [
        _request(at, system + make.new_text(make.size(60, 0.6)), make.size(700, 0.5))
        for at in make.arrivals(requests)
    ]


def shared_prefix(requests: int, seed: int) -> list[TraceRequest]:
    """Questions about 300 documents, which together fit in eight pods' caches but not in one."""
    make = _Maker(seed)
    documents = [make.new_text(make.size(6000, 0.4)) for _ in range(300)]
    return [
        _request(at, make.random.choice(documents) + make.new_text(make.size(600, 0.7)), make.size(200, 0.8))
        for at in make.arrivals(requests)
    ]


def multi_turn(requests: int, seed: int) -> list[TraceRequest]:
    """Agents of four kinds, with ten turns on average. Each adds the last reply and a tool's result."""
    make = _Maker(seed)
    systems = [make.new_text(tokens) for tokens in (1500, 3000, 5000, 8000)]
    waiting: list[tuple[float, tuple[Block, ...]]] = []  # histories, by the arrival that they are due at
    made = []
    for number, at in enumerate(make.arrivals(requests)):
        due = waiting and waiting[0][0] <= number
        history = heapq.heappop(waiting)[1] if due else make.random.choice(systems)
        request = _request(at, history + make.new_text(make.size(700, 1.1)), make.size(120, 0.9))
        made.append(request)
        if make.random.random() > 0.1 and request.prompt_tokens < 64_000:
            # An arrival for each token of the reply: about the time it takes on eight busy pods.
            pause = request.output_tokens + 20 + make.random.expovariate(1 / 20)
            heapq.heappush(waiting, (number + pause, request.blocks + make.new_text(request.output_tokens)))
    return made


GENERATORS: dict[str, Callable[[int, int], list[TraceRequest]]] = {
    "hot-prompt": hot_prompt,
    "shared-prefix": shared_prefix,
    "multi-turn": multi_turn,
}
