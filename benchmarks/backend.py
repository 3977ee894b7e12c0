"""The backend's speed beside transformers, its engine's overhead and its memory, in one run."""

import json
from dataclasses import asdict, dataclass
from importlib.metadata import version

import click

from backend.errors import StartupError
from backend.model.checkpoint import resolve_checkpoint
from benchmarks.contenders import CONTENDERS
from benchmarks.memory import Memory, MemoryLoad, measure_memory
from benchmarks.overhead import Overhead, measure_overhead
from benchmarks.prompts import PromptMaker
from benchmarks.speed import Speed, Work, measure_speed
from workbench.commands.up import DEFAULT_MODEL


@dataclass(frozen=True, slots=True)
class Sizes:
    batch: int = 16
    context: int = 128
    new_tokens: int = 24
    prefill: int = 512
    crowd: int = 256
    crowd_new_tokens: int = 256
    long_prompt: int = 2040


TINY = Sizes(batch=2, context=8, new_tokens=4, prefill=16, crowd=4, crowd_new_tokens=4, long_prompt=24)


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    threads: int
    versions: dict[str, str]
    sizes: Sizes
    speed: list[Speed]
    overhead: Overhead
    memory: Memory


def run(model: str, threads: int, repeats: int, sizes: Sizes) -> Report:
    folder = resolve_checkpoint(model)
    make = PromptMaker(folder).make
    works = [
        Work(f"Decode, {sizes.batch} at once", make(sizes.batch, sizes.context), sizes.new_tokens, 1.8),
        Work("Decode, alone", make(1, sizes.context), sizes.new_tokens, 1.5),
        Work(f"Prefill, {sizes.prefill} tokens", make(1, sizes.prefill), 1, 1.1),
    ]
    # A short request takes exactly one block, so the crowd fills the pool with all of it running.
    load = MemoryLoad(make(2, sizes.long_prompt), make(sizes.crowd, 8), new_tokens=8, num_blocks=sizes.crowd)
    return Report(
        model,
        threads,
        {name: version(name) for name in ("torch", "transformers")},
        sizes,
        measure_speed(folder, threads, works, repeats),
        measure_overhead(folder, make(sizes.crowd, sizes.context), sizes.crowd_new_tokens, repeats),
        measure_memory(folder, threads, load),
    )


def render(report: Report) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in report.versions.items())
    overhead, memory = report.overhead, report.memory
    lines = [
        f"{report.model}, float32, {report.threads} threads, {versions}\n",
        f"{'Tokens/s':<22}{''.join(f'{name:>16}' for name in CONTENDERS)}   ratio  target        tokens",
        *map(_speed_line, report.speed),
        f"\nScheduling and output, {overhead.sequences} sequences: {overhead.us_per_token:.1f} µs a token, "
        f"limit {overhead.target_us:.0f}: {_verdict(overhead.us_per_token < overhead.target_us)}",
        f"Peak RSS: {memory.peak_rss_bytes / 1e6:,.0f} MB, limit {memory.limit_bytes / 1e6:,.0f}: "
        f"{_verdict(memory.peak_rss_bytes <= memory.limit_bytes)} "
        f"(weights {memory.weights_bytes / 1e6:,.0f} MB, KV pool {memory.touched_pool_bytes / 1e6:,.0f} MB, "
        f"{memory.peak_pool_usage:.0%} full, up to {memory.peak_running} running)",
    ]
    return "\n".join(lines)


def _speed_line(row: Speed) -> str:
    rates = "".join(f"{row.tokens_per_s[name]:>16,.1f}" for name in CONTENDERS)
    target = f"{row.target_ratio} {_verdict(row.ratio >= row.target_ratio)}"
    return f"{row.work:<22}{rates}{row.ratio:>8.2f}  {target:<14}{'agree' if row.tokens_agree else 'DIFFER'}"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default=DEFAULT_MODEL, help="Hub name or folder.")
@click.option("--threads", default=2, type=click.IntRange(min=1), help="CPU threads for each contender.")
@click.option("--repeats", default=3, type=click.IntRange(min=1), help="Runs behind each median.")
@click.option("--tiny", is_flag=True, help="Only check that it works; the figures mean nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every repeat, in place of the table.")
def main(model: str, threads: int, repeats: int, tiny: bool, as_json: bool) -> None:
    try:
        report = run(model, threads, repeats, TINY if tiny else Sizes())
    except StartupError as error:
        raise click.ClickException(str(error)) from error
    click.echo(json.dumps(asdict(report), indent=2) if as_json else render(report))
    if not all(row.tokens_agree for row in report.speed):
        raise click.ClickException("the contenders' greedy tokens differ")


if __name__ == "__main__":
    main()
