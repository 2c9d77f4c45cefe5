"""Failures, in OpenAI's shape and in Anthropic's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from starlette.exceptions import HTTPException

from outrider.errors import StageError
from outrider.patience import GaveUp

ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A message that starts with a field's name, as the engine's do, sets `param`."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        match error:
            case ApiError():
                return error
            case ValueError():
                return cls(400, str(error))
            case GaveUp():
                return cls(400, f"the request is too costly: {error}", "too_costly")
            case RecursionError():
                return cls(400, "the request body is nested too deeply")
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

    def for_anthropic(self) -> dict[str, Any]:
        kinds = ERROR_TYPES | {413: "request_too_large", 503: "overloaded_error"}
        fallback = "invalid_request_error" if self.status < 500 else "api_error"
        # Its clients look for these words, and then compact their history.
        lead = "prompt is too long: " * (self.code == "context_length_exceeded")
        return {
            "type": "error",
            "error": {"type": kinds.get(self.status, fallback), "message": lead + str(self)},
        }

    def for_path(self, path: str) -> dict[str, Any]:
        return self.for_anthropic() if path.startswith("/v1/messages") else self.body()


@contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Gives a field at fault the client's name for it, where inner layers know it by another."""
    try:
        yield
    except (ValueError, ApiError) as error:
        if not (known := next((name for name in names if str(error).startswith(name)), None)):
            raise
        cause = ApiError.of(error)
        message = names[known] + str(error).removeprefix(known)
        raise ApiError(cause.status, message, cause.code) from None
