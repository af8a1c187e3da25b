"""Whether a request can reach the engine's process.

A value that cannot be encoded leaves its request waiting for ever, and one that cannot be decoded
ends the thread that receives every request.
"""

import functools
from array import array

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

# What a caller gives, as opposed to what vLLM works out.
GIVEN_FIELDS = ("request_id", "priority", "cache_salt", "session_id", "data_parallel_rank")
CODEC_ERRORS = (OverflowError, RecursionError, TypeError, ValueError, msgspec.MsgspecError)


def check_transport(request: EngineCoreRequest) -> None:
    try:
        array("i", request.prompt_token_ids or ())
    except (OverflowError, TypeError) as error:
        raise _refusal("prompt", error) from error
    for field in GIVEN_FIELDS:
        check_value(getattr(request, field), EngineCoreRequest, field)
    try:
        _send(request.params, type(request.params))
    except CODEC_ERRORS as error:
        for field in _types(type(request.params)):  # The codec's own message may name none.
            check_value(getattr(request.params, field), type(request.params), field)
        raise VLLMValidationError(f"The request cannot be sent to the engine: {error}") from error


def check_value(value: object, struct: type[msgspec.Struct], field: str) -> None:
    try:
        _send(value, _types(struct)[field])
    except CODEC_ERRORS as error:
        raise _refusal(field, error) from error


def _refusal(field: str, error: Exception) -> VLLMValidationError:
    return VLLMValidationError(
        f"{field} holds a value that the engine cannot take: {error}", parameter=field
    )


@functools.cache
def _types(struct: type[msgspec.Struct]) -> dict[str, type]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


def _send(value: object, kind: type) -> None:
    # New codecs each time, since they hold state and requests are checked in several threads.
    MsgpackDecoder(kind, share_mem=False).decode(MsgpackEncoder().encode(value))
