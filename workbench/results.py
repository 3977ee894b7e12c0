"""What happened to one request, in simulate and bench alike, and whether that was on target."""

from typing import NamedTuple

from backend.model.simulated import SimulatedPod, StepTiming

TTFT_ALLOWANCE_SECONDS = 1.0
TPOT_TARGET_SECONDS = 0.05
ON_TARGET_SHARE = 0.9  # of requests, at a pool's capacity
_FULL_SPEED, _STEP_TOKENS = StepTiming(), SimulatedPod().max_num_batched_tokens


def ttft_target(prompt_tokens: int) -> float:
    """A second, plus twice the prompt's cold prefill on an idle full-speed simulated pod."""
    further_steps = (prompt_tokens - 1) // _STEP_TOKENS
    cold = _FULL_SPEED.seconds(prompt_tokens, prompt_tokens**2 / 2, 0) + further_steps * _FULL_SPEED.step_s
    return TTFT_ALLOWANCE_SECONDS + 2 * cold


class Result(NamedTuple):
    prompt_tokens: int
    cached_tokens: int = 0
    output_tokens: int = 0
    ttft: float | None = None  # None if it did not stream
    seconds: float | None = None  # None if it failed
    pod: int | None = None
    priority: int = 0
    tenant: str = ""

    @property
    def tpot(self) -> float | None:
        if self.ttft is None or self.seconds is None or self.output_tokens < 2:
            return None
        return (self.seconds - self.ttft) / (self.output_tokens - 1)

    @property
    def on_target(self) -> bool:
        if self.seconds is None:
            return False
        first_token = ttft_target(self.prompt_tokens)
        if self.ttft is None:  # its client sees only the end, so the two allowances are pooled
            return self.seconds <= first_token + TPOT_TARGET_SECONDS * (self.output_tokens - 1)
        return self.ttft <= first_token and (self.tpot or 0) <= TPOT_TARGET_SECONDS
