"""Lets a replay's routers see the pods' true caches, as KV events and real token ids would.

Events take milliseconds, so they are taken as instant, and none is lost. Tokenising takes no time.
"""

from collections.abc import Collection
from itertools import takewhile
from typing import TYPE_CHECKING

from picker.kvevents.index import LONGEST_PATIENCE_SECONDS, ExactIndex
from picker.kvevents.tokens import TokenPrompt
from picker.load.demand import NO_HINTS, Hints
from picker.payloads.request import RequestPayload
from picker.routing.dispatch import Dispatch
from picker.routing.router import Router
from workbench.simulator.cache import BlockCache
from workbench.workloads.request import TraceRequest

if TYPE_CHECKING:
    from workbench.simulator.replay import Replay


class _TracePrompt(TokenPrompt):
    def __init__(self, request: TraceRequest) -> None:
        super().__init__(b"")
        self.tokens, self.blocks, self.at = request.prompt_tokens, request.blocks, request.at


class _TrueIndex(ExactIndex):
    """Reads the cache itself, since a trace's blocks have no tokens and no one size."""

    def __init__(self, cache: BlockCache) -> None:
        super().__init__()
        self._cache = cache
        self._on_the_way: dict[int, float] = {}  # block ids, with the time of their pick

    def matched_tokens(self, prompt: TokenPrompt) -> int:
        assert isinstance(prompt, _TracePrompt)
        cache, oldest = self._cache, prompt.at - LONGEST_PATIENCE_SECONDS
        self._on_the_way = coming = {
            block: at for block, at in self._on_the_way.items() if at > oldest and block not in cache
        }
        found = takewhile(lambda block: block.id in cache or block.id in coming, prompt.blocks)
        return sum(block.tokens for block in found)

    def speculate(self, prompt: TokenPrompt) -> None:
        assert isinstance(prompt, _TracePrompt)
        self._on_the_way.update((block.id, prompt.at) for block in prompt.blocks)

    def withdraw(self, prompt: TokenPrompt) -> None:
        assert isinstance(prompt, _TracePrompt)
        for block in prompt.blocks:
            self._on_the_way.pop(block.id, None)


def feed_events(replay: "Replay") -> None:
    """Also covers pods and routers that are added later."""
    submit = replay.submit

    def submit_with_tokens(request: TraceRequest, picker: int = 0) -> None:
        router = replay.routers[picker]
        for pod, endpoint in zip(replay.pods, router.pool.ready, strict=True):
            if endpoint.exact is None:
                endpoint.exact = _TrueIndex(pod._cache)

        def route(
            payload: RequestPayload, subset: Collection[str] | None, now: float, hints: Hints = NO_HINTS
        ) -> Dispatch:
            hints = hints._replace(prompts=(_TracePrompt(request),))
            return Router.route(router, payload, subset, now, hints)

        router.route = route  # type: ignore[method-assign]
        try:
            submit(request, picker)
        finally:
            del router.route

    replay.submit = submit_with_tokens  # type: ignore[method-assign]
