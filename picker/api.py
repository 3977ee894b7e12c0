"""The public API for scorers of your own. Everything else under `picker` may change.

Register a `ScorerFactory` in the entry-point group `tokenway.scorers`; its name is the plugin's type.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

__all__ = ["Pod", "Request", "Scorer", "ScorerFactory"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    model: str | None
    prompt_tokens: int  # estimated, unless the prompt is token ids
    max_output_tokens: int | None
    priority: int
    headers: Mapping[str, str]  # lower-case names


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod:
    address: str  # ip:port
    labels: Mapping[str, str]
    cached_tokens: int  # of this request's prompt
    requests_in_flight: int
    prefill_tokens_in_flight: int
    decode_tokens_in_flight: int
    waiting: int  # requests in its queue
    kv_usage: float  # 0 to 1


# One score for each pod, from 0 to 1, the best. It runs on the event loop, so it must not block.
Scorer = Callable[[Request, Sequence[Pod]], Sequence[float]]
# Takes the plugin's `parameters`. Raising refuses the configuration. It may be called more than once.
ScorerFactory = Callable[[Mapping[str, Any]], Scorer]
