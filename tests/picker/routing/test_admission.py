import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.errors import RejectedError
from picker.load.demand import Hints, Targets
from picker.pool.report import ServedModels
from picker.pool.spec import EndpointSpec
from picker.routing.admission import OVERTAKING_SECONDS, Admission
from picker.routing.config.loader import load_config
from picker.routing.dispatch import Outcome
from picker.routing.queue_limits import QueueLimits
from tests.picker.fixtures import address, new_router, tokens


class Desk:
    """Pods that each take one request at a time."""

    def __init__(self, pods=1, **limits):
        self.router = new_router(pods)
        self.admission = Admission(
            self.router, QueueLimits(has_room=lambda pod: not pod.ledger.requests, **limits)
        )
        self.running, self.served, self.refused, self.now = [], [], {}, 0.0

    def submit(self, name, size=10, model=None, first=0, **hints):
        def decided(decision):
            assert name not in self.served and name not in self.refused
            if isinstance(decision, RejectedError):
                self.refused[name] = decision.code
            else:
                self.served.append(name)
                self.running.append(decision)

        payload = tokens(size, first, model=model, max_output_tokens=1)
        return self.admission.submit(
            payload, None, self.now, Hints(**hints), size_bytes=size, on_decision=decided
        )

    def finish(self, count=1):
        while self.running and count:
            self.router.finish(self.running.pop(0), Outcome.COMPLETED, None, self.now)
            self.admission.pump(self.now)
            count -= 1

    def wait(self, seconds):
        self.now += seconds
        self.admission.pump(self.now)


def test_tenants_share_by_tokens():
    desk = Desk()
    for number in range(100):
        desk.submit(("long", number), 999, tenant="long")
        desk.submit(("short", number), 99, tenant="short")
    desk.finish(55)
    assert Counter(name for name, _ in desk.served[1:]) == {"long": 5, "short": 50}


def test_a_pod_that_has_not_said_its_size_gets_the_backlog_a_little_at_a_time():
    desk = Desk()
    desk.admission.limits = QueueLimits(has_room=lambda pod: desk.now > 0)
    for number in range(100):
        desk.submit(number)
    desk.wait(1)
    assert len(desk.served) == 8
    desk.wait(1)
    assert len(desk.served) == 16


def test_a_released_request_is_routed_by_what_is_left_of_its_target():
    desk = Desk()
    for name, ttft in (("first", 5), ("late", 2), ("second", 5)):
        desk.submit(name, targets=Targets(ttft, 0.05))
    assert desk.running[0].demand.targets == Targets(5, 0.05)
    desk.wait(3)
    desk.finish()
    assert 0 < desk.running[0].demand.targets.ttft < 0.01
    desk.finish()
    demand = desk.running[0].demand
    assert (demand.hints.queued_seconds, demand.targets) == (3, Targets(2, 0.05))


def test_a_released_request_goes_to_the_pod_with_room_however_warm_the_other():
    desk = Desk(2)
    desk.submit("short", 2)
    desk.submit("long", 20_000)
    while not all(pod.ledger.requests for pod in desk.router.pool.ready):
        desk.submit(len(desk.served))
    desk.submit("again", 20_000)
    desk.submit("later", 20_000)
    while "again" not in desk.served:
        desk.finish()
    assert desk.running[-1].endpoint.ledger.requests == 1 and "later" not in desk.served


def test_a_full_queue_pushes_out_the_flooder():
    desk = Desk(max_requests=3)
    for number in range(5):
        desk.submit(number, tenant="flood")
    desk.submit("quiet", tenant="quiet")
    desk.submit("urgent", tenant="flood", priority=1)
    assert desk.refused == dict.fromkeys([4, 3, 2], "queue_full")
    assert [(row["priority"], row["requests"]) for row in desk.admission.summary()] == [
        (1, 1),
        (0, 1),
        (0, 1),
    ]


def test_a_full_model_holds_up_no_other():
    desk = Desk(2)
    for pod, model in zip(desk.router.pool.ready, "ab", strict=True):
        pod.models = ServedModels(frozenset(model))
    for name in ("b1", "a1", "a2", "b2", "c1"):
        desk.submit(name, model=name[0], priority=name == "a2")
    desk.finish()
    assert (desk.served, desk.refused) == (["b1", "a1", "b2"], {"c1": "model_not_found"})


def test_waiting_for_a_first_pod_has_its_own_limit():
    desk = Desk(0, empty_pool_seconds=100, timeout_seconds=10)
    desk.submit("early")
    desk.wait(50)
    desk.submit("first")
    desk.submit("second")
    desk.wait(50)
    desk.router.pool.update([EndpointSpec(address(0))], desk.now)
    desk.wait(1)
    assert (desk.served, desk.refused) == (["first"], {"early": "no_endpoints"})
    desk.wait(10)
    assert desk.refused["second"] == "queue_timeout"


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 70)), max_size=20))
def test_one_tenant_goes_by_priority_then_deadline_then_arrival(requests):
    desk = Desk()
    desk.submit("running")
    for number, (priority, ttft) in enumerate(requests):
        desk.submit((-priority, min(ttft, 60), number), priority=priority, targets=Targets(ttft))
    desk.finish(len(requests))
    assert desk.served[1:] == sorted(desk.served[1:]) and len(desk.served) == len(requests) + 1


ACTIONS = st.sampled_from(["submit"] * 4 + ["finish", "cancel", "wait"])


@given(
    st.lists(st.tuples(ACTIONS, st.integers(1, 120), st.integers(-1, 1), st.sampled_from("abc")), max_size=60)
)
def test_every_request_is_decided_once_within_the_bounds(steps):
    desk, tickets, cancelled = Desk(2, max_requests=4, max_bytes=100), [], set()
    queue = desk.admission.queue
    for action, number, priority, tenant in steps:
        if action == "submit":
            tickets.append(desk.submit(len(tickets), number, priority=priority, tenant=tenant))
        elif action == "finish":
            desk.finish()
        elif action == "wait":
            desk.wait(number)
        elif tickets:
            if tickets[number % len(tickets)] in queue.tickets:
                cancelled.add(number % len(tickets))
            desk.admission.cancel(tickets[number % len(tickets)])
        assert len(queue.tickets) <= 4 and queue.size_bytes <= 100
        assert not queue.tickets or all(pod.ledger.requests for pod in desk.router.pool.ready)
        assert all(desk.now - each.arrived_at < 60 and each.hints.priority >= 0 for each in queue.tickets)
    desk.admission.close(desk.now)
    assert sorted([*desk.served, *desk.refused, *cancelled]) == list(range(len(tickets)))
    assert not (queue.lanes or queue.flows or queue.size_bytes)


LABEL_FILTER = b"""
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- {type: header-profile-handler, parameters: {headerName: zone, defaultProfile: a}}
- {type: by-label, name: in-a, parameters: {label: zone, validValues: [a]}}
- {type: by-label, name: in-b, parameters: {label: zone, validValues: [b]}}
- {type: by-label, name: in-c, parameters: {label: zone, validValues: [c]}}
schedulingProfiles:
- {name: a, plugins: [{pluginRef: in-a}]}
- {name: b, plugins: [{pluginRef: in-b}]}
- {name: c, plugins: [{pluginRef: in-c}]}
"""


def test_an_idle_pod_that_a_filter_rules_out_is_no_room_and_holds_up_nobody():
    desk = Desk(0)
    desk.router.policy = load_config(LABEL_FILTER).new_policy(None)
    specs = [EndpointSpec(address(number), labels={"zone": zone}) for number, zone in enumerate("bax")]
    desk.router.pool.update(specs, 0)
    for name in ("b1", "a1", "a2", "b2", "c1", "d1"):
        desk.submit(name, headers={"zone": name[0]})
    assert (desk.served, desk.refused) == (["b1", "a1"], {"c1": "no_candidates", "d1": "unknown_profile"})
    desk.finish()
    assert desk.served == ["b1", "a1", "b2"]
    assert [pod.ledger.requests for pod in desk.router.pool.ready] == [1, 1, 0]


@pytest.mark.parametrize(
    ("gap_seconds", "hints", "goes_first"),
    [
        (1, {}, "warm"),
        (OVERTAKING_SECONDS + 1, {}, "cold"),
        (1, {"tenant": "another"}, "cold"),
        (1, {"targets": Targets(60)}, "cold"),
    ],
)
def test_a_request_that_is_cached_on_the_free_pod_may_overtake_a_little(gap_seconds, hints, goes_first):
    desk = Desk(2)
    desk.submit("one", 5000, first=1)
    desk.submit("two", 5000, first=2)
    assert [pod.ledger.requests for pod in desk.router.pool.ready] == [1, 1]
    desk.submit("cold", 5100, first=2, **hints)
    desk.wait(gap_seconds)
    desk.submit("warm", 5100, first=1)
    desk.finish()
    assert desk.served[2:] == [goes_first]


def test_a_band_bounds_its_own_priority_only():
    config = load_config(
        b"apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\nplugins: [{type: queue-scorer}]\n"
        b"flowControl:\n  priorityBands: [{priority: 2, maxRequests: 1}, {priority: 1, maxBytes: 1k}]\n"
        b"  defaultPriorityBand: {maxBytes: 25, fairnessPolicyRef: any}"
    )
    assert ["fairnessPolicyRef" in each for each in config.warnings] == [True]
    desk = Desk(**config.queue_limits)
    desk.submit("running")
    for name in itertools.product(range(3), range(3)):
        desk.submit(name, priority=name[0])
    desk.submit("too large for its band", 26)
    assert list(desk.refused) == [(0, 2), (2, 1), (2, 2), "too large for its band"]


def test_flow_control_settings_become_limits():
    config = load_config(
        b"apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\nplugins: [{type: queue-scorer}]\n"
        b"flowControl: {maxBytes: 1Mi, maxRequests: 2k, defaultRequestTTL: 5s, noEndpointRequestTTL: 2m}"
    )
    assert QueueLimits(**config.queue_limits) == QueueLimits(2000, 2**20, 5, 120)
