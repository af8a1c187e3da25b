"""What `lowbit run` reads and prints. Only the answer goes to the standard output."""

import contextlib
import importlib
import signal
import sys
import time
from typing import TYPE_CHECKING

from rich.console import Console

from vllm_plugin_lowbit.cli.reports import INTERRUPTED, warn
from vllm_plugin_lowbit.text import without_control_codes

if TYPE_CHECKING:
    from vllm_plugin_lowbit.gateway.conversation import Conversation

QUOTES = '"""'
HELP = (
    f"{QUOTES} opens and closes several lines, /clear forgets the chat, and /bye or Ctrl-D ends it."
)


def first_question(prompt: list[str]) -> str | None:
    """The prompt and then what is piped in. None asks for a chat."""
    if sys.stdin.isatty():
        return prompt[0] if prompt and prompt[0].strip() else None
    try:
        piped = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"What is piped in is not text in UTF-8: {error}") from None
    if question := "\n\n".join(filter(str.strip, [*prompt, piped])):
        return question
    raise ValueError("There is no question. Give a PROMPT, pipe text in, or use a terminal.")


class TerminalChat:
    def __init__(self, conversation: "Conversation") -> None:
        self._conversation = conversation
        self._aside = Console(stderr=True, style="dim", soft_wrap=True)
        for number in (signal.SIGTERM, signal.SIGHUP):  # Only Ctrl-C lets the chat go on.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: sys.exit(128 + number))

    def go_on(self) -> int:
        from vllm_plugin_lowbit.gateway.conversation import RefusedError

        importlib.import_module("readline")  # It gives `input` editing and a history.
        self._note(f"{HELP}\n")
        while True:
            try:
                match question := _read_question():
                    case "/bye":
                        return 0
                    case "/clear":
                        self._conversation.turns.clear()
                    case _ if question:
                        self.ask(question)
            except (RefusedError, UnicodeError) as refusal:
                warn(refusal)
            except KeyboardInterrupt:
                self._note("\n")
            except EOFError:
                self._note("\n")
                return 0

    def ask(self, question: str) -> int:
        status, first, latest = 0, None, None
        try:
            with contextlib.closing(self._conversation.ask(question)) as pieces:
                for kind, text in pieces:
                    first = first or (time.perf_counter(), self._conversation.tokens)
                    self._show(kind, without_control_codes(text), latest)
                    latest = kind
        except KeyboardInterrupt:
            status = INTERRUPTED
        finally:
            if latest:
                self._show(latest, "\n", latest)
        if first:
            tokens = self._conversation.tokens
            rate = (tokens - first[1]) / (time.perf_counter() - first[0])
            limit = ", up to the limit" if self._conversation.hit_limit else ""
            self._note(f"({tokens} tokens{limit}; {rate:.1f} a second)\n")
        return status

    def _show(self, kind: str, text: str, latest: str | None) -> None:
        if kind == "reasoning":
            return self._note(text if latest == kind else f"Thinking: {text}")
        if latest == "reasoning":
            self._note("\n\n")
        print(text, end="", flush=True)

    def _note(self, text: str) -> None:
        self._aside.out(text, end="", highlight=False)


def _read_question() -> str:
    lines = [input(">>> ").strip()]
    if not lines[0].startswith(QUOTES):
        return lines[0]
    while not (text := "\n".join(lines).removeprefix(QUOTES).rstrip()).endswith(QUOTES):
        lines.append(input("... "))
    return text.removesuffix(QUOTES).strip("\n")
