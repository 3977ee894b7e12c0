"""Keeps each endpoint's metrics and model list fresh. A failure here never stops routing."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass

import aiohttp

from picker.pool.endpoint import Endpoint
from picker.pool.pages import METRICS_PATHS, read_metrics, read_models
from picker.pool.pool import Pool

log = logging.getLogger(__name__)

MAX_PAGE_BYTES = 8 * 2**20
_TIMEOUT = aiohttp.ClientTimeout(total=2.0)
_RETRY_SECONDS = 1.0
_LIST_MODELS_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class ScrapeSettings:
    interval_seconds: float
    api_key: str | None = None


class Scraper:
    def __init__(self, pool: Pool, settings: ScrapeSettings) -> None:
        self._pool = pool
        self._settings = settings
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=_TIMEOUT,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"authorization": f"Bearer {settings.api_key}"} if settings.api_key else None,
        )
        self._watchers: dict[Endpoint, asyncio.Task[None]] = {}
        self._unasked: set[Endpoint] = set()

    def follow_pool(self) -> None:
        """Call after each change of the pool's endpoints."""
        ready = set(self._pool.ready)
        for endpoint in self._watchers.keys() - ready:
            self._watchers.pop(endpoint).cancel()
            self._unasked.discard(endpoint)
        for endpoint in ready - self._watchers.keys():
            self._unasked.add(endpoint)
            self._watchers[endpoint] = asyncio.create_task(self._watch(endpoint))

    async def models_asked(self) -> None:
        """Returns once every endpoint has had its chance to say what it serves."""
        while self._unasked:
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        await asyncio.gather(*self._watchers.values(), return_exceptions=True)
        await self._session.close()

    async def _watch(self, endpoint: Endpoint) -> None:
        while True:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._follow_metrics(endpoint))
                    tasks.create_task(self._follow_models(endpoint))
            except Exception:
                log.exception("scraping failed", extra={"endpoint": endpoint.address})
                self._unasked.discard(endpoint)
                await asyncio.sleep(_LIST_MODELS_SECONDS)

    async def _follow_metrics(self, endpoint: Endpoint) -> None:
        paths = deque(METRICS_PATHS)
        failures = 0
        while True:
            start = endpoint.start_scrape(time.monotonic())
            page = await self._fetch(endpoint, paths[0])
            if page is not None and (report := read_metrics(page)) is not None:
                endpoint.accept_report(report, start, time.monotonic())
                if len(paths) > 1:
                    paths = deque([paths[0]])
                failures = 0
            else:
                paths.rotate(-1)
                failures += 1
                if failures == len(METRICS_PATHS) and endpoint.reachable:
                    log.warning(
                        "no usable metrics; routing by the ledger", extra={"endpoint": endpoint.address}
                    )
            # A pod that is up but has no metrics is asked less often.
            slow = failures > len(METRICS_PATHS) and endpoint.reachable
            await asyncio.sleep(max(self._settings.interval_seconds, _RETRY_SECONDS if slow else 0))
            if slow and len(paths) == 1:
                paths = deque(METRICS_PATHS)

    async def _follow_models(self, endpoint: Endpoint) -> None:
        while True:
            misses = self._pool.unknown_model_requests_total
            page = await self._fetch(endpoint, "/v1/models")
            if page is not None:
                endpoint.models = read_models(page)
            self._unasked.discard(endpoint)
            due = time.monotonic() + _LIST_MODELS_SECONDS
            was_down = not endpoint.reachable
            await asyncio.sleep(self._settings.interval_seconds if was_down else _RETRY_SECONDS)
            # Ask early after a restart, or when a request names a model that may be newly loaded.
            while (
                not was_down and time.monotonic() < due and misses == self._pool.unknown_model_requests_total
            ):
                was_down = not endpoint.reachable
                await asyncio.sleep(_RETRY_SECONDS)

    async def _fetch(self, endpoint: Endpoint, path: str) -> bytes | None:
        try:
            async with self._session.get(
                f"http://{endpoint.address}{path}", allow_redirects=False
            ) as response:
                _set_reachable(endpoint, True)
                page = bytearray()
                async for chunk in response.content.iter_any():
                    page += chunk
                    if len(page) > MAX_PAGE_BYTES:
                        return None
                return bytes(page) if response.status == 200 else None
        except aiohttp.ClientConnectorError:
            _set_reachable(endpoint, False)
        except (aiohttp.ClientError, TimeoutError):
            pass  # shows as a growing scrape age
        return None


def _set_reachable(endpoint: Endpoint, reachable: bool) -> None:
    if reachable == endpoint.reachable:
        return
    endpoint.reachable = reachable
    if reachable:
        log.info("endpoint reachable", extra={"endpoint": endpoint.address})
    else:
        endpoint.prefixes.clear()  # whatever listens there next starts cold
        log.warning("endpoint unreachable", extra={"endpoint": endpoint.address})
