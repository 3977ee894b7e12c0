"""Split serving gives the answer of one pod, with real torch and real HTTP."""

import itertools
import json
from array import array
from contextlib import asynccontextmanager

import pytest
import torch

from backend.engine.limits import EngineLimits
from backend.engine.step import Chunk, SamplingParams
from backend.server.handoff import protocol
from backend.server.loading import LoadedModel
from tests.backend.model import support
from tests.backend.server.harness import running
from tests.waiting import eventually

MODES = [{"overlap": overlap, "speculative_tokens": count} for overlap in (False, True) for count in (0, 3)]
PROMPT = support.random_tokens(11) * 3 + support.random_tokens(4, seed=1)


class Numerals:
    special_ids = frozenset()
    max_token_bytes = 4

    def __init__(self):
        self.eos_ids = set()

    def token_bytes(self, token_id):
        return b"<%d>" % token_id

    def encode(self, text, *, add_special_tokens):
        return array("q", [byte % support.VOCAB_SIZE for byte in text.encode()])

    def render(self, conversation):
        return "".join(message["content"] for message in conversation.messages)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, threads = tmp_path_factory.mktemp("model"), torch.get_num_threads()
    support.save_tiny_model(folder)
    yield folder
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(protocol, "SLICE_BYTES", 5000)  # three blocks


@asynccontextmanager
async def pods(folder, tokenizer=None, prefill_dtype="float32", **mode):
    def model(**settings):
        runner = support.load(folder, **settings)
        limits = EngineLimits(runner.limits, 8, 16)
        return LoadedModel(runner, tokenizer or Numerals(), limits, SamplingParams(), None)

    async with (
        running(model()) as alone,
        running(model(dtype=prefill_dtype), **mode) as prefill,
        running(model(), prefill_allow=(f"127.0.0.1:{prefill.port}",), **mode) as decode,
    ):
        decode.http.headers[protocol.PREFILLER_HEADER] = f"127.0.0.1:{prefill.port}"
        yield alone, prefill, decode
        await eventually(lambda: prefill.service.load == decode.service.load == (0, 0, 0))


async def answer(pod, stream=False, **options):
    body = {"prompt": PROMPT, "temperature": 0, "logprobs": 2, "return_token_ids": True} | options
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    async with pod.http.post("/v1/completions", json=body) as response:
        text = await response.text()
        assert response.status == 200, text
    parts = [json.loads(each.removeprefix("data: ")) for each in text.split("\n\n") if "{" in each]
    choices = sorted((each for part in parts for each in part["choices"]), key=lambda each: each["index"])
    return {
        "tokens": [token for each in choices for token in each["token_ids"]],
        "text": "".join(each["text"] for each in choices),
        "finish": choices[-1]["finish_reason"],
        "usage": parts[-1]["usage"],
        "logprobs": [value for each in choices for value in each["logprobs"]["token_logprobs"]],
    }


async def same_answer(alone, decode, **options):
    expected, split = await answer(alone, **options), await answer(decode, **options)
    assert split == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=1e-3)}
    assert split["usage"]["prompt_tokens_details"]["cached_tokens"] <= split["usage"]["prompt_tokens"]
    return split


async def prompt_tokens(pod, source):
    return await pod.metric("prompt_tokens_by_source_total", source=source)


@pytest.mark.parametrize("mode", MODES, ids=str)
async def test_split_equals_unsplit(folder, mode):
    async with pods(folder, **mode) as (alone, _, decode):
        for stream, count in itertools.product((False, True), (1, 2, 64)):
            options = {"stream": stream, "max_tokens": count, "cache_salt": f"{stream}{count}"}
            split = await same_answer(alone, decode, **options)
            assert len(split["tokens"]) == split["usage"]["completion_tokens"] == count
        assert await prompt_tokens(decode, "external_kv_transfer") == 6 * len(PROMPT)
        assert await prompt_tokens(decode, "local_compute") == 0
        accepted = await decode.metric("spec_decode_num_accepted_tokens_total")
        assert accepted <= await decode.metric("spec_decode_num_draft_tokens_total")
        assert bool(accepted) == bool(mode["speculative_tokens"])


@pytest.mark.parametrize("mode", MODES, ids=str)
async def test_a_first_token_that_ends_the_reply_comes_once(folder, mode):
    tokenizer = Numerals()
    async with pods(folder, tokenizer, **mode) as (alone, _, decode):
        (first,) = (await same_answer(alone, decode, max_tokens=1))["tokens"]
        tokenizer.eos_ids.add(first)
        for stream, ending in itertools.product(
            (False, True), ({}, {"ignore_eos": True, "stop": f"<{first}>"})
        ):
            split = await same_answer(alone, decode, stream=stream, max_tokens=64, **ending)
            assert (split["tokens"], split["text"], split["finish"]) == ([first], "", "stop")
        assert await decode.metric("handoffs_total", outcome="received") == 5


@pytest.mark.parametrize("extra", [{}, {"n": 3}, {"prompt": [PROMPT, PROMPT[1:], [5]]}], ids=list)
async def test_seeded_sampling_is_unchanged(folder, extra):
    sampling = {"temperature": 1.3, "top_k": 20, "repetition_penalty": 1.2, "seed": -7}
    async with pods(folder) as (alone, _, decode):
        await same_answer(alone, decode, max_tokens=8, **sampling, **extra)
        assert await prompt_tokens(decode, "local_compute") <= 1  # samples fork from the last position


async def test_only_missing_blocks_are_pulled(folder):
    async with pods(folder) as (alone, prefill, decode):
        await same_answer(alone, decode, prompt=PROMPT[:17], max_tokens=1)
        pulled, read = [], prefill.gate.read_blocks
        prefill.gate.read_blocks = lambda block_ids, count: (
            pulled.append(len(block_ids)) or read(block_ids, count)
        )
        await same_answer(alone, decode, max_tokens=8)
        assert pulled == [3, 3]
        assert await prompt_tokens(decode, "local_cache_hit") == 16


async def test_another_dtype_is_refused_before_the_prompt_runs(folder):
    async with pods(folder, prefill_dtype="bfloat16") as (alone, prefill, decode):
        await same_answer(alone, decode, max_tokens=8)
        assert await decode.metric("handoffs_total", outcome="mismatch") == 1
        assert prefill.gate.num_started == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_blocks_travel_whole_and_without_an_earlier_requests_values(folder, dtype):
    source, target = support.load(folder, dtype=dtype), support.load(folder, dtype=dtype)
    support.step(source, Chunk(PROMPT[::-1], 0, 8, [5, 2], []))
    support.step(source, Chunk(PROMPT, 0, 6, [5, 2], []))
    data = source.read_blocks([5, 2], 6)
    assert len(data) == 2 * source.block_bytes
    assert data != source.read_blocks([5, 2], 8)
    assert not any(source.read_blocks([2], 0))
    target.write_blocks([1, 7], data)
    assert target.read_blocks([1, 7], 8) == data
