"""Three ways to generate greedily in float32, each noting when every token appeared."""

import time
from array import array
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Protocol

import torch

from backend.config import BackendConfig
from backend.engine.engine import Engine
from backend.engine.request import TOKEN_TYPECODE, Output, Request, StopRules
from backend.engine.step import SamplingParams
from backend.model.host import release_worker_threads
from backend.server.loading import load_model

Prompts = list[list[int]]


class Reply(NamedTuple):
    tokens: list[int]
    seconds: list[float]  # from the request to each token


class Contender(Protocol):
    def generate(self, prompts: Prompts, new_tokens: int) -> list[Reply]: ...


class Tokenway:
    """The whole engine with the server's defaults, except that it has no prefix cache."""

    def __init__(self, folder: Path, threads: int) -> None:
        model = load_model(BackendConfig(str(folder), device="cpu", dtype="float32", threads=threads))
        self._runner = model.runner
        self._engine = Engine(
            model.limits, model.tokenizer, clock=time.perf_counter, random=Random(0), prefix_caching=False
        )

    def generate(self, prompts: Prompts, new_tokens: int) -> list[Reply]:
        stop, greedy = StopRules(new_tokens, ignore_eos=True), SamplingParams(temperature=0)
        replies = [Reply([], []) for _ in prompts]
        start = time.perf_counter()
        for prompt, reply in zip(prompts, replies, strict=True):
            request = Request(array(TOKEN_TYPECODE, prompt), stop, start, greedy)
            self._engine.add(request, _recorder(reply, start))
        while self._engine.has_work:
            batch = self._engine.schedule()
            self._engine.complete(batch, self._runner.execute(batch.plan))
            self._engine.take_stats()
        return replies


def _recorder(reply: Reply, start: float) -> Callable[[Output], None]:
    def record(output: Output) -> None:
        assert output.token_id is not None
        reply.tokens.append(output.token_id)
        reply.seconds.append(time.perf_counter() - start)

    return record


class Generate:
    """`generate` at its best: prompts of one length, so no padding, and no detokenising."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._model = _load_transformers(folder, threads)

    @torch.inference_mode()
    def generate(self, prompts: Prompts, new_tokens: int) -> list[Reply]:
        ids, clock = torch.tensor(prompts), _StepClock()
        wholes = self._model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, streamer=clock
        )
        start, *steps = clock.times  # a streamer is handed the prompt first
        return [Reply(row, [step - start for step in steps]) for row in wholes[:, ids.shape[1] :].tolist()]


class _StepClock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class GenerateBatch:
    """`generate_batch` with a cache sized to the work. Its set-up and tear-down are not timed."""

    PAGE_SIZE = 32
    BATCH_TOKENS = 512

    def __init__(self, folder: Path, threads: int) -> None:
        self._model = _load_transformers(folder, threads)

    def generate(self, prompts: Prompts, new_tokens: int) -> list[Reply]:
        from transformers import ContinuousBatchingConfig

        pages = sum((len(prompt) + new_tokens) // self.PAGE_SIZE + 1 for prompt in prompts)
        settings = ContinuousBatchingConfig(
            page_size=self.PAGE_SIZE,
            num_blocks=2 * pages,  # it stops admitting requests well before the cache is full
            max_batch_tokens=self.BATCH_TOKENS,
            allow_block_sharing=False,
        )
        release_worker_threads()  # it computes on a thread of its own, which ours would slow down
        results = self._model.generate_batch(
            prompts, continuous_batching_config=settings, max_new_tokens=new_tokens, record_timestamps=True
        )
        return [
            Reply(each.generated_tokens, [at - each.lifespan[0] for at in each.timestamps])
            for each in results.values()
        ]


def _load_transformers(folder: Path, threads: int) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="sdpa"
    )
    # No token has this id, so every reply runs to its full length.
    model.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        do_sample=False, eos_token_id=model.config.vocab_size, pad_token_id=0
    )
    return model


OURS = "tokenway"
CONTENDERS: dict[str, Callable[[Path, int], Contender]] = {
    OURS: Tokenway,
    "generate": Generate,
    "generate_batch": GenerateBatch,
}
