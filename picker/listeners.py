"""The picker's three ports: ext-proc, gRPC health, and metrics."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from picker.errors import StartupError
from picker.extproc import grpc_transport, tls
from picker.extproc.exchange import Exchange
from picker.pool.address import format_address

log = logging.getLogger(__name__)

# The names that gateways and upstream's probes ask for. "liveness" alone stays up during a drain.
_READINESS_NAMES = ("", "readiness", "inference-extension", grpc_transport.SERVICE_NAME)


@dataclass(frozen=True, slots=True)
class ListenSettings:
    host: str
    grpc_port: int
    health_port: int
    metrics_port: int
    secure: bool
    cert_path: Path | None
    reload_certificate: bool
    metrics_cert_path: Path | None
    metrics_client_ca: Path | None


class Listeners:
    def __init__(
        self, settings: ListenSettings, new_exchange: Callable[[], Exchange], max_body_bytes: int
    ) -> None:
        self._settings = settings
        self._health = health.aio.HealthServicer()
        self.ready = False
        self._processor = grpc_transport.new_server(max_body_bytes)
        grpc_transport.add_processor(self._processor, new_exchange)
        # The kubelet's gRPC probe cannot speak TLS, so health has a plain port too.
        self._probes = grpc_transport.new_server(max_body_bytes=0)
        for server in (self._processor, self._probes):
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)

    async def open(self, status_app: web.Application, running: contextlib.AsyncExitStack) -> None:
        """Listens, alive but not ready, until `running` is closed."""
        where = self._settings
        _check_free(where)
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        address = format_address(where.host, where.grpc_port)
        if where.secure:
            certificate = tls.Certificate(where.cert_path, reload=where.reload_certificate)
            self._processor.add_secure_port(address, grpc_transport.credentials(certificate))
        else:
            self._processor.add_insecure_port(address)
        self._probes.add_insecure_port(format_address(where.host, where.health_port))
        for server in (self._probes, self._processor):
            await server.start()
            running.push_async_callback(server.stop, None)
        status = web.AppRunner(status_app, access_log=None, shutdown_timeout=1)
        await status.setup()
        running.push_async_callback(status.cleanup)
        https = where.metrics_cert_path and tls.server_context(
            where.metrics_cert_path, where.metrics_client_ca
        )
        await web.TCPSite(status, where.host, where.metrics_port, ssl_context=https or None).start()
        log.info(
            "listening", extra={"address": address, "tls": where.secure, "metrics_port": where.metrics_port}
        )

    async def set_ready(self, ready: bool) -> None:
        self.ready = ready
        statuses = health_pb2.HealthCheckResponse
        for name in _READINESS_NAMES:
            await self._health.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def drain(self, delay_seconds: float, limit_seconds: float) -> None:
        """Takes new requests for a while longer, since gateways notice an unready picker late."""
        await self.set_ready(False)
        await asyncio.sleep(min(delay_seconds, limit_seconds))
        await self._processor.stop(max(0.0, limit_seconds - delay_seconds))


def _check_free(where: ListenSettings) -> None:
    """grpcio reports a taken port with a page of its own, and without the cause."""
    ports = {
        "--grpc-port": where.grpc_port,
        "--grpc-health-port": where.health_port,
        "--metrics-port": where.metrics_port,
    }
    family = socket.AF_INET6 if ":" in where.host else socket.AF_INET
    with contextlib.ExitStack() as held:
        for flag, port in ports.items():
            try:
                held.enter_context(socket.create_server((where.host, port), family=family))
            except OSError as error:
                cause = str(error.strerror).partition(" (")[0]
                raise StartupError(f"cannot listen on {where.host}:{port} ({flag}): {cause}") from None
