"""Gives a streamed request that is refused the status that it would get without streaming.

vLLM sends a stream's 200 before it checks the request. Here the response waits for the engine's
first output.
"""

import contextlib
from collections.abc import AsyncGenerator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMClientError

from vllm_plugin_lowbit.serving.server.error_response import error_response

Output = TypeVar("Output")


@dataclass
class Outcome:
    has_output: bool = False
    refusal: Exception | None = None


_outcome: ContextVar[Outcome] = ContextVar("outcome")


async def observed(outputs: AsyncGenerator[Output, None]) -> AsyncGenerator[Output, None]:
    """The engine's outputs for the current HTTP request, whose middleware learns how they go."""
    outcome = _outcome.get(Outcome())
    try:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                outcome.has_output = True
                yield output
    except VLLMClientError as refusal:
        outcome.refusal = refusal
        raise


class StreamStatus:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        outcome = Outcome()
        held: list[Message] = []

        async def hold(message: Message) -> None:
            if not (held or _starts_stream(message)):
                return await send(message)
            held.append(message)
            if outcome.refusal is None and (outcome.has_output or _cannot_wait(message)):
                while held:
                    await send(held.pop(0))

        token = _outcome.set(outcome)
        try:
            await self.app(scope, receive, hold)
        except Exception as error:
            # Starlette thinks that the response has started, and so wraps what it would answer.
            outcome.refusal = outcome.refusal or _as_refusal(error.__cause__ or error)
            if not (held and outcome.refusal):
                raise
        finally:
            _outcome.reset(token)
        if held and outcome.refusal:
            await error_response(outcome.refusal)(scope, receive, send)
        else:
            for message in held:  # The client has left. Outer middleware still wants a response.
                await send(message)


def _as_refusal(error: BaseException) -> Exception | None:
    """Only what vLLM answers with a 4xx outside a stream."""
    if isinstance(error, Exception) and create_error_response(error).error.code < 500:
        return error
    return None


def _starts_stream(message: Message) -> bool:
    if message["type"] != "http.response.start":
        return False
    return Headers(scope=message).get("content-type", "").startswith("text/event-stream")


def _cannot_wait(message: Message) -> bool:
    """The end of the stream, or a comment that is there to keep the connection alive."""
    if message["type"] != "http.response.body":
        return False
    return not message.get("more_body") or message["body"].startswith(b":")
