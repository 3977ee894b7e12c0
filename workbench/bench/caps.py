"""Cuts a workload down to what a small model can take."""

from workbench.workloads.request import TraceRequest


def capped(request: TraceRequest, prompt_tokens: int | None, output_tokens: int | None) -> TraceRequest:
    """Keeps the start of the prompt, so that what was shared still is."""
    total = room = min(request.prompt_tokens, prompt_tokens or request.prompt_tokens)
    blocks = []
    for block in request.blocks:
        if room > 0:
            blocks.append(block._replace(tokens=min(block.tokens, room)))
        room -= block.tokens
    output = min(request.output_tokens, output_tokens or request.output_tokens)
    return request._replace(blocks=tuple(blocks), prompt_tokens=total, output_tokens=output)
