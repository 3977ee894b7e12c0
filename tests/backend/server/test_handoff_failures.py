"""Whatever happens to a hand-off, the client gets its answer and both pods end up empty."""

import asyncio
from contextlib import asynccontextmanager

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from backend.server.handoff import prefill as prefill_side
from backend.server.handoff import protocol
from backend.server.handoff.allow_list import AllowList
from tests.backend.server.harness import running
from tests.waiting import eventually

BODY = {"prompt": list(range(100)), "max_tokens": 3}
PREFILL = BODY | {"kv_format": {"model": "sim", "layout": "simulated tokens=16"}}
TEXT = "the old fox "
SMALL = {"num_blocks": 64}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(protocol, "SLICE_BYTES", 16)  # two blocks


@asynccontextmanager
async def pods(prefill=None, **settings):
    async with (
        running(**SMALL | (prefill or {})) as there,
        running(**SMALL | {"prefill_allow": ("127.0.0.1",)} | settings) as here,
    ):
        yield there, here


@asynccontextmanager
async def relay(pod, meddle):
    """Passes calls on to a pod. `meddle` sees each answer, and may return a response to send instead."""

    async def handle(request):
        async with pod.http.request(request.method, request.path_qs, data=await request.read()) as answer:
            body = await answer.read()
        replacement = await meddle(request, body)
        return web.Response(body=body, status=answer.status) if replacement is None else replacement

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        yield server


async def ask(decode, prefill, host="127.0.0.1", **headers):
    headers[protocol.PREFILLER_HEADER] = f"{host}:{prefill.port}"
    async with decode.http.post("/v1/completions", json=BODY, headers=headers) as response:
        return (await response.json())["choices"][0]["text"]


async def offer(pod, **options):
    async with pod.http.post(protocol.PATH, json=PREFILL | options) as response:
        return f"{protocol.PATH}/{msgspec.msgpack.decode(await response.read())['id']}"


async def assert_empty(*servers):
    await eventually(lambda: all(each.service.load == (0, 0, 0) for each in servers))
    assert [await each.metric("handoffs_held") for each in servers] == [0] * len(servers)


async def assert_fell_back(decode, outcome):
    assert await decode.metric("handoffs_total", outcome=outcome) == 1
    assert await decode.metric("prompt_tokens_by_source_total", source="local_compute") == 100


def mid_transfer(request):
    return request.query.get("first") == "2"


def test_the_allow_list_takes_addresses_ports_and_ranges():
    allowed = AllowList(["127.0.0.1", "127.0.0.2:81", "127.1.0.0/16", "[::1]:82"])
    for text in ("127.0.0.1:80", "127.0.0.2:81", "127.1.2.3:9", "[::1]:82"):
        assert str(allowed.find(text)) == text
    for text in ("127.0.0.2:80", "127.0.0.1", "localhost:80", "127.0.0.1:80/x", "127.0.0.1:0", "::1:82", ""):
        assert allowed.find(text) is None
    for entry in ("localhost", "127.0.0.1:http", "127.0.0.1/33", ""):
        with pytest.raises(ValueError, match="not an IP address"):
            AllowList([entry])


@pytest.mark.parametrize(
    ("allow", "host"), [((), "127.0.0.1"), (("127.0.0.2",), "127.0.0.1"), (("127.0.0.1",), "localhost")]
)
async def test_a_pod_outside_the_allow_list_is_not_contacted(allow, host):
    async with pods(prefill_allow=allow) as (prefill, decode):
        assert await ask(decode, prefill, host) == TEXT
        await assert_fell_back(decode, "not_allowed")
        assert prefill.gate.num_started == 0


@pytest.mark.parametrize(
    ("prefill_settings", "outcome"),
    [
        ({}, "received"),
        ({"api_key": "other"}, "refused"),
        ({"block_size": 8}, "mismatch"),
    ],
)
async def test_the_pods_must_share_a_key_and_a_layout(prefill_settings, outcome):
    async with pods({"api_key": "key"} | prefill_settings, api_key="key") as (prefill, decode):
        assert await ask(decode, prefill, Authorization="Bearer key") == TEXT
        assert await decode.metric("handoffs_total", outcome=outcome) == 1
        await assert_empty(prefill, decode)


async def test_blocks_are_read_only_by_their_id_and_within_bounds(monkeypatch):
    monkeypatch.setattr(prefill_side, "MAX_HELD", 1)
    async with running(**SMALL) as pod:
        path = await offer(pod)
        assert await pod.metric("handoffs_held") == 1
        assert (await pod.post(protocol.PATH, **PREFILL))[0] == 429
        assert await pod.status(f"{protocol.PATH}/{'0' * 32}?first=0&count=1") == 404
        for query in ("first=-1&count=1", "first=6&count=2", "first=0&count=3", "first=0&count=0", "first=x"):
            assert await pod.status(f"{path}?{query}") == 400
        assert await pod.status(f"{path}?first=5&count=2") == 200
        (await pod.http.delete(path)).release()
        assert await pod.status(f"{path}?first=0&count=1") == 404
        await assert_empty(pod)


@pytest.mark.parametrize("header", ["x-gateway-destination-endpoint", "x-forwarded-for"])
async def test_a_client_cannot_pin_blocks_through_a_gateway(header):
    async with running(**SMALL) as pod:
        async with pod.http.post(protocol.PATH, json=PREFILL, headers={header: "127.0.0.1"}) as response:
            assert response.status == 403
        await assert_empty(pod)


async def test_blocks_expire_when_the_decode_pod_never_comes_back():
    async with running(handoff_ttl_s=0.05, **SMALL) as pod:
        path = await offer(pod)
        await assert_empty(pod)
        assert await pod.metric("handoffs_expired_total") == 1
        assert await pod.status(f"{path}?first=0&count=1") == 404


async def test_a_draining_pod_serves_the_hand_offs_that_it_holds():
    async with running(**SMALL) as pod:
        path = await offer(pod)
        drained = asyncio.create_task(pod.service.drain())
        assert await pod.status(f"{path}?first=0&count=1") == 200
        assert not drained.done()
        (await pod.http.delete(path)).release()
        await drained


async def garbage(request, body):
    return web.Response(body=b"\xc1 no offer") if request.method == "POST" else None


def changed_offer(**changes):
    async def meddle(request, body):
        if request.method == "POST":
            return web.Response(body=msgspec.msgpack.encode(msgspec.msgpack.decode(body) | changes))
        return None

    return meddle


async def redirect(request, body):
    return web.Response(status=307, headers={"Location": request.path})


async def short_slice(request, body):
    return web.Response(body=body[:-1]) if mid_transfer(request) else None


async def long_slice(request, body):
    return web.Response(body=body * 2) if mid_transfer(request) else None


async def killed(request, body):
    if mid_transfer(request) or request.method == "DELETE":
        request.transport.abort()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("meddle", "outcome"),
    [
        (garbage, "bad_reply"),
        (changed_offer(first_token=[-1, None]), "bad_reply"),
        (changed_offer(kv_format={"model": "sim", "layout": "other"}), "mismatch"),
        (changed_offer(kv_format=PREFILL["kv_format"] | {"model": "other"}), "mismatch"),
        (redirect, "refused"),
        (short_slice, "bad_reply"),
        (long_slice, "bad_reply"),
        (killed, "connection_failed"),
    ],
)
async def test_the_decode_pod_prefills_when_the_transfer_fails(meddle, outcome, overlap):
    ttl = {"handoff_ttl_s": 0.05} if meddle in (garbage, redirect) else {}  # it never learns the id
    async with pods(ttl, overlap=overlap) as (prefill, decode), relay(prefill, meddle) as between:
        assert await ask(decode, between) == TEXT
        await assert_fell_back(decode, outcome)
        await assert_empty(prefill, decode)


async def test_a_silent_prefill_pod_is_given_up():
    async with pods(handoff_timeout_s=0.1) as (prefill, decode):
        prefill.gate.allow(0)
        assert await ask(decode, prefill) == TEXT
        await assert_fell_back(decode, "timed_out")
        await asyncio.wait_for(prefill.service.drain(), 20)
        prefill.gate.allow()
        await assert_empty(prefill, decode)


async def test_a_full_decode_pod_waits_for_room_and_keeps_the_prefill():
    async with pods(num_blocks=10) as (prefill, decode):
        attempts, reserve = [], decode.service.thread.reserve
        decode.service.thread.reserve = lambda request: attempts.append(request) or reserve(request)
        occupant = await offer(decode, cache_salt="other")
        asking = asyncio.create_task(ask(decode, prefill))
        await eventually(lambda: len(attempts) > 1)
        (await decode.http.delete(occupant)).release()
        assert await asking == TEXT
        assert await decode.metric("handoffs_total", outcome="received") == 1


async def test_a_decode_pod_that_stays_full_queues_the_prompt(monkeypatch):
    monkeypatch.setattr("backend.server.handoff.decode.ROOM_WAIT_SHARE", 0)
    async with pods(num_blocks=10) as (prefill, decode):
        occupant = await offer(decode, cache_salt="other")
        asking = asyncio.create_task(ask(decode, prefill))
        await eventually(lambda: decode.metric("handoffs_total", outcome="no_room"), 1)
        (await decode.http.delete(occupant)).release()
        assert await asking == TEXT
        await assert_empty(prefill, decode)


@pytest.mark.parametrize("overlap", [False, True])
async def test_a_disconnect_in_mid_transfer_frees_both_pods_and_stalls_nobody(overlap):
    reached = asyncio.Event()

    async def stall(request, body):
        if mid_transfer(request):
            reached.set()
            await asyncio.Future()

    async with pods(overlap=overlap) as (prefill, decode), relay(prefill, stall) as between:
        asking = asyncio.create_task(ask(decode, between))
        await reached.wait()
        assert decode.service.load == (1, 0, 7 / 64)
        assert prefill.service.load == (0, 0, 7 / 64)
        assert (await decode.post("/v1/completions", **BODY))[1]["choices"][0]["text"] == TEXT
        asking.cancel()
        await assert_empty(prefill, decode)
        assert await decode.metric("handoffs_total", outcome="cancelled") == 1
        assert await prefill.metric("handoffs_expired_total") == 0


async def test_a_disconnect_during_the_prefill_frees_both_pods():
    async with pods() as (prefill, decode):
        prefill.gate.allow(0)
        asking = asyncio.create_task(ask(decode, prefill))
        await eventually(lambda: prefill.gate.num_started > 0)
        assert decode.service.load == (0, 1, 0)
        asking.cancel()
        await assert_empty(decode)
        await asyncio.wait_for(prefill.service.drain(), 20)
        prefill.gate.allow()
        await assert_empty(prefill)
