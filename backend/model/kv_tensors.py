"""The pool of key and value blocks on the device, and its swap space on the host."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from backend.engine.step import BlockMove
from backend.model.config import ModelConfig


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return config.num_layers * 2 * config.num_kv_heads * config.head_dim * dtype.itemsize


class KVTensors:
    """A token's slot is `block id * block_size + offset`, and holds its key heads, then its value heads.

    Nothing is initialised, so that an unused page takes no memory. Attention must therefore read only
    slots that the sequence has written: masking the others is not enough, since 0 * NaN is NaN.
    """

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device,
        dtype: torch.dtype,
        *,
        block_size: int,
        num_blocks: int,
        num_host_blocks: int = 0,
    ) -> None:
        self.block_size, self.num_blocks, self.num_host_blocks = block_size, num_blocks, num_host_blocks
        block = (block_size, 2 * config.num_kv_heads, config.head_dim)
        pool = torch.empty(config.num_layers, num_blocks, *block, dtype=dtype, device=device)
        self.layers: Sequence[Tensor] = pool.flatten(1, 2).unbind()  # each [slots, 2 * kv_heads, head_dim]
        self._blocks = pool.transpose(0, 1)
        self._host_blocks = torch.empty(
            num_host_blocks, config.num_layers, *block, dtype=dtype, pin_memory=device.type == "cuda"
        )
        self.block_bytes = block_size * bytes_per_token(config, dtype)
        self.layout = (
            f"{str(dtype).removeprefix('torch.')} {sys.byteorder}-endian layers={config.num_layers} "
            f"tokens={block_size} keys,values heads={config.num_kv_heads} dim={config.head_dim}"
        )

    def read(self, block_ids: Sequence[int], num_tokens: int) -> bytes:
        blocks = self._blocks[list(block_ids)].contiguous()  # a copy
        blocks[-1, :, num_tokens - (len(block_ids) - 1) * self.block_size :] = 0
        return blocks.view(torch.uint8).cpu().numpy().tobytes()  # numpy has no bfloat16

    def write(self, block_ids: Sequence[int], data: bytes) -> None:
        values = torch.frombuffer(bytearray(data), dtype=self._blocks.dtype).to(self._blocks.device)
        self._blocks[list(block_ids)] = values.view(len(block_ids), *self._blocks.shape[1:])

    def swap_out(self, moves: Sequence[BlockMove]) -> None:
        _move(moves, self._blocks, self._host_blocks)

    def swap_in(self, moves: Sequence[BlockMove]) -> None:
        _move(moves, self._host_blocks, self._blocks)

    def copy(self, moves: Sequence[BlockMove]) -> None:
        _move(moves, self._blocks, self._blocks)


def _move(moves: Sequence[BlockMove], sources: Tensor, targets: Tensor) -> None:
    # No need to wait: only later work on the same stream ever reads a block.
    for move in moves:
        targets[move.target].copy_(sources[move.source], non_blocking=True)
