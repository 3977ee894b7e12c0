"""The real HTTP server in the test's own event loop, over a runner whose steps the test can hold."""

import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import aiohttp
import openai
from prometheus_client.parser import text_string_to_metric_families

from backend.config import BackendConfig
from backend.server.loading import load_model
from backend.server.serve import listen, start_http
from backend.server.service import EngineService


class Gate:
    """Wraps a runner. While it is closed, a step starts but waits for a pass."""

    def __init__(self, runner):
        self.limits = runner.limits
        self.error = None
        self.num_started = 0
        self.last_draws = []
        self._runner = runner
        self._passes = float("inf")
        self._changed = threading.Condition()

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def allow(self, steps=float("inf")):
        with self._changed:
            self._passes = steps
            self._changed.notify()

    def execute(self, plan):
        self.last_draws = [draw for chunk in plan.chunks for draw in chunk.draws]
        self.num_started += 1
        with self._changed:
            self._changed.wait_for(lambda: self._passes > 0)
            self._passes -= 1
        if self.error:
            raise self.error
        return self._runner.execute(plan)


@dataclass
class Server:
    service: EngineService
    gate: Gate
    http: aiohttp.ClientSession
    client: openai.AsyncOpenAI
    port: int

    async def post(self, path, **body):
        async with self.http.post(path, json=body) as response:
            return response.status, await response.json()

    async def status(self, path, **options):
        async with self.http.get(path, **options) as response:
            return response.status

    async def samples(self):
        async with self.http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return [sample for family in families for sample in family.samples]

    async def metric(self, name, **labels):
        samples = [each for each in await self.samples() if each.name == f"vllm:{name}"]
        (value,) = [each.value for each in samples if labels.items() <= each.labels.items()]
        return value


@asynccontextmanager
async def running(model=None, *, started=True, **settings):
    config = replace(BackendConfig("sim", simulated=True, simulated_speed=1000), **settings)
    model = model or load_model(config)
    gate = Gate(model.runner)
    service = EngineService(config, lambda: replace(model, runner=gate))
    listener = listen("127.0.0.1", 0)
    port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    site = await start_http(service, listener)
    try:
        if started:
            await service.start()
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=config.api_key or "none", max_retries=0)
        async with aiohttp.ClientSession(url) as http, client:
            yield Server(service, gate, http, client, port)
    finally:
        gate.allow()
        await site.cleanup()
        assert service.stop(30)
