"""What a checkpoint's config.json says about the network, and whether we can run it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from backend.errors import StartupError

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
ROPE_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")

# What a missing key means, where that depends on the family.
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
_FAMILY_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": {**_QWEN_DEFAULTS, "head_dim": 128},
}

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class RopeConfig(msgspec.Struct, frozen=True):
    rope_type: str
    rope_theta: _Positive
    original_max_position_embeddings: _Count
    factor: _Positive = 1.0
    partial_rotary_factor: float = 1.0
    # llama3
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    # yarn
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, how many positions a token sees; None is all
    max_positions: int
    norm_epsilon: float
    rope: RopeConfig
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    saved_dtype: str | None

    @property
    def num_layers(self) -> int:
        return len(self.windows)


class _ConfigFile(msgspec.Struct):
    model_type: str
    vocab_size: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Count
    num_attention_heads: _Count
    max_position_embeddings: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: _Count | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    rope_theta: _Positive = 10_000.0
    partial_rotary_factor: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json_object(path)
    _check_family(raw)
    try:
        return _interpret(msgspec.convert(_FAMILY_DEFAULTS[raw["model_type"]] | raw, _ConfigFile))
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not a valid model configuration: {error}") from error


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def _check_family(raw: dict[str, Any]) -> None:
    family, declared = str(raw.get("model_type")), raw.get("architectures")
    name = declared[0] if declared and isinstance(declared, list) else ARCHITECTURES.get(family, family)
    if name != ARCHITECTURES.get(family) or family not in ARCHITECTURES:
        raise StartupError(
            f"architecture {name!r} (model type {family!r}) is not supported; "
            f"use one of {', '.join(ARCHITECTURES.values())}"
        )
    if quantisation := raw.get("quantization_config") or raw.get("quantization"):
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
        raise StartupError(
            f"quantised models ({method or 'unnamed method'}) are not supported; use 16- or 32-bit weights"
        )


def _interpret(file: _ConfigFile) -> ModelConfig:
    family = file.model_type
    if file.hidden_act not in ("silu", "swish"):
        raise StartupError(f"activation {file.hidden_act!r} is not supported; only silu is")
    num_kv_heads = file.num_key_value_heads or file.num_attention_heads
    if file.num_attention_heads % num_kv_heads:
        raise StartupError("num_attention_heads in config.json is not a multiple of num_key_value_heads")
    attention_bias = file.attention_bias and family in ("llama", "qwen3")
    rope = _rope(file)
    return ModelConfig(
        vocab_size=file.vocab_size,
        hidden_size=file.hidden_size,
        intermediate_size=file.intermediate_size,
        num_heads=file.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=file.head_dim or file.hidden_size // file.num_attention_heads,
        windows=_windows(file),
        max_positions=_max_positions(file.max_position_embeddings, rope),
        norm_epsilon=file.rms_norm_eps,
        rope=rope,
        tied_embeddings=file.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=file.mlp_bias and family == "llama",
        qk_norm=family == "qwen3",
        saved_dtype=file.dtype or file.torch_dtype,
    )


def _windows(file: _ConfigFile) -> tuple[int | None, ...]:
    layers = range(file.num_hidden_layers)
    if file.model_type == "llama" or (file.model_type != "mistral" and not file.use_sliding_window):
        return (None,) * len(layers)
    if file.layer_types is not None:
        if len(file.layer_types) != len(layers):
            raise StartupError("layer_types in config.json does not have one entry for each layer")
        return tuple(
            file.sliding_window if kind == "sliding_attention" else None for kind in file.layer_types
        )
    first_windowed = 0 if file.model_type == "mistral" else file.max_window_layers
    return tuple(file.sliding_window if layer >= first_windowed else None for layer in layers)


def _rope(file: _ConfigFile) -> RopeConfig:
    spelled = file.rope_scaling or file.rope_parameters or {}
    given = {key: value for key, value in spelled.items() if value is not None}
    if any(isinstance(value, dict) for value in given.values()):
        raise StartupError("RoPE parameters that differ by layer type are not supported")
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": file.rope_theta,
        "original_max_position_embeddings": file.max_position_embeddings,
        "partial_rotary_factor": file.partial_rotary_factor or 1.0,
    }
    rope = msgspec.convert(defaults | given, RopeConfig)
    if rope.rope_type not in ROPE_KINDS:
        raise StartupError(
            f"RoPE scaling {rope.rope_type!r} is not supported; use one of {', '.join(ROPE_KINDS)}"
        )
    if rope.partial_rotary_factor != 1:
        raise StartupError("a partial_rotary_factor other than 1 is not supported")
    if rope.rope_type == "yarn" and "factor" not in given:
        factor = file.max_position_embeddings / rope.original_max_position_embeddings
        return msgspec.structs.replace(rope, factor=factor)
    return rope


def _max_positions(declared: int, rope: RopeConfig) -> int:
    # Dynamic scaling gets no extension: past the declared length its frequencies change with every
    # token, so a cached key would depend on how the sequence had been chunked.
    if rope.rope_type in ("linear", "yarn"):
        return max(declared, int(rope.original_max_position_embeddings * rope.factor))
    return declared
