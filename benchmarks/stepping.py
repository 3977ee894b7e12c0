"""The overlap scheduler and n-gram speculation beside plain steps: python -m benchmarks.stepping"""

import asyncio
import statistics
import time
from typing import Any

import aiohttp
import click

from workbench import stack
from workbench.commands.up import DEFAULT_MODEL
from workbench.processes import Processes

MODES = {
    "plain": ["--scheduler", "plain"],
    "overlap": ["--scheduler", "overlap"],
    "speculation": ["--scheduler", "plain", "--speculative-tokens", "4"],
}
_PASSAGE = (
    "The harbour opens at six, and the first ferry leaves for the northern islands twenty minutes later. "
    "Passengers with bicycles board last, through the lower gate, and should keep their tickets. "
    "In winter the second crossing is cancelled whenever the wind turns east."
)
# Prompts that are sent together.
WORK = {
    "16 at once": [f"Chapter {number}. Once upon a time" for number in range(16)],
    "alone, new text": ["Here is how to bake bread."],
    "alone, copying": [f"Original: {_PASSAGE}\nExact copy: The harbour"],
}


async def _run(address: str, prompts: list[str], tokens: int) -> tuple[float, list[str]]:
    """Tokens a second, and the texts."""

    async def complete(session: aiohttp.ClientSession, prompt: str) -> str:
        body: dict[str, Any] = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        async with session.post(f"http://{address}/v1/completions", json=body) as response:
            response.raise_for_status()
            return str((await response.json())["choices"][0]["text"])

    async with aiohttp.ClientSession() as session:
        start = time.monotonic()
        texts = await asyncio.gather(*(complete(session, prompt) for prompt in prompts))
        return len(prompts) * tokens / (time.monotonic() - start), texts


@click.command(context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--tokens", type=click.IntRange(1), default=48)
@click.option("--repeats", type=click.IntRange(1), default=3)
def main(model: str, tokens: int, repeats: int) -> None:
    """Prints median tokens a second, over HTTP, in float32. Fails if the modes' greedy texts differ."""
    common = ["--model", model, "--dtype", "float32", *stack.child_flags("error")]
    common += ["--kv-cache-memory-bytes", "512Mi", "--gpu-memory-utilization", "0.3"]
    with Processes() as processes:
        addresses = stack.start_pods(processes, [[*common, *flags] for flags in MODES.values()])
        click.echo(f"| Tokens/s | {' | '.join(MODES)} |\n|{'---|' * (len(MODES) + 1)}")
        for name, prompts in WORK.items():
            for address in addresses:  # warms the kernels and caches the prompts
                asyncio.run(_run(address, prompts, 2))
            turns = [[asyncio.run(_run(each, prompts, tokens)) for each in addresses] for _ in range(repeats)]
            if any(texts != turns[0][0][1] for turn in turns for _, texts in turn):
                raise click.ClickException(f"the texts differ for '{name}'")
            rates = (statistics.median(rate for rate, _ in runs) for runs in zip(*turns, strict=True))
            click.echo(f"| {name} | {' | '.join(f'{rate:.1f}' for rate in rates)} |")


if __name__ == "__main__":
    main()
