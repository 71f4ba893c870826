"""Turns whatever went wrong into a status and OpenAI's error object."""

import logging
from collections.abc import Mapping

from ebbtide.server.openai.replies import ErrorDetail, ErrorReply
from ebbtide.serving.models import UnknownModelError
from ebbtide.serving.pooling.results import PoolingFailedError
from ebbtide.types.errors import (
    EbbtideError,
    EngineDeadError,
    InvalidRequestError,
    OverloadedError,
    PromptTooLongError,
)

RETRY_AFTER_SECONDS = 1

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

logger = logging.getLogger(__name__)


class HttpError(Exception):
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
        self.code = code
        self.headers = headers or {}

    @property
    def message(self) -> str:
        """A path or a library's message may hold what UTF-8 cannot."""
        return str(self).encode(errors="backslashreplace").decode()

    def to_reply(self) -> ErrorReply:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return ErrorReply(
            ErrorDetail(self.message, _TYPES.get(self.status, kind), self.param, self.code)
        )


def http_error_for(error: Exception, request_id: str | None = None) -> HttpError:
    """It has no traceback, whose frames would hold what the request held. A bug is logged."""
    match error:
        case HttpError():
            error.__context__ = None
            return error.with_traceback(None)
        case UnknownModelError():
            return HttpError(404, str(error), param=error.param, code="model_not_found")
        case PromptTooLongError():
            return HttpError(400, str(error), param=error.param, code="context_length_exceeded")
        case InvalidRequestError():
            return HttpError(400, str(error), param=error.param)
        case OverloadedError():
            headers = {"retry-after": str(RETRY_AFTER_SECONDS)}
            return HttpError(429, str(error), code="queue_full", headers=headers)
        case EngineDeadError():
            return HttpError(503, str(error), code="engine_unavailable")
        case PoolingFailedError():
            return HttpError(503, str(error))
        case EbbtideError():
            return HttpError(400, str(error))
    logger.error("Request %.200r failed.", request_id, exc_info=error)
    return HttpError(500, f"internal error ({type(error).__name__}); see the log.")
