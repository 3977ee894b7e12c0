"""Errors that a client is told about, in the shape that OpenAI's and vLLM's clients expect."""

from typing import Any

_TYPE_OF_STATUS = {
    400: "BadRequestError",
    401: "AuthenticationError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    409: "ConflictError",
    413: "PayloadTooLargeError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, kind: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self._param = param
        self._kind = kind or _TYPE_OF_STATUS.get(status, "Error")

    def body(self) -> dict[str, Any]:
        return {
            "error": {"message": str(self), "type": self._kind, "param": self._param, "code": self.status}
        }
