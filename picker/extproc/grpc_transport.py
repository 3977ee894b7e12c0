"""Feeds exchanges from a grpcio server."""

import logging
from collections.abc import AsyncIterator, Callable

import grpc
from google.protobuf.message import DecodeError

from picker.extproc.exchange import Exchange, ProtocolError
from picker.extproc.tls import Certificate

log = logging.getLogger(__name__)

SERVICE_NAME = "envoy.service.ext_proc.v3.ExternalProcessor"
_ENVELOPE_BYTES = 2**20  # room for a message's headers and metadata beside a buffered body


def new_server(max_body_bytes: int) -> grpc.aio.Server:
    return grpc.aio.server(
        options=[
            # Otherwise a second picker would silently share the port.
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", min(2 * max_body_bytes + _ENVELOPE_BYTES, 2**31 - 1)),
            # By default grpcio starts to cancel calls when a burst leaves 1,000 unaccepted.
            ("grpc.server.max_pending_requests", 40_000),
            ("grpc.server.max_pending_requests_hard_limit", 40_000),
        ]
    )


def credentials(certificate: Certificate) -> grpc.ServerCredentials:
    def before_handshake() -> grpc.ServerCertificateConfiguration | None:
        return (
            grpc.ssl_server_certificate_configuration([certificate.pair]) if certificate.renewed() else None
        )

    first = grpc.ssl_server_certificate_configuration([certificate.pair])
    return grpc.dynamic_ssl_server_credentials(first, before_handshake)  # type: ignore[arg-type]


def add_processor(server: grpc.aio.Server, new_exchange: Callable[[], Exchange]) -> None:
    async def process(
        messages: AsyncIterator[bytes], context: grpc.aio.ServicerContext[bytes, bytes]
    ) -> None:
        # A coroutine, not a generator: cancellation then runs `finally` at once, not at garbage collection.
        exchange = new_exchange()
        try:
            async for message in messages:
                for answer in exchange.receive(message):
                    await context.write(answer)
                if exchange.rejected:
                    return
        except (ProtocolError, DecodeError) as error:
            log.warning("bad ext-proc message", extra={"error": str(error)})
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except grpc.aio.InternalError:
            pass  # the proxy closed the stream during a write
        finally:
            exchange.close()

    # With no serialisers, grpcio passes bytes straight through.
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(process)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(SERVICE_NAME, {"Process": handler})]
    )
