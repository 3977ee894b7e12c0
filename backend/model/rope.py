"""Rotary position embeddings, with the scalings that stretch them over longer contexts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from backend.model.config import RopeConfig


class Rotation(NamedTuple):
    """For each token of a step, [tokens, 1, head_dim]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    def apply_(self, heads: Tensor) -> None:
        partners = heads.roll(heads.shape[-1] // 2, dims=-1)
        heads.mul_(self.cos).addcmul_(partners, self.sin)


class Rope:
    def __init__(self, config: RopeConfig, head_dim: int, device: torch.device) -> None:
        frequencies = _frequencies(config, head_dim)
        self._signed_frequencies = torch.cat([-frequencies, frequencies]).to(device)
        self._magnitude = _yarn_magnitude(config) if config.rope_type == "yarn" else 1.0

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions.float().view(-1, 1, 1) * self._signed_frequencies
        cos, sin = angles.cos() * self._magnitude, angles.sin() * self._magnitude
        return Rotation(cos.to(dtype), sin.to(dtype))


def _frequencies(config: RopeConfig, head_dim: int) -> Tensor:
    """Radians per position for each pair of channels. Scalings differ in which pairs they slow."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    trained = torch.pow(config.rope_theta, exponents).reciprocal()
    slowed = trained / config.factor
    match config.rope_type:
        case "linear":
            return slowed
        case "llama3":
            return torch.lerp(trained, slowed, _llama3_share_slowed(config, trained))
        case "yarn":
            return torch.lerp(trained, slowed, _yarn_share_slowed(config, head_dim))
        case _:  # dynamic scaling only begins beyond the longest context that we accept
            return trained


def _llama3_share_slowed(config: RopeConfig, frequencies: Tensor) -> Tensor:
    turns = frequencies * config.original_max_position_embeddings / math.tau
    width = max(config.high_freq_factor - config.low_freq_factor, 1e-6)
    return ((config.high_freq_factor - turns) / width).clamp(0, 1)


def _yarn_share_slowed(config: RopeConfig, head_dim: int) -> Tensor:
    def pair_that_makes(turns: float) -> float:
        positions_per_radian = config.original_max_position_embeddings / (turns * math.tau)
        return head_dim / 2 * math.log(positions_per_radian, config.rope_theta)

    first, last = pair_that_makes(config.beta_fast), pair_that_makes(config.beta_slow)
    if config.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return ((torch.arange(head_dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _yarn_magnitude(config: RopeConfig) -> float:
    if config.attention_factor is not None:
        return config.attention_factor
    growth = 0.1 * math.log(max(config.factor, 1.0))
    if config.mscale and config.mscale_all_dim:
        return (1 + growth * config.mscale) / (1 + growth * config.mscale_all_dim)
    return 1 + growth
