"""Who is served first when simulated pods are full, through real Envoy."""

import asyncio
from itertools import count

from tests.end_to_end.conftest import IDLE, token_prompt
from tests.end_to_end.scripted_pod import MODEL
from tests.waiting import eventually
from workbench import stack

PODS, QUEUED, URGENT = 2, 16, 4


async def test_high_priority_overtakes_those_that_wait(rig):
    flags = ["--simulated", "--model", MODEL, "--max-num-seqs", 1]
    addresses = await asyncio.to_thread(stack.start_pods, rig.processes, [flags] * PODS)
    await rig.start("--objective", "urgent=1", addresses=addresses)
    numbers, finished = count(5), []

    async def ask(objective):
        body = token_prompt(50, next(numbers), max_tokens=16)
        response = await rig.send(body, headers={"x-gateway-inference-objective": objective})
        await response.read()
        finished.append((objective, response.status))

    async def add_until_many_wait():
        asked.append(asyncio.create_task(ask("usual")))
        return await rig.metric("queued_requests") >= QUEUED

    # Nothing moves while these hold each pod's one seat, so the order does not depend on timing.
    holders = [await rig.send(token_prompt(50, next(numbers), max_tokens=20_000)) for _ in range(PODS)]
    asked = []
    await eventually(add_until_many_wait)
    asked += [asyncio.create_task(ask("urgent")) for _ in range(URGENT)]
    await eventually(lambda: rig.metric("queued_requests", priority="1"), URGENT)
    assert not finished
    for holder in holders:
        holder.close()
    await asyncio.gather(*asked)

    assert {status for _, status in finished} == {200}
    # They came last. Those released together may swap places, so only half must be overtaken.
    assert finished[-QUEUED // 2 :] == [("usual", 200)] * (QUEUED // 2)
    await eventually(rig.load, IDLE)
