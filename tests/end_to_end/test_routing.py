"""Where requests land, through real Envoy."""

import asyncio
import signal
from collections import Counter
from pathlib import Path

import openai
import pytest

from tests.end_to_end.conftest import IDLE, Load, read_samples, token_prompt
from tests.end_to_end.scripted_pod import MODEL
from tests.waiting import eventually
from workbench import stack
from workbench.commands.up import DEFAULT_MODEL


async def test_a_request_goes_only_to_pods_that_serve_its_model(rig):
    first, second, other = await rig.add_pods(3)
    other.models = [{"id": "other"}]
    await rig.start(pods=3)
    landed = Counter()
    for number in range(8):
        landed[(await rig.hold(token_prompt(100, number)))[1].pod] += 1
    assert landed == {first: 4, second: 4}
    for number in range(8):
        assert (await rig.hold(token_prompt(100, number, model="other")))[1].pod is other


async def test_a_newly_loaded_model_becomes_routable(rig):
    await rig.start()
    rig.pods[0].script = lambda call: call.reply({})

    async def status():
        return (await rig.send(token_prompt(10, model="new"))).status

    assert await status() == 404
    rig.pods[0].models.append({"id": "new", "parent": MODEL})
    await eventually(status, 200)


async def test_a_pod_with_the_adapter_loaded_is_preferred(rig):
    for pod, running in zip(await rig.add_pods(3), ("", "sql", "a,b"), strict=True):
        pod.models.append({"id": "sql", "parent": MODEL})
        labels = f'max_lora="2",running_lora_adapters="{running}",waiting_lora_adapters=""'
        pod.extra_metrics = f"vllm:lora_requests_info{{{labels}}} 1.7e9\n"
    await rig.start(pods=3)
    await eventually(lambda: all(pod.scrapes > 1 for pod in rig.pods))
    for number in range(4):
        assert (await rig.hold(token_prompt(100, number, model="sql")))[1].pod is rig.pods[1]


async def test_a_long_prompt_outweighs_many_short_requests(rig):
    await rig.start(pods=2)
    _, long = await rig.hold(token_prompt(100_000))
    for number in range(1, 11):
        assert (await rig.hold(token_prompt(100, number)))[1].pod is not long.pod


async def test_load_that_only_the_scrape_shows_is_counted_once(rig):
    await rig.start(pods=2)
    busy, idle = rig.pods
    busy.reported_running = 20
    await eventually(lambda: rig.metric("endpoint_outside_requests"), 20)
    for number in range(5):
        assert (await rig.hold(token_prompt(100, number)))[1].pod is idle
    await eventually(lambda: rig.metric("endpoint_running_requests", endpoint=idle.address), 5)
    assert await rig.metric("endpoint_outside_requests") == 20


async def test_hung_metrics_never_block_traffic(rig):
    await rig.start("--metrics-staleness-threshold", "100ms", pods=2)
    for pod in rig.pods:
        pod.metrics_hang = True

    async def all_stale():
        return min(s.value for s in await rig.samples() if s.name.endswith("scrape_age_seconds")) > 0.3

    await eventually(all_stale)
    landed = Counter([(await rig.hold(token_prompt(100, number)))[1].pod for number in range(10)])
    assert list(landed.values()) == [5, 5]


async def test_a_dead_pod_is_passed_over(rig):
    await rig.start(pods=2)
    await rig.pods[0].stop()
    await eventually(lambda: rig.metric("endpoint_reachable"), 1)
    for number in range(5):
        assert (await rig.hold(token_prompt(100, number)))[1].pod is rig.pods[1]


async def test_a_broken_endpoints_file_leaves_the_pool_as_it_was(rig):
    await rig.start()
    rig.list_endpoints([rig.pods[0].address, "no-port"])
    await eventually(lambda: "line 2" in rig.logs())
    rig.endpoints_file.unlink()
    await eventually(lambda: "No such file" in rig.logs())
    assert (await rig.hold(token_prompt(10)))[1].pod is rig.pods[0]

    (new,) = await rig.add_pods(1)
    rig.list_endpoints([new.address.replace("127.0.0.1", "localhost")])
    await eventually(lambda: rig.metric("endpoint_reachable", endpoint=new.address), 1)
    assert (await rig.hold(token_prompt(10)))[1].pod is new


class TestWithSimulatedPods:
    """The backend's real scheduler, cache and server."""

    async def start(self, rig, pods, *flags):
        flags = [["--simulated", "--model", MODEL, *flags]] * pods
        self.addresses = await asyncio.to_thread(stack.start_pods, rig.processes, flags)
        await rig.start(addresses=self.addresses)
        return openai.AsyncOpenAI(base_url=rig.url + "/v1", api_key="unused", max_retries=0)

    async def pod_figure(self, rig, name):
        pages = [await read_samples(rig.session, address) for address in self.addresses]
        return [sum(sample.value for sample in page if sample.name == f"vllm:{name}") for page in pages]

    async def test_each_turn_returns_to_its_pod_and_reports_cached_tokens(self, rig):
        async def converse(number):
            # From one short line to several thousand tokens.
            opening = f"Conversation {number}. " + "Tell me about the sea, at length. " * (2 + number**3)
            messages, before = [{"role": "user", "content": opening}], 0
            for _ in range(3):
                reply = await client.chat.completions.create(model=MODEL, messages=messages, max_tokens=8)
                # A pod caches whole blocks of 16.
                assert reply.usage.prompt_tokens_details.cached_tokens > before - 16
                before = reply.usage.prompt_tokens
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})
                messages.append({"role": "user", "content": "Go on."})

        async with await self.start(rig, 4) as client:
            for number in range(10):
                await converse(number)
        assert await rig.metric("cached_tokens_total") > 0

    async def test_gauges_match_what_the_pods_hold(self, rig):
        async with await self.start(rig, 2, "--simulated-speed", "0.2") as client:
            streams = [
                await client.completions.create(
                    model=MODEL, prompt=[number + 5] * 500, max_tokens=5000, stream=True
                )
                for number in range(6)
            ]
            for stream in streams:
                await anext(stream)

            async def running_agrees():
                booked = [(await rig.load(address)).requests for address in self.addresses]
                return booked == await self.pod_figure(rig, "num_requests_running") and sum(booked) == 6

            await eventually(running_agrees)
            # The pods keep generating, so the gauge is bracketed by their counters.
            least = sum(await self.pod_figure(rig, "generation_tokens_total"))

            async def caught_up():
                return (await rig.load()).decode >= 3000 + least

            await eventually(caught_up)
            load = await rig.load()
            assert load.prefill == 0
            assert load.decode <= 3000 + sum(await self.pod_figure(rig, "generation_tokens_total"))

            for stream in streams:
                await stream.close()
            await eventually(rig.load, IDLE)
            await eventually(lambda: self.pod_figure(rig, "num_requests_running"), [0, 0])

    async def test_a_non_streaming_request_follows_the_pod_once_its_speed_is_learnt(self, rig):
        async with await self.start(rig, 1, "--simulated-speed", "0.2") as client:
            for number in range(3):
                await client.completions.create(model=MODEL, prompt=[number + 5] * 100, max_tokens=30)
            (before,) = await self.pod_figure(rig, "generation_tokens_total")
            sent = rig.send(token_prompt(100, stream=False, max_tokens=5000))

            async def generated():
                return (await self.pod_figure(rig, "generation_tokens_total"))[0] - before

            while await generated() < 80:
                await asyncio.sleep(0.1)
            load = await rig.load()
            assert load == Load(1, 0, load.decode)
            # The prior alone would be three times too fast.
            assert 0.65 < (load.decode - 100) / await generated() < 1.35
            sent.cancel()
            await eventually(rig.load, IDLE)
            await eventually(lambda: self.pod_figure(rig, "num_requests_running"), [0])


PROSE = Path(__file__).parents[2].joinpath("LICENSE").read_text().split()


@pytest.mark.timeout(900)  # the first run downloads the model
async def test_a_text_prompt_is_booked_within_10_percent_of_what_a_real_model_counts(rig):
    flags = ["--model", DEFAULT_MODEL, "--served-model-name", MODEL]
    (address,) = await asyncio.to_thread(stack.start_pods, rig.processes, [flags])
    await rig.start(addresses=[address])

    def chat(start, words, **fields):
        content = " ".join(PROSE[start : start + words])
        return {"model": MODEL, "messages": [{"role": "user", "content": content}], **fields}

    for start, words in ((0, 10), (100, 200), (300, 20), (400, 300)):
        await (await rig.send(chat(start, words, max_tokens=1), "/v1/chat/completions")).read()
    pod = rig.processes.running[f"pod {address}"]
    for start, words in ((700, 400), (1100, 150)):
        body = chat(start, words, max_tokens=1, stream=True)
        async with rig.session.post(f"http://{address}/tokenize", json=chat(start, words)) as counted:
            true_tokens = (await counted.json())["count"]
        pod.send_signal(signal.SIGSTOP)  # holds the request in prefill
        sent = rig.send(body, "/v1/chat/completions")
        await eventually(lambda: rig.metric("requests_in_flight"), 1)
        load = await rig.load()
        pod.send_signal(signal.SIGCONT)
        assert load == Load(1, pytest.approx(true_tokens, rel=0.1), 0)
        await (await sent).read()
