"""The gRPC health service, as calls that either transport can serve."""

from collections.abc import Callable, Iterable, Mapping

from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2

from picker.extproc.calls import Call, CallError, Status

SERVICE_NAME = "envoy.service.ext_proc.v3.ExternalProcessor"
PROCESS_PATH = f"/{SERVICE_NAME}/Process"
# The names that gateways and upstream's probes ask for. "liveness" alone stays up during a drain.
_READINESS_NAMES = ("", "readiness", "inference-extension", SERVICE_NAME)
_Answer = health_pb2.HealthCheckResponse


class _Unary:
    def __init__(self, answer: Callable[[bytes], bytes]) -> None:
        self._answer = answer
        self.ended = False

    def receive(self, data: bytes) -> Iterable[bytes]:
        self.ended = True
        return [self._answer(data)]

    def close(self) -> None:
        pass


class HealthService:
    """Check alone: probes and proxies use nothing else."""

    def __init__(self) -> None:
        self.ready = False

    def methods(self) -> Mapping[str, Callable[[], Call]]:
        return {"/grpc.health.v1.Health/Check": lambda: _Unary(self._check)}

    def _statuses(self) -> dict[str, _Answer]:
        readiness = _Answer(status=_Answer.SERVING if self.ready else _Answer.NOT_SERVING)
        return {"liveness": _Answer(status=_Answer.SERVING), **dict.fromkeys(_READINESS_NAMES, readiness)}

    def _check(self, request: bytes) -> bytes:
        try:
            return self._statuses()[
                health_pb2.HealthCheckRequest.FromString(request).service
            ].SerializeToString()
        except (KeyError, DecodeError):
            raise CallError(Status.NOT_FOUND, "unknown service") from None
