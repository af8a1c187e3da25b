"""A middleware's refusal, in the form of vLLM's own errors."""

from http import HTTPStatus

from starlette.responses import JSONResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response


def error_response(
    cause: Exception | str,
    kind: str = "BadRequestError",
    status: HTTPStatus = HTTPStatus.BAD_REQUEST,
) -> JSONResponse:
    """An exception brings its own kind and status."""
    body = create_error_response(cause, kind, status)
    return JSONResponse(body.model_dump(), body.error.code)
