"""Reads JSON bodies within a limit for each and a limit for all together."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from aiohttp import web

from backend.server.errors import ApiError

MAX_BODY_BYTES = 64 * 2**20
MAX_BUFFERED_BYTES = 4 * MAX_BODY_BYTES
# So that stalled uploads cannot keep the shared allowance for ever.
UPLOAD_TIMEOUT_S = 120.0

Body = TypeVar("Body")

_LOCATION = re.compile(r" - at `\$([^`]*)`$")
_MISSING_FIELD = re.compile(r"missing required field `(\w+)`")


class BodyReader:
    def __init__(self) -> None:
        self._buffered_bytes = 0

    @asynccontextmanager
    async def read(self, request: web.Request, shape: type[Body]) -> AsyncIterator[Body]:
        """The body counts against the shared limit until the block ends."""
        data = bytearray()
        try:
            await self._receive(request, data)
            yield _decode(data, shape)
        finally:
            self._buffered_bytes -= len(data)

    async def _receive(self, request: web.Request, data: bytearray) -> None:
        _check_size(request.content_length or 0)
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_S):
                async for piece in request.content.iter_any():
                    _check_size(len(data) + len(piece))
                    if self._buffered_bytes + len(piece) > MAX_BUFFERED_BYTES:
                        raise ApiError(
                            429, f"Uploads in progress fill the {MAX_BUFFERED_BYTES} bytes allowed."
                        )
                    self._buffered_bytes += len(piece)
                    data += piece
        except TimeoutError:
            raise ApiError(408, f"The body did not arrive within {UPLOAD_TIMEOUT_S:g} s.") from None
        except web.RequestPayloadError:
            raise ApiError(400, "The body is cut short or does not match its encoding.") from None


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.")


def _decode(data: bytearray, shape: type[Body]) -> Body:
    try:
        # Lax, as vLLM is: load generators that compute a length send 128.0.
        return msgspec.json.decode(data, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"Invalid request: {error}", _parameter(str(error)), "Bad Request") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}", "body", "Bad Request") from None


def _parameter(problem: str) -> str:
    location, missing = _LOCATION.search(problem), _MISSING_FIELD.search(problem)
    return "body" + (location[1] if location else "") + (f".{missing[1]}" if missing else "")
