import copy

import pytest

from backend.engine.request import FinishReason, RequestRefusedError
from tests.backend.engine.rig import VOCAB_SIZE, PagedRunner, Rig, expected_tokens


def spans(plan):
    return [(chunk.start, chunk.end) for chunk in plan.chunks]


def cached_tokens(rig, prompt, **options):
    request = rig.add(prompt, 1, **options)
    rig.run()
    assert rig.tokens(request) == expected_tokens(request)
    return rig.outputs[request][0].num_cached_tokens


def test_prompt_and_generated_tokens_both_take_blocks():
    rig = Rig(PagedRunner())
    rig.add(range(10), 20)
    rig.step()
    assert rig.num_held_blocks == 3
    for _ in range(7):
        rig.step()
    assert rig.num_held_blocks == 5


def test_decoding_goes_on_beside_a_chunked_prefill():
    rig = Rig(PagedRunner(), budget=8)
    rig.add([1, 2], 10, n=2)
    rig.add(range(20, 40), 1)
    for _ in range(3):
        rig.step()
    assert [spans(plan) for plan in rig.plans] == [
        [(0, 2), (0, 6)],
        [(2, 3), (2, 3), (6, 12)],
        [(3, 4), (3, 4), (12, 18)],
    ]


def test_prompt_tokens_are_counted_in_the_step_that_handles_them():
    rig = Rig(PagedRunner(), budget=8)
    cached_tokens(rig, range(5))
    rig.stats.clear()
    rig.add(range(23), 2)
    rig.run()
    assert [stats.num_prompt_tokens for stats in rig.stats] == [4 + 8, 8, 3, 0]
    assert [stats.num_cache_hits for stats in rig.stats] == [4, 0, 0, 0]
    assert [stats.num_generated_tokens for stats in rig.stats] == [0, 0, 1, 1]
    assert [stats.first_token_latencies_s for stats in rig.stats] == [[], [], [3.0], []]


def test_samples_share_the_prompts_blocks_and_its_prefill():
    rig = Rig(PagedRunner(), prefix_caching=False)
    request = rig.add(range(18), 3, n=4)
    rig.step()
    assert rig.num_held_blocks == 5
    rig.step()
    assert rig.num_held_blocks == 4 + 4
    rig.run()
    assert rig.total("num_prompt_tokens") == 18
    assert rig.total("num_computed_tokens") == 18 + 4 * 2
    assert [rig.tokens(request, i) for i in range(4)] == [expected_tokens(request, i) for i in range(4)]


@pytest.mark.parametrize(("length", "cached"), [(11, 8), (12, 8), (13, 12)])
def test_a_fully_cached_prompt_still_computes_its_last_token(length, cached):
    rig = Rig(PagedRunner())
    twins = [rig.add(range(length), 6) for _ in range(2)]
    rig.run()
    assert [rig.tokens(twin) for twin in twins] == [expected_tokens(twins[0])] * 2
    assert cached_tokens(rig, range(length)) == cached


def test_the_cache_is_kept_apart_by_salt_and_by_what_came_before():
    rig = Rig(PagedRunner())
    assert [cached_tokens(rig, range(9), cache_salt=salt) for salt in ("a", "b", "", "a")] == [0, 0, 0, 8]
    assert cached_tokens(rig, range(4, 9)) == 0


def test_eviction_takes_the_least_recently_used_tail_first():
    rig = Rig(PagedRunner(num_blocks=8))
    older, newer = [1] * 13, [2] * 13
    for prompt in (older, newer, [3] * 12):
        cached_tokens(rig, prompt)
    assert cached_tokens(rig, newer) == 12
    assert cached_tokens(rig, older[:9] + [5] * 4) == 4


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("host_blocks", [0, 32])
def test_preempted_requests_yield_what_they_would_have(host_blocks, prefix_caching):
    rig = Rig(
        PagedRunner(num_blocks=12, num_host_blocks=host_blocks), budget=16, prefix_caching=prefix_caching
    )
    requests = [rig.add([first] * 9, 25) for first in range(4)]
    for _ in range(5):
        rig.step()
    delivered = copy.deepcopy(list(rig.outputs.values()))
    rig.run()

    assert rig.total("num_preemptions") > 0
    assert [rig.tokens(request) for request in requests] == [expected_tokens(request) for request in requests]
    assert all(now[: len(then)] == then for now, then in zip(rig.outputs.values(), delivered, strict=True))
    assert rig.total("num_prompt_tokens") == 4 * 9
    assert {sample.num_prompt_tokens for stats in rig.stats for sample in stats.finished} == {9}
    assert {output.num_cached_tokens for each in rig.outputs.values() for output in each} == {0}
    recomputed = rig.total("num_computed_tokens") - 4 * (9 + 24)
    assert recomputed == 0 if host_blocks else recomputed > 0
    rig.assert_empty()


def test_a_step_that_preempts_admits_nobody():
    rig = Rig(PagedRunner(num_blocks=6, num_host_blocks=8))
    twins = [rig.add(range(9), 8) for _ in range(2)]
    while not rig.total("num_preemptions"):
        rig.step()
    # The victim would fit again at once, on its twin's cached blocks.
    assert (len(rig.plans[-1].chunks), rig.plans[-1].swap_in) == (1, [])
    rig.run()
    assert rig.tokens(twins[1]) == expected_tokens(twins[1])


def test_prompts_that_fit_only_one_at_a_time_do_not_thrash():
    rig = Rig(PagedRunner(num_blocks=12), budget=8, prefix_caching=False)
    requests = [rig.add([first] * 36, 8) for first in range(2)]
    rig.run()
    assert [rig.tokens(request) for request in requests] == [expected_tokens(request) for request in requests]
    assert rig.total("num_computed_tokens") == 2 * (36 + 7)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "n", "parameter"),
    [
        ([1] * 48, 1, 1, "prompt"),
        ([1] * 40, 9, 1, "max_tokens"),
        ([], 1, 1, "prompt"),
        ([VOCAB_SIZE], 1, 1, "prompt"),
        ([-1], 1, 1, "prompt"),
        ([1], 1, 17, "n"),
    ],
)
def test_a_request_that_could_never_finish_is_refused(prompt, max_tokens, n, parameter):
    rig = Rig(PagedRunner(num_blocks=12))
    with pytest.raises(RequestRefusedError) as refusal:
        rig.add(prompt, max_tokens, n=n)
    assert refusal.value.parameter == parameter
    rig.assert_empty()


@pytest.mark.parametrize("during_step", [False, True])
@pytest.mark.parametrize("steps_before", range(24))
def test_an_abort_at_any_step_ends_each_sample_once_and_spares_the_neighbour(steps_before, during_step):
    rig = Rig(PagedRunner(num_blocks=8, num_host_blocks=4), budget=6)
    neighbour, victim = rig.add(range(7), 12), rig.add(range(14), 8, n=2)
    for _ in range(steps_before):
        rig.step()
    if during_step:
        rig.step(meanwhile=lambda: rig.engine.abort(victim))
    rig.engine.abort(victim)
    assert rig.num_held_blocks <= 5  # the neighbour's
    rig.run()
    rig.engine.abort(victim)

    assert rig.tokens(neighbour) == expected_tokens(neighbour)
    endings = {o.sample_index: o.finish_reason for o in rig.outputs[victim] if o.finish_reason}
    assert sum(output.finish_reason is not None for output in rig.outputs[victim]) == 2
    for index in range(2):
        is_whole = len(rig.tokens(victim, index)) == 8
        assert endings[index] is (FinishReason.LENGTH if is_whole else FinishReason.ABORT)
    rig.assert_empty()
