"""Runs the scheduler's steps on torch."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from backend.engine.step import Chunk, Draw, RunnerLimits, SampledToken, SamplingParams, StepPlan
from backend.errors import StartupError
from backend.model import sampler, sizing
from backend.model.batch import flatten
from backend.model.config import read_config
from backend.model.device import choose_device, choose_dtype
from backend.model.host import release_worker_threads, usable_cpus
from backend.model.kv_cache import KVCache, bytes_per_token
from backend.model.transformer import Transformer
from backend.model.weights import Weights

logger = logging.getLogger(__name__)

# Draws whose logits are computed at once: enough to be worth reading the vocabulary's matrix for.
CPU_HEAD_ROWS = 64
GPU_HEAD_ROWS = 512
# Logits sampled at once. Sampling makes several temporaries of their size.
CPU_LOGITS = 1 << 19
GPU_LOGITS = 64 << 20


class TorchRunner:
    def __init__(self, model: Transformer, cache: KVCache, max_model_len: int) -> None:
        self._model, self._cache = model, cache
        vocab_size = model.config.vocab_size
        on_cpu = model.device.type == "cpu"
        self._head_rows = CPU_HEAD_ROWS if on_cpu else GPU_HEAD_ROWS
        self._sampled_rows = max(1, (CPU_LOGITS if on_cpu else GPU_LOGITS) // vocab_size)
        self.limits = RunnerLimits(
            block_size=cache.block_size,
            num_blocks=cache.num_blocks,
            num_host_blocks=cache.num_host_blocks,
            max_model_len=max_model_len,
            vocab_size=vocab_size,
        )
        self.block_layout, self.block_bytes = cache.layout, cache.block_bytes

    @torch.inference_mode()
    def read_blocks(self, block_ids: Sequence[int], num_tokens: int) -> bytes:
        return self._cache.read(block_ids, num_tokens)

    @torch.inference_mode()
    def write_blocks(self, block_ids: Sequence[int], data: bytes) -> None:
        self._cache.write(block_ids, data)

    @torch.inference_mode()
    def execute(self, plan: StepPlan) -> list[SampledToken]:
        self._cache.swap_out(plan.swap_out)
        self._cache.swap_in(plan.swap_in)
        self._cache.copy(plan.copies)
        if not plan.chunks:
            return []
        batch = flatten(plan.chunks, self._cache, self._model.config.windows)
        hidden = self._model.forward(batch, self._cache)
        rows = [(chunk, draw) for chunk in plan.chunks for draw in chunk.draws]
        return self._sample(hidden, rows) if rows else []

    def _sample(self, hidden: torch.Tensor, rows: sampler.Rows) -> list[SampledToken]:
        num_logprobs = sampler.most_logprobs(rows, self.limits.vocab_size)
        packed = []
        for tile in _slices(len(rows), self._head_rows):
            logits, tile_rows = self._model.logits(hidden[tile]), rows[tile]
            for part in _slices(len(tile_rows), self._sampled_rows):
                packed.append(sampler.sample(logits[part], tile_rows[part], num_logprobs))
        results = torch.cat(packed).cpu().tolist()  # the step's only wait for the device
        return [sampler.unpack(result, draw.params) for result, (_, draw) in zip(results, rows, strict=True)]


def _slices(count: int, size: int) -> list[slice]:
    return [slice(first, first + size) for first in range(0, count, size)]


def load_runner(
    folder: Path,
    *,
    device: str = "auto",
    dtype: str = "auto",
    block_size: int,
    num_blocks: int | None,
    max_model_len: int | None,
    max_num_batched_tokens: int,
    max_num_seqs: int,
    swap_space_bytes: int,
    gpu_memory_utilization: float = 0.9,
    kv_cache_bytes: int | None = None,
    threads: int | None = None,
) -> TorchRunner:
    """The cache's size is `num_blocks`, else `kv_cache_bytes`, else what suits the device's memory."""
    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cpus()))
    try:
        model = _load_model(folder, device, dtype, max_model_len)
        longest = max_model_len or model.config.max_positions
        block_bytes = block_size * bytes_per_token(model.config, model.dtype)
        if num_blocks is None:
            if kv_cache_bytes is None:
                largest_step = _dummy_step(block_size, longest, max_num_batched_tokens, max_num_seqs)
                kv_cache_bytes = _default_cache_bytes(model, block_size, gpu_memory_utilization, largest_step)
            num_blocks = kv_cache_bytes // block_bytes
        cache = _allocate(model, block_size, num_blocks, swap_space_bytes // block_bytes)
        longest = sizing.fit_context(max_model_len, model.config.max_positions, num_blocks * block_size)
        _rehearse(model, block_size, _dummy_step(block_size, min(longest, 16), num_tokens=16, num_seqs=2))
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the model does not fit in memory: {str(error).splitlines()[0]}") from error
    release_worker_threads()  # steps may well run on another thread
    logger.info(
        "model loaded",
        extra={
            "device": str(model.device),
            "dtype": str(model.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "kv_cache_tokens": num_blocks * block_size,
            "kv_cache_bytes": num_blocks * block_bytes,
            "max_model_len": longest,
        },
    )
    return TorchRunner(model, cache, longest)


def _load_model(folder: Path, device_name: str, dtype_name: str, max_model_len: int | None) -> Transformer:
    config = read_config(folder)
    if max_model_len is not None and max_model_len > config.max_positions:
        raise StartupError(
            f"--max-model-len {max_model_len} is more than the model's {config.max_positions} positions"
        )
    device = choose_device(device_name)
    dtype = choose_dtype(dtype_name, config.saved_dtype, device)
    if device.type == "cpu":
        sizing.check_host_fits(config, dtype)
    else:
        # cuDNN's attention builds a plan for each new shape, and ours change with every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return Transformer(config, Weights(folder, device, dtype))


def _default_cache_bytes(model: Transformer, block_size: int, utilization: float, largest: StepPlan) -> int:
    if model.device.type == "cpu":
        return sizing.cpu_cache_bytes(model.config, model.dtype)
    return sizing.gpu_cache_bytes(model.device, utilization, lambda: _rehearse(model, block_size, largest))


def _allocate(model: Transformer, block_size: int, num_blocks: int, num_host_blocks: int = 0) -> KVCache:
    if num_blocks < 1:
        raise StartupError("the memory left for the KV cache does not hold even one block")
    try:
        return KVCache(
            model.config,
            model.device,
            model.dtype,
            block_size=block_size,
            num_blocks=num_blocks,
            num_host_blocks=num_host_blocks,
        )
    except RuntimeError as error:
        raise StartupError(
            f"there is not enough memory for {num_blocks} KV cache blocks and {num_host_blocks} to swap to"
        ) from error


def _rehearse(model: Transformer, block_size: int, plan: StepPlan) -> None:
    """Runs a dummy step on a cache of its own, to load kernels or to see how much memory it takes."""
    TorchRunner(model, _allocate(model, block_size, 1), model.config.max_positions).execute(plan)


def _dummy_step(block_size: int, context: int, num_tokens: int, num_seqs: int) -> StepPlan:
    """Prefills that end at `context` and draws that use every option, with all positions in block 0."""
    params = SamplingParams(top_p=0.9, repetition_penalty=1.1, logprobs=1)
    draws = [Draw(params, seed=0, num_prompt_tokens=1)]
    token_ids, block_ids = [0] * context, [0] * math.ceil(context / block_size)
    sizes = [min(context, num_tokens - done) for done in range(0, num_tokens, context)][:num_seqs]
    prefills = [Chunk(token_ids, context - size, context, block_ids, ()) for size in sizes]
    return StepPlan(chunks=prefills + [Chunk(token_ids, 0, 1, block_ids, draws)] * num_seqs)
