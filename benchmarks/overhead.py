"""What the engine itself costs for each token: scheduling and output processing, with no model."""

import time
from array import array
from dataclasses import dataclass
from itertools import chain, cycle
from pathlib import Path
from random import Random
from statistics import median

from backend.engine.engine import Engine
from backend.engine.limits import EngineLimits
from backend.engine.request import TOKEN_TYPECODE, Output, Request, StopRules
from backend.engine.step import RunnerLimits, SampledToken
from backend.engine.text import Vocabulary
from backend.server.checkpoint_tokenizer import CheckpointTokenizer

TARGET_US = 10.0
_BLOCK_SIZE = 16
_BATCHED_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Overhead:
    sequences: int
    us_per_token: float
    target_us: float = TARGET_US


def measure_overhead(folder: Path, prompts: list[list[int]], new_tokens: int, repeats: int) -> Overhead:
    tokenizer = CheckpointTokenizer(folder, [])
    costs = [_seconds_per_token(tokenizer, prompts, new_tokens) for _ in range(repeats)]
    return Overhead(len(prompts), median(costs) * 1e6)


def _seconds_per_token(vocabulary: Vocabulary, prompts: list[list[int]], new_tokens: int) -> float:
    """Admission, block hashing and finishing are all charged to the generated tokens."""
    engine = Engine(_limits(prompts, new_tokens), vocabulary, clock=time.monotonic, random=Random(0))
    script = cycle([SampledToken(token) for token in chain.from_iterable(prompts)])
    outputs: list[Output] = []
    start = time.perf_counter()
    for prompt in prompts:
        engine.add(Request(array(TOKEN_TYPECODE, prompt), StopRules(new_tokens), 0.0), outputs.append)
    delivered = 0
    while engine.has_work:
        batch = engine.schedule()
        engine.complete(batch, [next(script) for chunk in batch.plan.chunks for _ in chunk.draws])
        engine.take_stats()
        delivered += len(outputs)
        outputs.clear()
    return (time.perf_counter() - start) / delivered


def _limits(prompts: list[list[int]], new_tokens: int) -> EngineLimits:
    longest = max(map(len, prompts)) + new_tokens
    num_blocks = len(prompts) * (longest // _BLOCK_SIZE + 1)
    sizes = RunnerLimits(_BLOCK_SIZE, num_blocks, 0, longest, vocab_size=max(map(max, prompts)) + 1)
    return EngineLimits(sizes, len(prompts), _BATCHED_TOKENS)
