"""Refusals, in OpenAI's error shape."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from engine_bridge.protocol.errors import BadInput, Busy, Unavailable

_CODES = {
    400: "invalid_value",
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    408: "timeout",
    409: "busy",
    413: "body_too_large",
    415: "not_json",
    422: "invalid_value",
    429: "queue_full",
    500: "failed",
    503: "unavailable",
}
_RETRY = {"Retry-After": "1"}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code or _CODES[status]
        self.headers = _RETRY if status == 429 else headers

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case HTTPException():
                return cls(error.status_code, error.detail, headers=error.headers)
            case BadInput():
                return cls(400, str(error))
            case Busy():
                return cls(409, str(error))
            case Unavailable():
                return cls(503, str(error))
        return cls(
            500, f"the API server failed with {type(error).__name__}; its log has the details"
        )

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)
