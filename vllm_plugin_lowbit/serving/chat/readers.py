"""Our own parsers, for a dialect that none of vLLM's reads. Each instance reads one answer.

A whole answer is read as a stream of one piece, so the two cannot differ.
"""

import bisect
import json
import secrets
from collections.abc import Sequence
from typing import Any, ClassVar

import regex
from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    ExtractedToolCallInformation,
    FunctionCall,
    ToolCall,
)
from vllm.reasoning import ReasoningParser
from vllm.tool_parsers import ToolParser
from vllm.tool_parsers.utils import get_function_tools

from vllm_plugin_lowbit.chat.call_form import MARKER, NAME, WILDCARDS
from vllm_plugin_lowbit.chat.dialect import PIECE, Dialect, Thinking

PROMPT_END = 1024  # The tokens of a prompt that tell whether it has opened the reasoning.


def prompt_end(tokenizer: Any, prompt: Sequence[int]) -> str:
    return tokenizer.decode(list(prompt[-PROMPT_END:]), skip_special_tokens=False)


def keep_control_tokens(request: Any) -> None:
    request.skip_special_tokens = request.spaces_between_special_tokens = False


def _is_control_token(tokenizer: Any, text: str) -> bool:
    """vLLM leaves those out of an answer's text, unless the request asks for them."""
    id = tokenizer.get_vocab().get(text)
    return id is not None and not tokenizer.decode([id], skip_special_tokens=True)


def _pattern(part: str, name: str = "") -> str:
    """It takes any blanks beside a marker, since a tokenizer may add its own."""
    patterns = []
    for piece in PIECE.findall(part):
        if piece.isspace():
            patterns.append(r"\s*")
        elif MARKER.fullmatch(piece):
            patterns += [r"\s*", regex.escape(piece), r"\s*"]
        else:
            patterns.append((WILDCARDS | {NAME: name}).get(piece, regex.escape(piece)))
    return regex.sub(r"(\\s\*)+", r"\\s*", "".join(patterns))


class ReasoningReader(ReasoningParser):
    """The prompt says whether an answer starts inside its reasoning. If not, it may open one."""

    thinking: ClassVar[Thinking]
    engine_based_streaming = True  # So vLLM passes only the new text, and says when it ends.

    def __init__(self, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._held = ""  # What may be the start of a marker.
        self._is_reasoning = self._has_reasoned = self._has_ended = False

    @property
    def reasoning_start_str(self) -> str:
        return self.thinking.opening

    @property
    def reasoning_end_str(self) -> str:
        return self.thinking.closing

    def adjust_request(self, request: Any) -> Any:
        markers = MARKER.findall("".join(self.thinking))
        if any(_is_control_token(self.model_tokenizer, marker) for marker in markers):
            keep_control_tokens(request)
        return request

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        prompt = prompt_end(self.model_tokenizer, prompt_token_ids)
        self._is_reasoning = self.thinking.is_open(prompt)

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """The engine has no such parser to wait for: a grammar has the reasoning inside it."""
        return False

    def has_engine_confirmed_reasoning_end(self) -> bool:
        return self._has_ended

    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        return input_ids[self._tokens_to_closing(input_ids) or 0 :]

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        if not self._has_reasoned:
            return 0
        return self._tokens_to_closing(token_ids) or len(token_ids)

    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        read = self._read(model_output, is_last=True)
        return read.reasoning, read.content

    def extract_reasoning_streaming(
        self, previous_text: str, current_text: str, delta_text: str, *ids: Any, **named: Any
    ) -> DeltaMessage | None:
        return _unless_empty(self._read(delta_text, is_last=False))

    def finish_streaming(self) -> DeltaMessage | None:
        return _unless_empty(self._read("", is_last=True))

    def _read(self, text: str, is_last: bool) -> DeltaMessage:
        text, self._held = self._held + text, ""
        if not self._is_reasoning:
            opening = regex.match(rf"\s*{_pattern(self.thinking.opening)}", text, partial=True)
            if opening is None or (opening.partial and is_last):
                self._has_ended = True
                return DeltaMessage(content=text or None)
            if opening.partial:
                self._held = text
                return DeltaMessage()
            self._is_reasoning, text = True, text[opening.end() :]
        text = text if self._has_reasoned else text.lstrip()
        # The blanks after the closing are no part of the answer, so this waits for their end.
        pattern = rf"\s*{regex.escape(self.thinking.closing)}\s*(\S{'|$' if is_last else ''})"
        closing = regex.search(pattern, text, partial=not is_last)
        reasoning, content = text[: closing.start() if closing else None], ""
        self._has_reasoned |= bool(reasoning)
        if closing and closing.partial:
            self._held = closing[0]
        elif closing:
            self._has_ended, content = True, text[closing.start(1) :]
        return DeltaMessage(reasoning=reasoning or None, content=content or None)

    def _tokens_to_closing(self, ids: Sequence[int]) -> int | None:
        def is_closed(count: int) -> bool:
            text = self.model_tokenizer.decode(list(ids[:count]), skip_special_tokens=False)
            return self.thinking.closing in text

        count = bisect.bisect_left(range(len(ids) + 1), True, key=is_closed)
        return count if count <= len(ids) else None


class CallReader(ToolParser):
    """It reads calls whose arguments are JSON, and drops the markers around an answer."""

    dialect: ClassVar[Dialect]
    engine_based_streaming = True
    supports_required_and_named = False

    def __init__(self, tokenizer: Any, tools: Any = None) -> None:
        super().__init__(tokenizer, tools)
        self._held = ""
        self._count = 0
        self._arguments: str | None = None  # So far, of a call that is not yet whole.
        self._anywhere: list[str] | None = None  # The patterns that may come in any text.
        self._next: list[str] = []  # Those that may come only just here.
        self._after_call: list[str] = []

    def extract_tool_calls(self, model_output: str, request: Any) -> ExtractedToolCallInformation:
        self._prepare(request)
        read = self._read(model_output, is_last=True)
        calls = [
            ToolCall(id=str(call.id), function=FunctionCall(**call.function.model_dump()))
            for call in read.tool_calls
            if call.function
        ]
        return ExtractedToolCallInformation(
            tools_called=bool(calls), tool_calls=calls, content=read.content
        )

    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
        request: Any,
    ) -> DeltaMessage | None:
        self._prepare(request)
        return _unless_empty(self._read(delta_text, is_last=False))

    def finish_streaming(self) -> DeltaMessage | None:
        return _unless_empty(self._read("", is_last=True))

    def _prepare(self, request: Any) -> None:
        if self._anywhere is not None:
            return
        dialect, form = self.dialect, self.dialect.calls
        ends = MARKER.findall(dialect.after_answer + dialect.ending)
        self._anywhere = [rf"\s*{regex.escape(end)}" for end in ends]
        if dialect.before_answer:
            self._next = [rf"\s*{_pattern(dialect.before_answer)}"]
        tools: Any = (
            get_function_tools(request.tools or []) if request.tool_choice != "none" else []
        )
        if form is None or not tools:
            return
        names = "|".join(regex.escape(getattr(tool, "function", tool).name) for tool in tools)
        head = _pattern(form.head, f"(?P<name>{names})") + r"\s*\{"
        self._anywhere[:0] = [rf"\s*{_pattern(opening)}{head}" for opening in form.openings()]
        self._after_call = [rf"\s*{_pattern(form.closing)}"]
        if form.between is not None:
            self._after_call.insert(0, rf"\s*{_pattern(form.between)}{head}")
        if dialect.prompt_opens_call:
            self._next.insert(0, rf"\s*{head}")

    def _read(self, text: str, is_last: bool) -> DeltaMessage:
        self._held += text
        content, calls = "", []
        if self._arguments is not None and self._held:
            function = DeltaFunctionCall(arguments=self._take_arguments())
            calls.append(DeltaToolCall(index=self._count - 1, function=function))
        while self._held:
            found = self._find(is_last)
            content += self._held[: found.start() if found else None]
            if found is None or found.partial:
                self._held = found[0] if found else ""
                break
            self._held, self._next = self._held[found.end() :], []
            if name := found.groupdict().get("name"):
                calls.append(self._start_call(name))
        if self._after_call:  # Then control tokens were kept, but only for the calls' sake.
            content = MARKER.sub(self._unless_control_token, content)
        if is_last and self._count and not content.strip():
            content = ""
        return DeltaMessage(content=content or None, tool_calls=calls)

    def _find(self, is_last: bool) -> Any:
        for pattern in self._next:
            if found := regex.match(pattern, self._held, partial=not is_last):
                return found
        self._next = []
        searches = (regex.search(p, self._held, partial=not is_last) for p in self._anywhere or ())
        return min(filter(None, searches), key=lambda found: found.start(), default=None)

    def _unless_control_token(self, marker: Any) -> str:
        return "" if _is_control_token(self.model_tokenizer, marker[0]) else marker[0]

    def _start_call(self, name: str) -> DeltaToolCall:
        self._arguments, self._held = "", "{" + self._held
        self._count += 1
        return DeltaToolCall(
            index=self._count - 1,
            id=secrets.token_hex(5)[:9],  # Mistral's templates take no other kind.
            type="function",
            function=DeltaFunctionCall(name=name, arguments=self._take_arguments()),
        )

    def _take_arguments(self) -> str:
        earlier, taken, self._held = self._arguments or "", self._held, ""
        self._arguments = earlier + taken
        if "}" in taken and (end := _end_of_json(self._arguments)):
            taken, self._held = self._arguments[len(earlier) : end], self._arguments[end:]
            self._arguments, self._next = None, self._after_call
        return taken


def _end_of_json(text: str) -> int | None:
    try:
        return json.JSONDecoder(strict=False).raw_decode(text)[1]
    except (RecursionError, ValueError):
        return None


def _unless_empty(delta: DeltaMessage) -> DeltaMessage | None:
    return delta if delta.content or delta.reasoning or delta.tool_calls else None
