"""Overlap, guessing and hand-offs never change a token, and conserve blocks."""

from array import array
from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from backend.engine.drafts import NgramLookup
from backend.engine.events import BlocksStored
from backend.engine.request import TOKEN_TYPECODE, Request, StopRules
from backend.engine.step import SampledToken
from tests.backend.engine.rig import PagedRunner, Rig, expected_tokens

FEW_TOKENS = 3  # so that guesses are often right


class RepetitiveRunner(PagedRunner):
    def execute(self, plan):
        return [SampledToken(token.token_id % FEW_TOKENS) for token in super().execute(plan)]


def expected(request, index):
    tokens = []
    while len(tokens) < request.stop.max_tokens and not request.stop.token_ids.intersection(tokens):
        longer = Request([*request.prompt, *tokens], StopRules(1), 0, seed=request.seed)
        tokens.append(expected_tokens(longer, index)[0] % FEW_TOKENS)
    return tokens


class Pipeline(Rig):
    """Keeps up to two batches open. Each runs as late as it can, after the next is planned."""

    def __init__(self, blocks, host_blocks, **options):
        super().__init__(RepetitiveRunner(4, blocks, host_blocks), **options)
        self.open = deque()

    def step(self):
        while len(self.open) < 2 and not (batch := self.engine.schedule()).is_empty:
            self.open.append([batch, None])
        if self.open:
            self.finish_running(1)
            self.engine.complete(*self.open.popleft())
        self.stats.append(self.engine.take_stats())

    def finish_running(self, count=2):
        for entry in list(self.open)[:count]:
            if entry[1] is None:
                entry[1] = self.runner.execute(entry[0].plan)
                entry[0].fill_placeholders(entry[1])

    def run(self):
        super().run()
        while self.open:
            self.step()

    def hand_over(self, request, reservation):
        """Has a second engine compute the prompt, and copies its blocks in."""
        other = Rig(RepetitiveRunner(4, 64))
        leg = other.add(request.prompt, 1, seed=request.seed, keep_kv=True)
        other.run()
        self.finish_running()  # a write queues behind the steps under way
        sources = other.engine.kept_blocks(leg)[reservation.first_block :]
        for source, target in zip(sources, reservation.block_ids, strict=True):
            self.runner._device[target] = other.runner._device[source][:]
        other.engine.abort(leg)
        other.assert_empty()
        self.engine.receive(request, SampledToken(other.tokens(leg)[0]), cached_there=0)


prompts = st.lists(st.integers(0, FEW_TOKENS - 1), min_size=1, max_size=14)
arrivals = st.tuples(
    st.sampled_from(["add", "reserve"]),
    prompts,
    st.integers(1, 14),
    st.sampled_from([1, 1, 3]),
    st.booleans(),
)
actions = arrivals | st.tuples(
    st.sampled_from(["step", "step", "step", "abort", "receive", "fail"]), st.integers(0, 9)
)


@settings(max_examples=500)
@given(
    st.lists(actions, min_size=5, max_size=40),
    st.booleans(),
    st.booleans(),
    st.sampled_from([7, 10, 40]),
    st.sampled_from([0, 8]),
    st.sampled_from([3, 8, 64]),
)
def test_any_history_gives_each_token_once(history, overlap, guess, blocks, host_blocks, budget):
    lookup = NgramLookup(3, shortest=1, longest=2) if guess else None
    rig = Pipeline(
        blocks, host_blocks, budget=budget, seats=6, overlap=overlap, lookup=lookup, record_events=True
    )
    requests, aborted, reserved = [], set(), {}
    for action in history:
        match action:
            case (kind, prompt, max_tokens, n, stops):
                rules = StopRules(max_tokens, token_ids=frozenset({0} if stops else ()))
                request = Request(array(TOKEN_TYPECODE, prompt), rules, 0, n=n, seed=len(requests))
                requests.append(request)
                deliver = rig.outputs.setdefault(request, []).append
                if kind == "reserve" and (reservation := rig.engine.reserve(request, deliver)):
                    reserved[request] = reservation
                else:
                    rig.engine.add(request, deliver)
            case ("step", _):
                rig.step()
            case ("abort", number) if requests:
                aborted.add(request := requests[number % len(requests)])
                rig.engine.abort(request)
                reserved.pop(request, None)
            case ("receive", _) if reserved:
                rig.hand_over(*reserved.popitem())
            case ("fail", _) if reserved:
                rig.engine.prefill_here(reserved.popitem()[0])
    while reserved:
        rig.hand_over(*reserved.popitem())
    rig.run()
    rig.assert_empty()
    for request in requests:
        for index in range(request.n):
            tokens, whole = rig.tokens(request, index), expected(request, index)
            assert tokens == (whole[: len(tokens)] if request in aborted else whole)
    announced = Counter()
    for event in rig.engine.cache.take_events():
        announced.update(event.hashes if isinstance(event, BlocksStored) else {event.hash: -1})
    assert announced == Counter(list(rig.engine.cache._pool._block_of_hash))


def test_overlap_plans_a_step_before_the_last_has_run():
    rig = Pipeline(40, 0, overlap=True)
    request = rig.add([1, 2, 0], 6)
    rig.step()
    assert (len(rig.tokens(request)), len(rig.open)) == (1, 1)


def test_right_guesses_save_steps():
    for overlap in (False, True):
        rig = Pipeline(200, 0, overlap=overlap, lookup=NgramLookup(3, shortest=1, longest=2))
        request = rig.add([0, 1, 2] * 4, 90)
        rig.run()
        assert rig.tokens(request) == expected(request, 0)
        assert len(rig.stats) == 90 - rig.total("num_right_guesses") < 80


def test_a_received_prompt_is_not_computed_again():
    rig = Pipeline(40, 0)
    request = Request(array(TOKEN_TYPECODE, [1, 2, 0] * 5), StopRules(4), 0, seed=1)
    rig.hand_over(request, rig.engine.reserve(request, rig.outputs.setdefault(request, []).append))
    assert len(rig.tokens(request)) == 1
    rig.run()
    assert (rig.total("num_received_tokens"), rig.total("num_computed_tokens")) == (15, 3)
    assert rig.total("num_prompt_tokens") == 15


def test_the_lookup_follows_the_latest_longest_match_and_only_whole_tokens():
    def guess(*tokens):
        return list(
            NgramLookup(2, shortest=1, longest=2).guess(array(TOKEN_TYPECODE, tokens), len(tokens), 9)
        )

    assert guess(1, 2, 7, 8, 1, 2, 5, 6, 3, 2, 9, 1, 2) == [5, 6]
    assert guess(1, 2, 3) == guess(5) == []
    assert guess(256, 0, 1) == []  # the bytes of 1 also occur one byte into 256
