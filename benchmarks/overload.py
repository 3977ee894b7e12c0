"""Priorities and tenants on a full pool, in virtual time: python -m benchmarks.overload [TRACES]"""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from random import Random
from typing import NamedTuple

import click

from picker.routing.policies import DEFAULT_POLICY, POLICIES
from workbench.report import Summary, summarise
from workbench.results import Result
from workbench.simulator.pod import PodSpec
from workbench.simulator.replay import PickerSetup, Replay, replay
from workbench.workloads.errors import WorkloadError
from workbench.workloads.request import Block, TraceRequest, at_rate, with_high_priority
from workbench.workloads.traces import load_workload

PODS = 8
HIGH_PRIORITY_SHARE = 0.25


class Workload(NamedTuple):
    source: str
    capacity: float  # req/s on PODS pods, from benchmarks.routing
    requests: int
    skip: int = 0


MULTI_TURN = Workload("multi-turn", 42, 3000)
CONVERSATION = Workload("mooncake_conversation.jsonl", 10, 1500, 2800)


class Tenant(NamedTuple):
    name: str
    prompt_tokens: int  # the mean
    rate_per_pod: float


# A pod computes about 28,000 prompt tokens a second.
FLOOD = Tenant("flood", 32_000, 2.5)
MODEST, GREEDY = Tenant("modest", 2000, 4.0), Tenant("greedy", 2000, 10.0)


def summary_of(requests: Sequence[TraceRequest], pods: int, seed: int, *, queue: bool) -> Summary:
    setup = PickerSetup(queue=queue)
    return summarise(replay(requests, [PodSpec()] * pods, POLICIES[DEFAULT_POLICY](), seed, setup=setup))


def fair_share_kept(tenant: Tenant, pods: int, seconds: float, seed: int, *, queue: bool) -> float:
    """Its tokens served beside FLOOD, over the lesser of what it asked for and half of all served."""
    run = Replay([PodSpec()] * pods, POLICIES[DEFAULT_POLICY](), seed, PickerSetup(queue=queue))
    requests = _traffic((tenant, FLOOD), pods, seconds, Random(seed))
    # Only the second half counts, and nothing is drained: before the pool is full, and once the flood
    # has stopped, any order serves everyone.
    half = len(requests) // 2
    for request in requests[:half]:
        run.submit(request)
    run.results.clear()
    for request in requests[half:]:
        run.submit(request)
    served = _tokens_by_tenant(result for result in run.results if result.seconds is not None)
    return served[tenant.name] / min(_tokens_by_tenant(requests[half:])[tenant.name], served.total() / 2)


def _traffic(tenants: Sequence[Tenant], pods: int, seconds: float, random: Random) -> list[TraceRequest]:
    requests, ids = [], count()
    for name, mean_tokens, rate_per_pod in tenants:
        at = 0.0
        while (at := at + random.expovariate(rate_per_pod * pods)) < seconds:
            prompt, output = round(mean_tokens * random.uniform(0.5, 1.5)), random.randint(10, 50)
            requests.append(TraceRequest(at, (Block(next(ids), prompt),), prompt, output, tenant=name))
    return sorted(requests)


def _tokens_by_tenant(requests: Iterable[TraceRequest | Result]) -> Counter[str]:
    tokens = Counter[str]()
    for request in requests:
        tokens[request.tenant] += request.prompt_tokens + request.output_tokens
    return tokens


def _shares_on_target(workload: Workload, seeds: range, *, queue: bool) -> list[float]:
    """High and low priority at twice capacity, then everyone at capacity."""
    rows = []
    for seed in seeds:
        requests = load_workload(workload.source, requests=workload.requests, skip=workload.skip, seed=seed)
        doubled = with_high_priority(at_rate(requests, 2 * workload.capacity), HIGH_PRIORITY_SHARE, seed)
        overloaded = summary_of(doubled, PODS, seed, queue=queue)
        full = summary_of(at_rate(requests, workload.capacity), PODS, seed, queue=queue)
        rows.append([*overloaded.on_target_share_by_priority.values(), full.on_target_share])
    return [sum(column) / len(column) for column in zip(*rows, strict=True)]


@click.command(help=__doc__)
@click.argument("traces", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--runs", type=click.IntRange(1), default=2, show_default=True, help="Seeds, averaged.")
@click.option("--first-seed", type=click.IntRange(0), default=1, show_default=True)
def main(traces: Path | None, runs: int, first_seed: int) -> None:
    logging.disable(logging.WARNING)
    seeds = range(first_seed, first_seed + runs)
    workloads = [CONVERSATION._replace(source=str(traces / CONVERSATION.source))] if traces else []
    click.echo("| Simulated | Measure | Queue | No queue |\n|---|---|---|---|")
    measures = ("High priority at twice capacity", "The rest", "All at capacity")
    for workload in [*workloads, MULTI_TURN]:
        try:
            columns = [_shares_on_target(workload, seeds, queue=queue) for queue in (True, False)]
        except WorkloadError as error:
            raise click.ClickException(str(error)) from None
        for measure, queued, unqueued in zip(measures, *columns, strict=True):
            click.echo(f"| {Path(workload.source).stem} | {measure} | {queued:.1%} | {unqueued:.1%} |")
    for tenant in (MODEST, GREEDY):
        queued, unqueued = (
            fair_share_kept(tenant, 4, 90, first_seed, queue=queue) for queue in (True, False)
        )
        click.echo(f"| flood | Fair share kept by a {tenant.name} tenant | {queued:.1%} | {unqueued:.1%} |")


if __name__ == "__main__":
    main()
