"""Presence, frequency and repetition penalties, applied to just the tokens that have occurred."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backend.engine.step import Chunk, Draw, SamplingParams
from backend.model.device import upload

# Keeps every coefficient finite and non-zero in float32.
_LARGEST = 1e30


def penalise_(logits: Tensor, rows: Sequence[tuple[Chunk, Draw]]) -> None:
    vocab_size = logits.shape[1]
    places, divisors, deductions = [], [], []
    for row, (chunk, draw) in enumerate(rows):
        params = draw.params
        if not _has_penalty(params):
            continue
        tokens, times_generated = _occurrences(chunk, draw)
        places.append(tokens + row * vocab_size)
        divisors.append(np.full(len(tokens), min(max(params.repetition_penalty, 1 / _LARGEST), _LARGEST)))
        frequency, presence = np.clip(
            [params.frequency_penalty, params.presence_penalty], -_LARGEST, _LARGEST
        )
        deductions.append(frequency * times_generated + presence * (times_generated > 0))
    if not places:
        return
    place = upload(np.concatenate(places), logits.device)
    divisor, deduction = upload([np.concatenate(divisors), np.concatenate(deductions)], logits.device, "f4")
    seen = logits.view(-1).index_select(0, place)
    penalised = torch.where(seen > 0, seen / divisor, seen * divisor) - deduction
    logits.view(-1).index_copy_(0, place, penalised.nan_to_num_())


def _has_penalty(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


def _occurrences(chunk: Chunk, draw: Draw) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """The distinct tokens that a penalty touches, and how often each has been generated."""
    generated = np.array(chunk.token_ids[draw.num_prompt_tokens : chunk.end], dtype=np.int64)
    tokens, counts = np.unique(generated, return_counts=True)
    only_in_prompt = np.setdiff1d(np.asarray(draw.distinct_prompt_ids, np.int64), tokens, assume_unique=True)
    return np.concatenate([tokens, only_in_prompt]), np.pad(counts, (0, len(only_in_prompt)))
