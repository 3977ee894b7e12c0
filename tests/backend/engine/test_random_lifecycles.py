from functools import partial
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from backend.engine.request import FinishReason
from tests.backend.engine.rig import PagedRunner, Rig, expected_tokens

CAPACITY = 48


def play(random):
    """Random arrivals, aborts and steps on a cache small enough to force preemptions."""
    block_size = random.choice([1, 2, 4, 8])
    runner = PagedRunner(block_size, CAPACITY // block_size, random.choice([0, 3, 100]))
    budget, seats = random.choice([1, 5, 16, 64]), random.choice([3, 16])
    rig = Rig(runner, budget=budget, seats=seats, prefix_caching=random.random() < 0.8)
    stems = [[random.randrange(3) for _ in range(24)] for _ in range(2)]
    aborted = set()

    def abort(request):
        aborted.add(request)
        rig.engine.abort(request)

    for _ in range(80):
        roll = random.random()
        if roll < 0.2 or not rig.outputs:
            prompt = random.choice(stems)[: random.randint(1, 24)] + [7] * random.randint(0, 3)
            rig.add(prompt, random.randint(1, 20), n=random.choice([1, 1, 2, 3]), seed=random.randrange(2))
        elif roll < 0.24:
            abort(random.choice(list(rig.outputs)))
        elif roll < 0.28:
            rig.step(meanwhile=partial(abort, random.choice(list(rig.outputs))))
        else:
            rig.step()
        ended = sum(output.finish_reason is not None for each in rig.outputs.values() for output in each)
        load = rig.engine.load
        assert load.num_running + load.num_waiting == sum(request.n for request in rig.outputs) - ended
        assert load.num_running <= seats
    rig.run()
    assert all(sum(c.end - c.start for c in plan.chunks) <= budget for plan in rig.plans)
    return rig, aborted


def check_sample(rig, request, index, was_aborted):
    tokens, expected = rig.tokens(request, index), expected_tokens(request, index)
    *middle, end = [output.finish_reason for output in rig.outputs[request] if output.sample_index == index]
    assert not any(middle)
    if end is FinishReason.ABORT:
        assert was_aborted
        assert tokens == expected[: len(tokens)]
    else:
        assert (end, tokens) == (FinishReason.LENGTH, expected)


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_every_sample_gets_its_own_tokens_once_and_all_blocks_return(seed):
    rig, aborted = play(Random(seed))
    for request in rig.outputs:
        for index in range(request.n):
            check_sample(rig, request, index, request in aborted)
    rig.assert_empty()
    # A block that was lost, or freed twice, would spoil a request that needs the whole cache.
    whole = rig.add([9] * (CAPACITY - 1), 1)
    rig.run()
    assert rig.tokens(whole) == expected_tokens(whole)


def test_the_random_runs_reach_every_mechanism():
    rigs = [play(Random(seed))[0] for seed in range(20)]
    for moves in ("swap_out", "swap_in", "copies"):
        assert any(getattr(plan, moves) for rig in rigs for plan in rig.plans), moves
    assert any(rig.total("num_preemptions") for rig in rigs if rig.sizes.num_host_blocks == 0)
    assert any(rig.total("num_cache_hits") for rig in rigs)
