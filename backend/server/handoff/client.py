"""The decode pod's HTTP calls to prefill pods. Nothing that they answer is trusted."""

import asyncio
from contextlib import suppress
from functools import cached_property
from typing import Any

import aiohttp
import msgspec

from backend.server.handoff.allow_list import Address
from backend.server.handoff.protocol import PATH, Offer, Outcome

_MAX_OFFER_BYTES = 64 * 2**10
# A pod that has vanished answers nothing, and the whole timeout would be long to wait for that.
_CONNECT_TIMEOUT_S = 3.0
_RELEASE_TIMEOUT_S = 5.0


class HandoffError(Exception):
    """Its message is logged, so it never quotes the other pod, which could quote the prompt."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


class PrefillClient:
    def __init__(self, api_key: str | None) -> None:
        self._headers = {} if api_key is None else {"Authorization": f"Bearer {api_key}"}
        self._releases: set[asyncio.Task[None]] = set()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def prefill(self, pod: Address, body: bytes) -> Offer:
        payload = aiohttp.BytesPayload(body, content_type="application/json")
        answer = await self._ask("POST", f"http://{pod}{PATH}", _MAX_OFFER_BYTES, data=payload)
        try:
            return msgspec.msgpack.decode(answer, type=Offer)
        except (ValueError, RecursionError, msgspec.DecodeError):
            raise HandoffError(Outcome.BAD_REPLY, "the answer is not an offer") from None

    async def read(self, pod: Address, offer: Offer, first: int, count: int, block_bytes: int) -> bytes:
        size, span = count * block_bytes, {"first": first, "count": count}
        data = await self._ask("GET", f"http://{pod}{PATH}/{offer.id}", size, params=span)
        if len(data) != size:
            raise HandoffError(Outcome.BAD_REPLY, f"{len(data)} bytes of blocks instead of {size}")
        return data

    def release_soon(self, pod: Address, offer: Offer) -> None:
        """In a task of its own, which neither delays the request nor is cancelled with it."""
        task = asyncio.create_task(self._release(f"http://{pod}{PATH}/{offer.id}"))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._releases)
        await self._session.close()

    async def _release(self, url: str) -> None:
        with suppress(HandoffError, TimeoutError):  # then it expires
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                await self._ask("DELETE", url, 0)

    async def _ask(self, method: str, url: str, max_bytes: int, **options: Any) -> bytes:
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as response:
                if response.status != 200:
                    outcome = Outcome.MISMATCH if response.status == 409 else Outcome.REFUSED
                    raise HandoffError(outcome, f"status {response.status}")
                pieces, size = [], 0
                async for piece in response.content.iter_any():
                    size += len(piece)
                    if size > max_bytes:
                        raise HandoffError(Outcome.BAD_REPLY, f"more than {max_bytes} bytes")
                    pieces.append(piece)
                return b"".join(pieces)
        except (aiohttp.ClientError, OSError) as error:
            raise HandoffError(Outcome.CONNECTION_FAILED, type(error).__name__) from None
