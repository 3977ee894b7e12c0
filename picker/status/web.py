"""The HTTP server on the metrics port."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from importlib.resources import files

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

# From the Authorization header and the path to an HTTP status; 200 lets the request in.
Guard = Callable[[str | None, str], Awaitable[int]]

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def status_app(
    registry: CollectorRegistry, is_ready: Callable[[], bool], guard: Guard | None = None
) -> web.Application:
    def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"content-type": CONTENT_TYPE_LATEST})

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="ready\n") if is_ready() else web.Response(status=503, text="not ready\n")

    app = web.Application()
    app.router.add_get("/metrics", _guarded(metrics, guard))
    app.router.add_get("/readyz", readiness)
    return app


def add_status_page(app: web.Application, document: Callable[[str], object], guard: Guard | None) -> None:
    """`document` takes the request id to look for, which may be empty."""

    def data(request: web.Request) -> web.Response:
        body = msgspec.json.encode(document(request.query.get("request_id", "")))
        return web.Response(body=body, content_type="application/json", headers=_PAGE_HEADERS)

    app.router.add_get("/status.json", _guarded(data, guard))
    for path, (name, content_type) in _PAGE_FILES.items():
        app.router.add_get(path, _guarded(_page_file(name, content_type), guard))


def _page_file(name: str, content_type: str) -> Callable[[web.Request], web.Response]:
    text = (files("picker.status") / "page" / name).read_text(encoding="utf-8")
    return lambda _: web.Response(text=text, content_type=content_type, headers=_PAGE_HEADERS)


def _guarded(answer: Callable[[web.Request], web.Response], guard: Guard | None) -> Handler:
    """Whoever may read /metrics may read every page."""

    async def handle(request: web.Request) -> web.Response:
        if guard and (status := await guard(request.headers.get("authorization"), "/metrics")) != 200:
            return web.Response(status=status, text=f"{HTTPStatus(status).phrase}\n")
        return answer(request)  # on the event loop, so that it is one consistent view of the ledger

    return handle
