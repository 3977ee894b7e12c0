"""Small runs of the overload benchmark. Each target is missed without the queue, so it tests the queue."""

import pytest

from benchmarks.overload import GREEDY, LIGHT_LOAD, MODEST, WORKLOADS, fair_share_kept, simulate

MULTI_TURN = WORKLOADS["multi-turn"]._replace(requests=1800)


def test_high_priority_stays_on_target_at_twice_capacity():
    requests = MULTI_TURN.at_load(2, 5)
    (queued, waited), (unqueued, _) = (simulate(requests, 5, queue=queue) for queue in (True, False))
    assert queued.requests == len(requests) and waited > 0
    assert queued.on_target_share_by_priority[1] >= 0.9 > unqueued.on_target_share_by_priority[1]


def test_nothing_waits_below_capacity_though_priorities_differ():
    summary, waited = simulate(MULTI_TURN.at_load(LIGHT_LOAD, 5), 5, queue=True)
    assert (waited, list(summary.on_target_share_by_priority)) == (0, [1, 0])


@pytest.mark.parametrize("tenant", [MODEST, GREEDY], ids=lambda tenant: tenant.name)
def test_a_flood_of_long_prompts_leaves_an_equal_tenant_its_share(tenant):
    queued, unqueued = (fair_share_kept(tenant, 1, 90, 5, queue=queue) for queue in (True, False))
    assert queued >= 0.9 > unqueued
