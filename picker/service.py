"""The picker as a process: wires the parts together, listens, and shuts down in order."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client import CollectorRegistry, ProcessCollector

from picker.errors import StartupError
from picker.extproc import grpc_transport, tls
from picker.extproc.exchange import Exchange
from picker.extproc.uploads import UploadBudget
from picker.latency.features import FeatureSet
from picker.latency.predictor import Predictor
from picker.latency.slo import SloRouting
from picker.latency.trainer import Trainer
from picker.load.ledger import LeaseLimits
from picker.pool.address import format_address
from picker.pool.discovery import Discovery
from picker.pool.pool import Pool
from picker.pool.scraper import Scraper, ScrapeSettings
from picker.pool.spec import EndpointSpec
from picker.routing.policy import Policy
from picker.routing.router import SWEEP_INTERVAL_SECONDS, Router
from picker.status.gauges import PoolGauges
from picker.status.predictions import PredictorMetrics
from picker.status.traffic import TrafficMetrics
from picker.status.web import status_app

log = logging.getLogger(__name__)

# The names that gateways and upstream's probes ask for. "liveness" alone stays up during a drain.
_READINESS_NAMES = ("", "readiness", "inference-extension", grpc_transport.SERVICE_NAME)


@dataclass(frozen=True, slots=True)
class Listeners:
    host: str
    grpc_port: int
    health_port: int
    metrics_port: int
    secure: bool
    cert_path: Path | None


@dataclass(frozen=True, slots=True)
class PickerSettings:
    listeners: Listeners
    leases: LeaseLimits
    scraping: ScrapeSettings
    stale_after_seconds: float
    max_body_bytes: int
    max_buffered_bytes: int
    filter_by_model: bool
    drain_seconds: float
    predictor_features: FeatureSet | None  # None turns the latency predictor off


class Picker:
    """Make one inside a running event loop."""

    def __init__(self, settings: PickerSettings, discovery: Discovery, policy: Policy) -> None:
        self._settings = settings
        self._discovery = discovery
        self._pool = Pool(settings.leases, settings.stale_after_seconds)
        registry = CollectorRegistry()
        self._trainer: Trainer | None = None
        if settings.predictor_features is not None:
            slo = SloRouting(Predictor(settings.predictor_features))
            policy, self._trainer = slo.around(policy), Trainer(slo.predictor)
            registry.register(PredictorMetrics(slo.predictor, slo.prospects_total))
        self._router = Router(self._pool, policy, Random(), filter_by_model=settings.filter_by_model)
        self._scraper = Scraper(self._pool, settings.scraping)
        self._health = health.aio.HealthServicer()
        self._ready = False
        uploads = UploadBudget(settings.max_body_bytes, settings.max_buffered_bytes)

        ProcessCollector(registry=registry)
        registry.register(PoolGauges(self._pool, uploads, time.monotonic))
        traffic = TrafficMetrics(registry)
        app = status_app(registry, lambda: self._ready)
        self._status = web.AppRunner(app, access_log=None, shutdown_timeout=1)

        self._processor = grpc_transport.new_server(settings.max_body_bytes)
        grpc_transport.add_processor(
            self._processor, lambda: Exchange(self._router, uploads, traffic, time.monotonic)
        )
        # The kubelet's gRPC probe cannot speak TLS, so health has a plain port too.
        self._probes = grpc_transport.new_server(max_body_bytes=0)
        for server in (self._processor, self._probes):
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)

    async def run(self) -> None:
        """Serves until SIGTERM or SIGINT, then lets open requests finish. A second signal cuts them."""
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with contextlib.AsyncExitStack() as running:
            running.push_async_callback(self._scraper.close)
            endpoints = await self._discovery.first()
            await self._listen(running)
            self._set_endpoints(endpoints)
            async with asyncio.TaskGroup() as tasks:
                upkeep = [
                    tasks.create_task(self._discovery.watch(self._set_endpoints)),
                    tasks.create_task(self._sweep()),
                ]
                if self._trainer:
                    upkeep.append(tasks.create_task(self._trainer.run()))
                await self._scraper.models_asked()
                await self._set_ready(True)
                await stop.wait()
                stop.clear()
                await self._drain(stop)
                for task in upkeep:
                    task.cancel()

    async def _listen(self, running: contextlib.AsyncExitStack) -> None:
        where = self._settings.listeners
        _check_free(where)
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self._set_ready(False)
        address = format_address(where.host, where.grpc_port)
        if where.secure:
            pair = tls.read_key_pair(where.cert_path) if where.cert_path else tls.self_signed_key_pair()
            self._processor.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            self._processor.add_insecure_port(address)
        self._probes.add_insecure_port(format_address(where.host, where.health_port))
        for server in (self._probes, self._processor):
            await server.start()
            running.push_async_callback(server.stop, None)
        await self._status.setup()
        running.push_async_callback(self._status.cleanup)
        await web.TCPSite(self._status, where.host, where.metrics_port).start()
        log.info(
            "listening", extra={"address": address, "tls": where.secure, "metrics_port": where.metrics_port}
        )

    async def _drain(self, cut_short: asyncio.Event) -> None:
        log.info("draining", extra={"limit_seconds": self._settings.drain_seconds})
        await self._set_ready(False)
        drained = asyncio.create_task(self._processor.stop(self._settings.drain_seconds))
        interrupted = asyncio.create_task(cut_short.wait())
        await asyncio.wait([drained, interrupted], return_when=asyncio.FIRST_COMPLETED)
        interrupted.cancel()

    async def _set_ready(self, ready: bool) -> None:
        self._ready = ready
        statuses = health_pb2.HealthCheckResponse
        for name in _READINESS_NAMES:
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

    def _set_endpoints(self, specs: list[EndpointSpec]) -> None:
        self._pool.update(specs, time.monotonic())
        self._scraper.follow_pool()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL_SECONDS)
            self._router.sweep(time.monotonic())


def _check_free(where: Listeners) -> None:
    """grpcio reports a taken port with a page of its own, and without the cause."""
    ports = {"--grpc-port": where.grpc_port, "--grpc-health-port": where.health_port}
    ports["--metrics-port"] = where.metrics_port
    family = socket.AF_INET6 if ":" in where.host else socket.AF_INET
    with contextlib.ExitStack() as held:
        for flag, port in ports.items():
            try:
                held.enter_context(socket.create_server((where.host, port), family=family))
            except OSError as error:
                cause = str(error.strerror).partition(" (")[0]
                raise StartupError(f"cannot listen on {where.host}:{port} ({flag}): {cause}") from None
