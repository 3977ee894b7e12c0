"""Replays a workload through the picker's router.

The router learns only what it would behind Envoy: prompt text, tokens as they stream, usage at the
end, and scrapes as old as its interval makes them. It never sees an output length or a pod's spec.
"""

from collections.abc import Callable, Sequence
from random import Random

from picker.load.ledger import LeaseLimits
from picker.payloads.reply import Usage
from picker.payloads.request import Api, RequestPayload, Segment
from picker.pool.pool import Pool
from picker.pool.spec import EndpointSpec
from picker.routing.dispatch import Dispatch, Outcome
from picker.routing.policy import Policy
from picker.routing.router import SWEEP_INTERVAL_SECONDS, Router
from workbench.results import Result
from workbench.simulator.pod import Pod, PodSpec
from workbench.workloads.request import TraceRequest
from workbench.workloads.text import prompt_text

# Bytes per token vary by this much from block to block, so that the router has to estimate.
TEXT_UNEVENNESS = 0.15


class _Client:
    """Stands where Envoy would, between one request's pod and the router."""

    def __init__(
        self, replay: "Replay", router: Router, request: TraceRequest, dispatch: Dispatch, pod: int
    ) -> None:
        self._replay, self._router, self._request, self._pod = replay, router, request, pod
        self.dispatch = dispatch

    def streamed(self, tokens: int, now: float) -> None:
        if tokens > self.dispatch.seen_tokens:
            self.dispatch.hear(tokens - self.dispatch.seen_tokens, now)

    def finished(self, cached_tokens: int, now: float) -> None:
        request, dispatch = self._request, self.dispatch
        dispatch.hear(request.output_tokens - dispatch.seen_tokens if request.stream else 0, now)
        usage = Usage(request.prompt_tokens, request.output_tokens, cached_tokens)
        self._router.finish(dispatch, Outcome.COMPLETED, usage, now)
        ttft = None if dispatch.first_token_at is None else dispatch.first_token_at - request.at
        self._replay.record(
            Result(
                request.prompt_tokens, cached_tokens, request.output_tokens, ttft, now - request.at, self._pod
            )
        )


class Replay:
    def __init__(self, specs: Sequence[PodSpec], policy: Policy, seed: int = 0) -> None:
        self._seed = seed
        self._scrape_interval = policy.scrape_interval_seconds
        self.now = self._next_sweep = self._next_scrape = 0.0
        self.router = Router(Pool(LeaseLimits()), policy, Random(seed))
        self.routers = [self.router]  # more when pickers are replicated
        self.pods: list[Pod] = []
        self.results: list[Result] = []  # in the order of finishing
        self.misses = 0
        for spec in specs:
            self.add_pod(spec)

    def add_pod(self, spec: PodSpec) -> None:
        self.pods.append(Pod(spec, Random(self._seed * 1000 + len(self.pods))))
        for router in self.routers:
            router.pool.update([EndpointSpec(f"pod:{index}") for index in range(len(self.pods))], self.now)

    def submit(self, request: TraceRequest, picker: int = 0) -> None:
        router = self.routers[picker]
        self.advance(request.at)
        prompt = (Segment(prompt_text(request, self._seed, TEXT_UNEVENNESS)),)
        payload = RequestPayload(Api.COMPLETIONS, (prompt,), stream=request.stream)
        dispatch = router.route(payload, None, self.now)
        index = int(dispatch.endpoint.address.partition(":")[2])
        if self.pods[index].fits(request):
            self.pods[index].submit(request, _Client(self, router, request, dispatch, index), self.now)
        else:
            router.finish(dispatch, Outcome.CLIENT_ERROR, None, self.now)
            self.record(Result(request.prompt_tokens, pod=index))

    def record(self, result: Result) -> None:
        self.results.append(result)
        self.misses += not result.on_target

    def advance(self, until: float) -> None:
        while until > self.now:
            if not any(pod.busy for pod in self.pods):
                # Nothing changes while all are idle, so only the last round of upkeep matters.
                skip_to = until - max(self._scrape_interval, SWEEP_INTERVAL_SECONDS)
                self._next_sweep = max(self._next_sweep, skip_to)
                self._next_scrape = max(self._next_scrape, skip_to)
            self.now = min(until, self._next_sweep, self._next_scrape)
            for pod in self.pods:
                pod.advance(self.now)
            if self.now >= self._next_scrape:
                self._scrape()
            if self.now >= self._next_sweep:
                self._sweep()

    def drain(self) -> None:
        # No pick is left to inform, so upkeep can be rare.
        while any(pod.busy for pod in self.pods):
            self._next_sweep = self._next_scrape = self.now + 1
            self.advance(self.now + 1)

    def _scrape(self) -> None:
        self._next_scrape = self.now + self._scrape_interval
        for router in self.routers:
            for pod, endpoint in zip(self.pods, router.pool.ready, strict=True):
                endpoint.accept_report(pod.report(), endpoint.start_scrape(self.now), self.now)

    def _sweep(self) -> None:
        self._next_sweep = self.now + SWEEP_INTERVAL_SECONDS
        # Tokens after the first reach the router in batches, so it knows a little less than it would live.
        for pod in self.pods:
            pod.stream_tokens(self.now)
        for router in self.routers:
            router.sweep(self.now)


def replay(
    requests: Sequence[TraceRequest],
    specs: Sequence[PodSpec],
    policy: Policy,
    seed: int = 0,
    on_request: Callable[[], object] | None = None,
) -> list[Result]:
    run = Replay(specs, policy, seed)
    for request in requests:
        run.submit(request)
        if on_request:
            on_request()
    run.drain()
    return run.results
