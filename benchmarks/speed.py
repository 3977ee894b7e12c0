"""Tokens a second, with the contenders taking turns so that a slow spell of the machine hits them all."""

import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks.contenders import CONTENDERS, OURS, Contender, Prompts, Reply

_WARM_UP_TOKENS = 2


@dataclass(frozen=True, slots=True)
class Work:
    name: str
    prompts: Prompts
    new_tokens: int  # with 1 the prefill is timed, and with more the decode
    target_ratio: float


@dataclass(frozen=True, slots=True)
class Speed:
    work: str
    tokens_per_s: dict[str, float]  # medians, by contender
    repeats: dict[str, list[float]]
    ratio: float  # ours to the best of the others
    target_ratio: float
    tokens_agree: bool


def measure_speed(folder: Path, threads: int, works: Sequence[Work], repeats: int) -> list[Speed]:
    # A process each: two OpenMP teams in one process slow each other down, even while one is idle.
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in CONTENDERS}
        warming = [worker.submit(_warm_up, name, folder, threads, works) for name, worker in workers.items()]
        for each in warming:
            each.result()
        return [_race(dict(workers), folder, threads, work, repeats) for work in works]


def _race(workers: dict[str, Executor], folder: Path, threads: int, work: Work, repeats: int) -> Speed:
    rates: dict[str, list[float]] = {name: [] for name in workers}
    answers = []
    for repeat in range(repeats):
        print(f"{work.name}: repeat {repeat + 1} of {repeats}", file=sys.stderr)
        for name, worker in workers.items():
            replies = worker.submit(_generate, name, folder, threads, work).result()
            rates[name].append(decode_rate(replies) if work.new_tokens > 1 else _prefill_rate(work, replies))
            answers.append([reply.tokens for reply in replies])
    medians = {name: median(each) for name, each in rates.items()}
    ratio = medians[OURS] / max(rate for name, rate in medians.items() if name != OURS)
    agree = all(answer == answers[0] for answer in answers)
    return Speed(work.name, medians, rates, ratio, work.target_ratio, agree)


def decode_rate(replies: Sequence[Reply]) -> float:
    """Counts only the steps in which every sequence decodes: after the last prefill, up to the first end."""
    all_started = max(reply.seconds[0] for reply in replies)
    first_to_end = min(replies, key=lambda reply: reply.seconds[-1])
    steps = [at for at in first_to_end.seconds if at >= all_started]
    return len(replies) * (len(steps) - 1) / (steps[-1] - steps[0])


def _prefill_rate(work: Work, replies: Sequence[Reply]) -> float:
    return sum(map(len, work.prompts)) / max(reply.seconds[0] for reply in replies)


@cache
def _contender(name: str, folder: Path, threads: int) -> Contender:
    return CONTENDERS[name](folder, threads)


def _warm_up(name: str, folder: Path, threads: int, works: Sequence[Work]) -> None:
    """Short, since all do it at once. What it leaves cold is one slow repeat, which the median drops."""
    _contender(name, folder, threads).generate([works[0].prompts[0][:8]], _WARM_UP_TOKENS)


def _generate(name: str, folder: Path, threads: int, work: Work) -> list[Reply]:
    return _contender(name, folder, threads).generate(work.prompts, work.new_tokens)
