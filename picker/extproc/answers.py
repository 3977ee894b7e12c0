"""The serialised messages that the picker sends to Envoy."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Literal

from picker.errors import RejectedError
from picker.extproc import headers
from picker.extproc import wire_pb2 as wire

MAX_PIECE_BYTES = 62_000  # what gateways are known to accept in one streamed response

Stage = Literal["request_headers", "request_body", "response_headers", "response_body"]
BodyStage = Literal["request_body", "response_body"]

_ERROR_TYPES = {
    400: "invalid_request_error",
    404: "not_found_error",
    413: "invalid_request_error",
    429: "rate_limit_error",
}

REQUEST_TRAILERS = wire.ProcessingResponse(request_trailers=wire.Empty()).SerializeToString()
RESPONSE_TRAILERS = wire.ProcessingResponse(response_trailers=wire.Empty()).SerializeToString()


def proceed(
    stage: Stage,
    *,
    set_headers: Mapping[str, str] | None = None,
    remove_headers: Sequence[str] = (),
    body: bytes | None = None,
    destinations: Sequence[str] = (),
) -> bytes:
    """Lets the stage go on, with any changes. The destinations go in both header and metadata."""
    message = wire.ProcessingResponse()
    common: wire.CommonResponse = getattr(message, stage).response
    common.SetInParent()
    if destinations:
        listed = ",".join(destinations)
        set_headers = {**(set_headers or {}), headers.DESTINATION: listed}
        attempts = dict(zip(headers.ATTEMPT_KEYS, cycle(destinations), strict=False))
        message.dynamic_metadata.update(
            {headers.LB_NAMESPACE: {headers.DESTINATION: listed}, headers.OWN_NAMESPACE: attempts}
        )
        common.clear_route_cache = True
    if set_headers or remove_headers:
        _mutate(common.header_mutation, set_headers or {}, remove_headers)
    if body is not None:
        common.body_mutation.body = body
    return message.SerializeToString()


def piece(stage: BodyStage, data: bytes, *, last: bool) -> bytes:
    """Part of a body in full-duplex mode."""
    message = wire.ProcessingResponse()
    streamed: wire.HttpBody = getattr(message, stage).response.body_mutation.streamed_response
    streamed.body = data
    streamed.end_of_stream = last
    return message.SerializeToString()


def pieces(stage: BodyStage, data: bytes | bytearray, *, last: bool) -> Iterator[bytes]:
    """Lazy, so that a large body is never held twice. An empty body is one empty piece."""
    for start in range(0, len(data) or 1, MAX_PIECE_BYTES):
        end = start + MAX_PIECE_BYTES
        yield piece(stage, bytes(data[start:end]), last=last and end >= len(data))


def rejection(error: RejectedError) -> bytes:
    message = wire.ProcessingResponse()
    immediate = message.immediate_response
    immediate.status.code = error.status
    immediate.details = f"tokenway_{error.code}"
    kind = _ERROR_TYPES.get(error.status, "server_error")
    detail = {"message": str(error), "type": kind, "param": None, "code": error.code}
    immediate.body = json.dumps({"error": detail}).encode()
    retry = {"retry-after": "1"} if error.status in (429, 503) else {}
    _mutate(immediate.headers, {"content-type": "application/json", **retry}, ())
    return message.SerializeToString()


def _mutate(mutation: wire.HeaderMutation, to_set: Mapping[str, str], to_remove: Sequence[str]) -> None:
    mutation.remove_headers.extend(name for name in to_remove if name not in to_set)
    for name, value in to_set.items():
        mutation.set_headers.add(
            header=wire.HeaderValue(key=name.encode(), raw_value=value.encode()),
            append_action=wire.HeaderValueOption.OVERWRITE_IF_EXISTS_OR_ADD,
        )
