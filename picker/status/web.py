"""The HTTP server on the metrics port."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

# From the Authorization header and the path to an HTTP status; 200 lets the request in.
Guard = Callable[[str | None, str], Awaitable[int]]


def status_app(
    registry: CollectorRegistry, is_ready: Callable[[], bool], guard: Guard | None = None
) -> web.Application:
    async def metrics(request: web.Request) -> web.Response:
        if guard and (status := await guard(request.headers.get("authorization"), "/metrics")) != 200:
            return web.Response(status=status, text=f"{HTTPStatus(status).phrase}\n")
        # On the event loop, so that the page is one consistent view of the ledger.
        return web.Response(body=generate_latest(registry), headers={"content-type": CONTENT_TYPE_LATEST})

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="ready\n") if is_ready() else web.Response(status=503, text="not ready\n")

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    app.router.add_get("/readyz", readiness)
    return app
