"""Small runs of the overload benchmark. Each also fails without the queue, so it tests the queue."""

import pytest

from benchmarks.overload import (
    GREEDY,
    HIGH_PRIORITY_SHARE,
    MODEST,
    MULTI_TURN,
    PODS,
    fair_share_kept,
    summary_of,
)
from workbench.workloads.request import at_rate, with_high_priority
from workbench.workloads.traces import load_workload


def test_high_priority_stays_on_target_at_twice_capacity():
    requests = at_rate(load_workload(MULTI_TURN.source, requests=1800, seed=5), 2 * MULTI_TURN.capacity)
    requests = with_high_priority(requests, HIGH_PRIORITY_SHARE, 5)
    queued, unqueued = (summary_of(requests, PODS, 5, queue=queue) for queue in (True, False))
    assert queued.requests == len(requests)
    assert queued.on_target_share_by_priority[1] >= 0.9 > unqueued.on_target_share_by_priority[1]


@pytest.mark.parametrize("tenant", [MODEST, GREEDY], ids=lambda tenant: tenant.name)
def test_a_flood_of_long_prompts_leaves_an_equal_tenant_its_share(tenant):
    queued, unqueued = (fair_share_kept(tenant, 1, 90, 5, queue=queue) for queue in (True, False))
    assert queued >= 0.9 > unqueued
