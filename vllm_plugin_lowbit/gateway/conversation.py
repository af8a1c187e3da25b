"""`lowbit run`: a chat with a server that nobody else can reach."""

import contextlib
import json
import select
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal

import httpx

from vllm_plugin_lowbit.gateway.entry import Entry
from vllm_plugin_lowbit.gateway.launcher import Launcher
from vllm_plugin_lowbit.gateway.server import POLL_SECONDS, reason_in
from vllm_plugin_lowbit.gateway.settings import read_flags
from vllm_plugin_lowbit.serving.server import command

Piece = tuple[Literal["reasoning", "content"], str]
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


class RefusedError(ValueError):
    """The server goes on, and the chat is as it was before the question."""


class Conversation:
    def __init__(self, entry: Entry, http: httpx.Client) -> None:
        self._entry, self._http = entry, http
        self.turns: list[dict[str, str]] = []
        self.tokens = 0  # Of the latest answer, so far.
        self.hit_limit = False

    def ask(self, question: str) -> Generator[Piece, None, None]:
        """What has come of an answer that is broken off stays in the chat."""
        asked, answer = {"role": "user", "content": question}, ""
        chat: dict[str, Any] = {"messages": [*self.turns, asked], **STREAM}
        if self.turns:  # Old turns may go, but a lone question is never cut.
            chat["truncation"] = "auto"
        self.tokens, self.hit_limit = 0, False
        try:
            for chunk in self._chunks(self._entry.completed(chat)):
                self.tokens = chunk["usage"]["completion_tokens"]
                for choice in chunk["choices"]:
                    self.hit_limit = choice.get("finish_reason") == "length"
                    if text := choice["delta"].get("reasoning"):
                        yield "reasoning", text
                    if text := choice["delta"].get("content"):
                        answer += text
                        yield "content", text
        finally:
            if answer:
                self.turns += [asked, {"role": "assistant", "content": answer}]

    def _chunks(self, chat: dict[str, Any]) -> Iterator[dict[str, Any]]:
        try:
            with self._http.stream("POST", "/v1/chat/completions", json=chat) as response:
                if response.status_code == httpx.codes.NOT_FOUND:
                    raise ValueError(f"{self._entry.names[0]} writes no text. Use `lowbit serve`.")
                if response.is_error:
                    kind = RefusedError if response.is_client_error else RuntimeError
                    raise kind(json.loads(response.read())["error"]["message"])
                # Not by `iter_lines`, which also ends a line at separators that text may hold.
                rest = b""
                for data in response.iter_bytes():
                    *lines, rest = (rest + data).split(b"\n")
                    yield from (_chunk_in(line) for line in lines if line.startswith(b"data: {"))
        except httpx.TransportError:
            raise RuntimeError("The model's server has died.") from None


def _chunk_in(line: bytes) -> dict[str, Any]:
    if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
        raise RuntimeError(chunk["error"]["message"])
    return chunk


@contextlib.contextmanager
def conversation_with(entry: Entry, words: Sequence[str]) -> Iterator[Conversation]:
    port, models = read_flags([entry], words)
    command.prepare_to_fork(port)
    with contextlib.closing(Launcher(models, None)) as launcher, launcher.start(0) as channel:
        transport = httpx.HTTPTransport(uds=launcher.socket_of(0))
        with httpx.Client(base_url="http://model", transport=transport, timeout=None) as http:
            heard = b""
            while not _is_ready(http):
                if select.select([channel], [], [], POLL_SECONDS)[0]:
                    if not (data := channel.recv(1 << 16)):
                        raise RuntimeError(reason_in(dict(map(json.loads, heard.splitlines()))))
                    heard += data
            yield Conversation(entry, http)


def _is_ready(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False
