"""Attention over the paged cache: planned once a step, then run by every layer."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from backend.engine.step import Chunk
from backend.model.device import upload
from backend.model.kv_tensors import KVTensors

# Keys and values gathered for one call. On a CPU they should still be in its cache when they are
# read; on a GPU it is the number of calls that costs.
CPU_GATHER_BYTES = 4 << 20
GPU_GATHER_BYTES = 512 << 20
# Queries that share one explicit mask, which takes queries x context elements.
QUERY_TILE = 256


class Attention:
    """For the layers that have one window. Single-token chunks must come first, longest context first."""

    def __init__(self, chunks: Sequence[Chunk], window: int | None, cache: KVTensors) -> None:
        layer = cache.layers[0]
        gather_bytes = CPU_GATHER_BYTES if layer.device.type == "cpu" else GPU_GATHER_BYTES
        decoding = [chunk for chunk in chunks if chunk.end - chunk.start == 1]
        lengths = [chunk.end - _first_visible(chunk.start, window) for chunk in decoding]
        groups = group_by_length(lengths, max_slots=gather_bytes // layer[0].nbytes)
        self._parts: list[_Decodes | _Prefill] = [
            *(_Decodes(decoding[group], window, cache) for group in groups),
            *(_Prefill(chunk, window, cache) for chunk in chunks[len(decoding) :]),
        ]
        self._part_sizes = [part.num_tokens for part in self._parts]

    def __call__(self, queries: Tensor, layer: Tensor) -> Tensor:
        """From [tokens, kv_heads, heads per kv head, head_dim] to [tokens, heads * head_dim]."""
        if len(self._parts) == 1:
            return self._parts[0].attend(queries, layer)
        pieces = zip(self._parts, queries.split_with_sizes(self._part_sizes), strict=True)
        return torch.cat([part.attend(piece, layer) for part, piece in pieces])


def group_by_length(lengths: Sequence[int], max_slots: int) -> Iterator[slice]:
    """Cuts descending lengths into runs, each to be padded to its first.

    A run of several takes at most `max_slots`. Its padding is at most a quarter of what is real, or
    so little that it is cheaper than another call.
    """
    first = real = 0
    for index, length in enumerate(lengths):
        real += length
        padded = lengths[first] * (index - first + 1)
        if index > first and (padded > max_slots or padded - real > max(real // 4, max_slots // 16)):
            yield slice(first, index)
            first, real = index, length
    if lengths:
        yield slice(first, len(lengths))


class _Decodes:
    """One new token for each of several sequences of similar length."""

    def __init__(self, chunks: Sequence[Chunk], window: int | None, cache: KVTensors) -> None:
        self.num_tokens = len(chunks)
        self._slots, padding = _visible_slots(chunks, window, cache)
        mask = torch.zeros_like(padding, dtype=cache.layers[0].dtype).masked_fill_(padding, -math.inf)
        self._mask = mask[:, None, None, :]

    def attend(self, queries: Tensor, layer: Tensor) -> Tensor:
        context = layer.index_select(0, self._slots).view(self.num_tokens, -1, *layer.shape[1:])
        keys, values = context.transpose(1, 2).chunk(2, dim=1)
        # The heads that share a kv head pose as its query positions, so that it is read only once.
        return scaled_dot_product_attention(queries, keys, values, self._mask).flatten(1)


class _Prefill:
    """Several new tokens of one sequence."""

    def __init__(self, chunk: Chunk, window: int | None, cache: KVTensors) -> None:
        self.num_tokens = chunk.end - chunk.start
        self._window = window if window is not None and window < chunk.end else None
        self._slots, _ = _visible_slots([chunk], window, cache)

    def attend(self, queries: Tensor, layer: Tensor) -> Tensor:
        # Kv heads pose as the batch and are broadcast over their query heads: not every fused GPU
        # kernel takes grouped heads together with a mask.
        queries = queries.permute(1, 2, 0, 3)
        context = layer.index_select(0, self._slots).transpose(0, 1)
        keys, values = context[:, None].expand(-1, queries.shape[1], -1, -1).chunk(2)
        num_cached = len(self._slots) - self.num_tokens
        if num_cached == 0 and self._window is None:
            output = scaled_dot_product_attention(queries, keys, values, is_causal=True)
        else:
            tiles = [
                self._attend_tile(queries[:, :, row : row + QUERY_TILE], keys, values, num_cached + row)
                for row in range(0, self.num_tokens, QUERY_TILE)
            ]
            output = torch.cat(tiles, dim=2)
        return output.permute(2, 0, 1, 3).flatten(1)

    def _attend_tile(self, queries: Tensor, keys: Tensor, values: Tensor, own_key: int) -> Tensor:
        """`own_key` is the index among `keys` of the first query's own token."""
        num_queries = queries.shape[2]
        first, end = _first_visible(own_key, self._window), own_key + num_queries
        diagonal = own_key - first
        blocked = queries.new_full((num_queries, end - first), -math.inf)
        mask = blocked.triu(diagonal + 1)
        if self._window is not None:
            mask += blocked.tril(diagonal - self._window)
        return scaled_dot_product_attention(queries, keys[:, :, first:end], values[:, :, first:end], mask)


def _first_visible(position: int, window: int | None) -> int:
    return 0 if window is None else max(0, position - window + 1)


def _visible_slots(chunks: Sequence[Chunk], window: int | None, cache: KVTensors) -> tuple[Tensor, Tensor]:
    """The slots that each chunk can see, padded to one length and flattened, and which are padding.

    Padding repeats the chunk's last slot, which is sure to have been written.
    """
    device, block_size = cache.layers[0].device, cache.block_size
    tables = np.zeros((len(chunks), math.ceil(max(chunk.end for chunk in chunks) / block_size)), np.int64)
    for table, chunk in zip(tables, chunks, strict=True):
        num_blocks = math.ceil(chunk.end / block_size)
        table[:num_blocks] = chunk.block_ids[:num_blocks]
    spans = [(_first_visible(chunk.start, window), chunk.end - 1) for chunk in chunks]
    firsts, lasts = upload(spans, device).chunk(2, dim=1)
    positions = firsts + torch.arange(max(last - first for first, last in spans) + 1, device=device)
    padding = positions > lasts
    positions = positions.minimum(lasts)
    slots = upload(tables, device).gather(1, positions // block_size) * block_size + positions % block_size
    return slots.flatten(), padding
