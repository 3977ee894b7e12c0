"""Serves calls from grpcio."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator

import grpc

from picker.extproc.calls import PAUSE, Answer, Call, CallError, Methods, Status
from picker.extproc.tls import Certificate
from picker.pool.address import format_address

log = logging.getLogger(__name__)


class GrpcioServer:
    def __init__(self, methods: Methods, max_message_bytes: int) -> None:
        self._server = grpc.aio.server(
            options=[
                # Otherwise a second picker would silently share the port.
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", min(max_message_bytes, 2**31 - 1)),
                # By default grpcio starts to cancel calls when a burst leaves 1,000 unaccepted.
                ("grpc.server.max_pending_requests", 40_000),
                ("grpc.server.max_pending_requests_hard_limit", 40_000),
            ]
        )
        for path, new_call in methods.items():
            _, service, method = path.split("/")
            handlers = {method: _handler(new_call)}
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])

    async def start(self, host: str, port: int, certificate: Certificate | None) -> None:
        if certificate:
            self._server.add_secure_port(format_address(host, port), _credentials(certificate))
        else:
            self._server.add_insecure_port(format_address(host, port))
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self._server.stop(grace_seconds)


def _credentials(certificate: Certificate) -> grpc.ServerCredentials:
    def current() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([certificate.pair])

    def before_handshake() -> grpc.ServerCertificateConfiguration | None:
        return current() if certificate.renewed() else None

    return grpc.dynamic_ssl_server_credentials(current(), before_handshake)  # type: ignore[arg-type]


def _answers(call: Call, message: bytes) -> Iterator[Answer]:
    try:
        yield from call.receive(message)
    except CallError:
        raise
    except Exception:
        # grpcio would send the exception's text, which can quote a prompt, to the peer.
        log.exception("a call failed")
        raise CallError(Status.INTERNAL, "internal error") from None


def _handler(new_call: Callable[[], Call]) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def serve(messages: AsyncIterator[bytes], context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        # A coroutine, not a generator: cancellation then runs `finally` at once, not at garbage collection.
        call = new_call()
        try:
            async for message in messages:
                for answer in _answers(call, message):
                    if isinstance(answer, bytes):
                        await (asyncio.sleep(0) if answer == PAUSE else context.write(answer))
                    else:
                        await asyncio.wait([answer])
                if call.ended:
                    return
        except CallError as error:
            await context.abort(grpc.StatusCode[error.status.name], str(error))
        except grpc.aio.InternalError:
            pass  # the proxy closed the stream during a write
        finally:
            call.close()

    # With no serialisers, grpcio passes bytes straight through.
    return grpc.stream_stream_rpc_method_handler(serve)
