"""Refuses a request that is too large while it arrives, before anything has parsed it."""

from collections import deque
from contextvars import ContextVar
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_plugin_lowbit.serving.server.error_response import error_response

MB = 1_000_000
# For each MB of the limit. Parsed and validated, a value costs hundreds of times its bytes.
VALUES, TEXTS_AND_OBJECTS = 40_000, 4_000
MANY_VALUES = 500

has_many_values = ContextVar("has_many_values", default=False)  # Of the request at hand.


class BodyLimit:
    def __init__(self, app: ASGIApp, megabytes: int) -> None:
        self.app, self._megabytes = app, megabytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        announced = int(Headers(scope=scope).get("content-length", 0))
        messages, tally = deque[Message](), Tally()
        while not (excess := self._excess(announced, tally)):
            if messages and not messages[-1].get("more_body"):
                break
            messages.append(await receive())
            tally.add(messages[-1].get("body", b""))
        if excess:
            advice = "Send less at a time, or raise the server's lowbit option 'request_mb'."
            problem = f"The request has more than {excess}. {advice}"
            answer = error_response(problem, "ContentTooLarge", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            return await answer(scope, receive, send)

        async def replay() -> Message:
            return messages.popleft() if messages else await receive()

        has_many_values.set(tally.values > MANY_VALUES)
        await self.app(scope, replay, send)

    def _excess(self, announced: int, tally: "Tally") -> str | None:
        for found, per_megabyte, unit in (
            (max(announced, tally.bytes), MB, "bytes"),
            (tally.values, VALUES, "JSON values"),
            (tally.texts_and_objects, TEXTS_AND_OBJECTS, "JSON strings, arrays and objects"),
        ):
            if found > (limit := per_megabyte * self._megabytes):
                return f"{limit:,} {unit}"
        return None


class Tally:
    """Counts the punctuation of JSON that comes in pieces, but not what its strings hold."""

    def __init__(self) -> None:
        self.bytes = self.values = self._quotes = self._brackets = 0
        self._start = self._open_escape = b""

    @property
    def texts_and_objects(self) -> int:
        return self._quotes // 2 + self._brackets

    def add(self, piece: bytes) -> None:
        self.bytes += len(piece)
        self._start = (self._start + piece[:4])[:4]
        if self._start.startswith(b"--"):  # An uploaded file, which no parser takes for JSON.
            return
        if b"\0" in self._start:  # In UTF-16 any letter may hold a quote's byte, so all counts.
            piece = piece.replace(b'"', b"[")
        plain = (self._open_escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if plain.endswith(b"\\") else b""
        parts = plain.split(b'"')
        outside = b"".join(parts[self._quotes % 2 :: 2])
        self._quotes += len(parts) - 1
        self._brackets += outside.count(b"{") + outside.count(b"[")
        self.values += outside.count(b",")
