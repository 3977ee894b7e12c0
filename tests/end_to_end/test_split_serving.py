"""Prefill and decode on separate pods: real Envoy, picker and backends."""

import asyncio
import json
import re
import urllib.request

import aiohttp
import openai
import pytest

from tests.end_to_end.conftest import IDLE, Load, read_samples, token_prompt
from tests.end_to_end.scripted_pod import MODEL
from tests.end_to_end.test_up import up
from tests.waiting import eventually
from workbench import stack
from workbench.commands.up import DEFAULT_MODEL


def prompt_tokens(address, source):
    with urllib.request.urlopen(f"http://{address}/metrics") as response:
        page = response.read().decode()
    return float(re.search(rf'^vllm:prompt_tokens_by_source_total\S*"{source}"\S* (\S+)', page, re.M)[1])


@pytest.mark.timeout(900)  # the first run downloads the model
def test_up_splits_a_chat_and_the_decode_pod_computes_no_prompt():
    with up("--pods", 1, "--prefill-pods", 1, "--split-min-tokens", 1) as (_, url, printed):
        question = {"role": "user", "content": "What is the capital of France? Answer in one short sentence."}
        with openai.OpenAI(base_url=url, api_key="unused") as client:
            chunks = client.chat.completions.create(
                model=DEFAULT_MODEL, messages=[question], temperature=0, max_tokens=20, stream=True
            )
            answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert answer == "The capital of France is Paris."
        decode, prefill = (re.search(rf"^  {name} +(\S+)", printed, re.M)[1] for name in ("pods", "prefill"))
        assert prompt_tokens(prefill, "local_compute") == prompt_tokens(decode, "external_kv_transfer") == 43
        assert prompt_tokens(decode, "local_compute") == 0


@pytest.mark.parametrize("victim", ["prefill", "decode"])
async def test_killing_either_side_leaves_the_other_and_the_ledger_empty(rig, victim):
    common = ["--simulated", "--model", MODEL, "--prefill-allow", "127.0.0.1"]
    # So slow that the prompt is still there when the test acts.
    slow = ["--simulated-speed", "0.02", "--max-num-batched-tokens", "16"]
    prefill, decode = await asyncio.to_thread(stack.start_pods, rig.processes, [[*common, *slow], common])
    entries = [decode, {"address": prefill, "labels": {"llm-d.ai/role": "prefill"}}]
    await rig.start("--split-min-tokens", 1, addresses=[json.dumps({"endpoints": entries})])

    async def kv_usage(address):
        samples = await read_samples(rig.session, address)
        return sum(each.value for each in samples if each.name == "vllm:kv_cache_usage_perc")

    async def prefill_has_begun():
        return await kv_usage(prefill) > 0

    sent = rig.send(token_prompt(8000, max_tokens=3))
    await eventually(prefill_has_begun)
    assert await rig.load(prefill) == Load(1, 8000, 0)
    assert (await rig.load(decode))[1:] == (0, 0)
    dead, survivor = (prefill, decode) if victim == "prefill" else (decode, prefill)
    rig.processes.running[f"pod {dead}"].kill()
    if victim == "prefill":
        assert (await (await sent).read()).count(b'"text"') == 3
    else:
        with pytest.raises(aiohttp.ClientError):
            response = await sent
            response.raise_for_status()
            await response.read()
    await eventually(rig.load, IDLE)
    await eventually(lambda: kv_usage(survivor), 0)
