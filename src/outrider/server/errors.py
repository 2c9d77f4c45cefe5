"""Failures, in OpenAI's shape."""

import re
from typing import Any

from starlette.exceptions import HTTPException

from outrider.errors import StageError

ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A message that starts with a field's name, as the engine's do, sets `param`."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case ValueError():
                return cls(400, str(error))
            case StageError():
                return cls(503, str(error), "engine_stopped")
            case HTTPException():
                return cls(error.status_code, error.detail)
        return cls(500, "the server has a fault; its log has the details")

    def body(self) -> dict[str, Any]:
        field = re.match(r"([a-z_][\w.\[\]]*)(?::| \()", str(self))
        fallback = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": str(self),
                "type": ERROR_TYPES.get(self.status, fallback),
                "param": field[1] if field else None,
                "code": self.code,
            }
        }
