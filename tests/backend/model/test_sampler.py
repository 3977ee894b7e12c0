import math
from array import array

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from backend.engine.request import TOKEN_TYPECODE, Request, StopRules
from backend.engine.sequence import Sequence
from backend.engine.step import Chunk, Draw, SamplingParams
from backend.model import sampler

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.5, 0.0, -3.0, 1.0, 2.2, -0.5, 0.8, -math.inf])


def row(params, seed=0, prompt=(0,), generated=()):
    tokens = [*prompt, *generated]
    request = Request(array(TOKEN_TYPECODE, prompt), StopRules(1), 0, params)
    return Chunk(tokens, 0, len(tokens), [], []), Sequence.start(request, seed).draws[0]


def sample(logits, rows):
    logits = logits.expand(len(rows), -1).clone()
    packed = sampler.sample(logits, rows, sampler.most_logprobs(rows, logits.shape[1]))
    return [
        sampler.unpack(result, draw.params) for result, (_, draw) in zip(packed.tolist(), rows, strict=True)
    ]


def tokens(logits, rows):
    return [sampled.token_id for sampled in sample(logits, rows)]


def reference_distribution(params):
    warpers = [
        transformers.TemperatureLogitsWarper(params.temperature),
        transformers.MinPLogitsWarper(params.min_p),
    ]
    warpers += [
        transformers.TopKLogitsWarper(params.top_k or 99),
        transformers.TopPLogitsWarper(params.top_p),
    ]
    return transformers.LogitsProcessorList(warpers)(None, LOGITS[None]).softmax(dim=1)[0]


def assert_follows(drawn, expected):
    shares = torch.bincount(torch.tensor(drawn), minlength=len(expected)) / len(drawn)
    # A token that the filters remove has no spread, so it may not appear even once.
    assert ((shares - expected).abs() <= 4.5 * (expected * (1 - expected) / len(drawn)).sqrt()).all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.4},
        {"temperature": 3.0},
        {"top_k": 3},
        {"top_k": 500},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"top_k": 4, "top_p": 0.8},
        {"min_p": 0.4, "top_p": 0.7},
        {"temperature": 2.0, "min_p": 0.3, "top_k": 7, "top_p": 0.9},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(settings):
    params = SamplingParams(**settings)
    assert_follows(
        tokens(LOGITS, [row(params, seed) for seed in range(8000)]), reference_distribution(params)
    )


def test_one_seed_gives_fresh_randomness_at_each_position():
    draw = Draw(SamplingParams(), 7, 0)
    rows = [(Chunk([], end - 1, end, [], []), draw) for end in range(1, 8000)]
    assert_follows(tokens(LOGITS, rows), LOGITS.softmax(dim=0))


def test_neighbouring_seeds_are_not_shifted_copies_of_each_other():
    def stream(seed, first):
        draw = Draw(SamplingParams(), seed, 0)
        return tokens(
            torch.zeros(1000), [(Chunk([], 0, end, [], []), draw) for end in range(first, first + 50)]
        )

    assert sum(a == b for a, b in zip(stream(1, 2), stream(2, 1), strict=True)) <= 1


def test_rounding_noise_in_the_logits_does_not_change_seeded_draws():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(20_000, generator=generator)
    noisy = logits + 1e-4 * torch.randn(20_000, generator=generator)
    rows = [row(SamplingParams(), seed) for seed in range(300)]
    assert tokens(logits, rows) == tokens(noisy, rows)


ANY_PARAMS = st.builds(
    SamplingParams,
    temperature=st.floats(0, 2) | st.floats(min_value=0),
    top_p=st.just(1.0) | st.floats(0, 1),
    top_k=st.integers(-1, 12) | st.just(10**30),
    min_p=st.floats(0, 1),
    presence_penalty=st.floats(-2, 2) | st.floats(allow_nan=False),
    frequency_penalty=st.floats(-2, 2) | st.floats(allow_nan=False),
    repetition_penalty=st.just(1.0) | st.floats(min_value=0, exclude_min=True),
    logprobs=st.none() | st.integers(0, 20),
)
HISTORY = st.lists(st.integers(0, len(LOGITS) - 1), max_size=5)
ANY_ROW = st.builds(row, ANY_PARAMS, st.integers(0, 2**64 - 1), HISTORY, HISTORY)


@given(st.lists(ANY_ROW, min_size=1, max_size=5))
def test_a_draw_does_not_depend_on_the_rest_of_the_batch(rows):
    assert sample(LOGITS, rows) == [sample(LOGITS, [one])[0] for one in rows]


@given(st.lists(st.floats(width=32), min_size=len(LOGITS), max_size=len(LOGITS)), ANY_ROW)
def test_extreme_logits_and_settings_still_give_a_token_and_finite_logprobs(logits, one):
    [sampled] = sample(torch.tensor(logits), [one])
    assert 0 <= sampled.token_id < len(logits)
    if sampled.logprobs is not None:
        assert all(
            -math.inf < value <= 0
            for value in [sampled.logprobs.chosen, *dict(sampled.logprobs.top).values()]
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1e-300},
        {"temperature": 2e-5},
        {"top_k": 1},
        {"top_p": 1e-300},
        {"top_p": 1e-9, "temperature": 1e300},
        {"min_p": 1},
    ],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(settings):
    assert set(tokens(LOGITS, [row(SamplingParams(**settings), seed) for seed in range(100)])) == {7}


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"presence_penalty": 0.5}, {3: -0.5, 2: -0.5}),
        ({"frequency_penalty": 0.5}, {3: -1.0, 2: -0.5}),
        ({"repetition_penalty": 2.0}, {1: -1.0, 3: -0.75, 2: -1.0}),
        (
            {"repetition_penalty": 2.0, "presence_penalty": 1, "frequency_penalty": -1},
            {1: -1, 3: 0.25, 2: -1},
        ),
    ],
    ids=str,
)
def test_penalties_shift_exactly_the_tokens_that_they_cover(settings, changes):
    shifted = LOGITS + torch.tensor([changes.get(token, 0.0) for token in range(len(LOGITS))])

    def rows(params):
        return [row(params, seed, prompt=[1, 3], generated=[3, 2, 3]) for seed in range(500)]

    assert tokens(LOGITS, rows(SamplingParams(**settings))) == tokens(shifted, rows(SamplingParams()))


def test_logprobs_are_the_models_own_and_as_many_as_each_draw_asks():
    skewed = {"temperature": 0, "presence_penalty": 2}
    rows = [row(SamplingParams(**skewed, logprobs=count), generated=[7]) for count in (2, None, 0, 3)]
    two, none, zero, three = sample(LOGITS, rows)
    expected = LOGITS.log_softmax(dim=0).tolist()
    assert two.token_id == 1
    assert two.logprobs.chosen == pytest.approx(expected[1])
    assert two.logprobs.top == ((7, pytest.approx(expected[7])), (1, pytest.approx(expected[1])))
    assert none.logprobs is None
    assert zero.logprobs == (two.logprobs.chosen, ())
    assert [token for token, _ in three.logprobs.top] == [7, 1, 3]
