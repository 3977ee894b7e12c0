"""Stands between a client and the API server, and spoils watches on demand."""

import asyncio
import json
import ssl

import aiohttp
from aiohttp import web

from workbench.stack import LOOPBACK

_TOO_OLD = {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old resource version"}


class ApiProxy:
    """`fault` is "dropped", "silent", "410 event" or "410 status"; or for all calls "hung" or "starting"."""

    def __init__(self, cluster):
        self.fault = None
        self.watches = set()
        self.calls = []
        self._cluster = cluster

    async def __aenter__(self):
        trust = ssl.create_default_context(cafile=self._cluster.certificate)
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust))
        identity = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        identity.load_cert_chain(self._cluster.certificate, self._cluster.key)
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0, ssl_context=identity).start()
        self.url = f"https://{LOOPBACK}:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        await self._session.close()

    def spoil(self, fault):
        self.fault = fault
        if fault not in ("silent", "hung"):
            for connection in self.watches:
                connection.abort()

    async def _handle(self, request):
        self.calls.append(request.path)
        if self.fault == "hung":
            await asyncio.Event().wait()
        if self.fault == "starting":
            return web.json_response({"message": "no role has been read yet"}, status=403)
        if "watch" not in request.query:
            async with self._forward(request, await request.read()) as reply:
                return web.Response(status=reply.status, body=await reply.read())
        if self.fault == "dropped":
            request.transport.abort()
            return web.Response()
        if self.fault == "410 status":
            return web.json_response(_TOO_OLD, status=410)
        if self.fault == "410 event":
            return web.Response(text=json.dumps({"type": "ERROR", "object": _TOO_OLD}) + "\n")
        return await self._relay_watch(request)

    async def _relay_watch(self, request):
        async with self._forward(request, None) as reply:
            response = web.StreamResponse(status=reply.status)
            await response.prepare(request)
            self.watches.add(connection := request.transport)
            try:
                async for data in reply.content.iter_any():
                    if self.fault is None:
                        # In two pieces, as a chunk need not be a whole event.
                        await response.write(data[: len(data) // 2])
                        await response.write(data[len(data) // 2 :])
                if self.fault is not None:  # a dead connection does not even say that it has ended
                    await asyncio.Event().wait()
            finally:
                self.watches.discard(connection)
        return response

    def _forward(self, request, body):
        headers = {name: request.headers[name] for name in ("authorization", "content-type")}
        url = self._cluster.url + request.raw_path
        return self._session.request(request.method, url, data=body, headers=headers)
