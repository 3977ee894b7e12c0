import math

import pytest

from picker.latency.costs import Costs
from picker.load.demand import Hints
from picker.routing.headroom import LIFTED_AFTER_SECONDS, MOST_EXCESS_SECONDS, Headroom
from tests.picker.fixtures import new_router, scrape, tokens

LOW, HIGH = 0, 1


def offer(headroom, pods, load, start, seconds, priorities=(LOW, HIGH), queued=0):
    """Ten requests a second, which together need `load` of the pods' time."""
    for tick in range(10 * seconds):
        priority, now = priorities[tick % len(priorities)], start + tick / 10
        headroom.note_arrival(priority, load * len(pods) / 10, pods, queued, now)
    return now


@pytest.mark.parametrize("pods", [1, 8])
@pytest.mark.parametrize(
    ("load", "priorities", "applies"), [(0.8, (LOW, HIGH), False), (2, (LOW,), False), (2, (LOW, HIGH), True)]
)
def test_it_applies_only_under_overload_and_below_a_priority_that_is_in_use(pods, load, priorities, applies):
    headroom = Headroom()
    now = offer(headroom, new_router(pods).pool.ready, load, 0, 60, priorities)
    assert (headroom.applies_to(LOW, now), headroom.applies_to(HIGH, now)) == (applies, False)


def test_one_huge_prompt_is_no_overload():
    headroom, pods = Headroom(), new_router(8).pool.ready
    now = offer(headroom, pods, 0.5, 0, 5)
    headroom.note_arrival(LOW, 600, pods, 0, now)
    assert not headroom.applies_to(LOW, now)


def test_the_queue_that_it_caused_does_not_keep_it_in_force():
    headroom, pods = Headroom(), new_router(8).pool.ready
    now = offer(headroom, pods, 3, 0, 600)
    recovery = math.ceil(4 * MOST_EXCESS_SECONDS + LIFTED_AFTER_SECONDS)
    assert not headroom.applies_to(LOW, offer(headroom, pods, 0.5, now, recovery, queued=1000))


def test_a_pod_takes_as_much_prefill_as_its_higher_replies_have_in_hand():
    router, headroom = new_router(), Headroom()
    [pod] = router.pool.ready
    scrape(pod, 0, kv_capacity_tokens=400_000)
    now = offer(headroom, [pod], 2, 0, 10)
    assert headroom.prefill_allowance(LOW, pod, now) == math.inf
    reply = router.route(tokens(100), None, now, Hints(priority=HIGH))
    assert headroom.prefill_allowance(LOW, pod, now) == 0
    reply.hear(20, now)
    early, late = (headroom.prefill_allowance(LOW, pod, now + seconds) for seconds in (0.1, 0.3))
    assert 20 * Costs().step < late == pytest.approx(early - 0.2)
    assert headroom.prefill_allowance(HIGH, pod, now) == math.inf
