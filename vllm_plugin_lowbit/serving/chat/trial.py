"""Tries parsers on made-up replies, which go the way that a real one goes through the server."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

from vllm_plugin_lowbit.chat.call_form import CALLS, IDS, MARKER, Call
from vllm_plugin_lowbit.chat.dialect import Dialect
from vllm_plugin_lowbit.chat.history import with_past_calls
from vllm_plugin_lowbit.chat.template import (
    ANSWER,
    ASK,
    REMARK,
    RESULT,
    SETTINGS,
    THOUGHT,
    TOOLS,
    assistant,
    round_of_calls,
)
from vllm_plugin_lowbit.serving.chat.binding import OURS
from vllm_plugin_lowbit.serving.chat.template import ServedTemplate

LIKE_A_CALL = '{"name": "Oslo", "is_cold": true}'
# The tokens in a piece of a stream. Speculation makes several in a step, and a slow client lets
# them pile up.
PIECES = (1, 3, 1000)


class Reading(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[Call, ...] = ()


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]
    settings: dict[str, Any]


class Trial:
    def __init__(self, template: ServedTemplate, dialect: Dialect) -> None:
        self._template, self._dialect = template, dialect

    def shows_results(self, ids: tuple[str, ...] = IDS[:1]) -> bool:
        chat = with_past_calls(round_of_calls(ids), self._dialect)
        return RESULT in (self._template.render(chat) or "")

    def may_skip_reasoning(self) -> bool:
        """Whether some prompt leaves it to the model."""
        thinking = self._dialect.thinking
        texts = [prompt.text for prompt in self._prompts]
        return not thinking or not all(thinking.is_open(t) or thinking.is_closed(t) for t in texts)

    def reads_answers(self, tools: str | None, reasoning: str | None) -> bool:
        answers = [self._answer(ANSWER)]
        return bool(self._prompts) and self._passes(tools, reasoning, self._prompts, answers, None)

    def reads_calls(self, tools: str, reasoning: str | None) -> bool:
        samples, form = self._dialect.samples, self._dialect.calls
        calls = [(text, Reading(calls=CALLS[:count])) for count, text in enumerate(samples, 1)]
        replies = [*calls, self._answer(ANSWER), self._answer(LIKE_A_CALL)]
        if form and MARKER.search(form.opening):  # With no marker, a call can only stand alone.
            text, right = self._answer(REMARK)
            replies.append((text + samples[0], right._replace(calls=CALLS[:1])))
        prompts = list({prompt.text: prompt for prompt in self._prompts[::-1]}.values())
        return self._passes(tools, reasoning, prompts, replies, "auto") and (
            form is None or self._passes(tools, reasoning, prompts[-1:], calls, "required")
        )

    def _answer(self, text: str) -> tuple[str, Reading]:
        dialect = self._dialect
        return dialect.before_answer + text + dialect.after_answer, Reading(content=text)

    @cached_property
    def _prompts(self) -> list[Prompt]:
        """For a first turn, one after a result and a later one. Only the ends differ in kind."""
        later = [ASK, assistant(ANSWER, thought=THOUGHT), ASK]
        chats = [[ASK], with_past_calls(round_of_calls(IDS[:1]), self._dialect), later]
        prompts = []
        for settings in SETTINGS if self._dialect.thinking else SETTINGS[:1]:
            for chat in chats:
                if text := self._template.render(chat, **settings):
                    tokens = self._template.encode(text)
                    prompts.append(Prompt(text, tokens, self._template.defaults | settings))
                    # A template may have other switches, which no parser knows.
                    prompts.append(Prompt(text, tokens, self._template.defaults))
        return [prompt for place, prompt in enumerate(prompts) if prompt not in prompts[:place]]

    def _passes(
        self,
        tools: str | None,
        reasoning: str | None,
        prompts: list[Prompt],
        replies: list[tuple[str, Reading]],
        choice: str | None,
    ) -> bool:
        try:
            parser = ParserManager.get_parser(tools, reasoning, enable_auto_tools=True)
            return all(
                self._reads(parser, prompt, start + text, right._replace(reasoning=thought), choice)
                for prompt in prompts
                for start, thought in self._starts(prompt, reasoning)
                for text, right in replies
            ) and all(self._knows_start(parser, reasoning, prompt) for prompt in prompts)
        except Exception:  # A parser may need another model's tokens, or another package.
            return False

    def _starts(self, prompt: Prompt, reasoning: str | None) -> Iterator[tuple[str, str]]:
        """The ways in which a reply may start, each with its reasoning."""
        thinking = self._dialect.thinking if reasoning else None
        if thinking and thinking.is_open(prompt.text):
            yield f"{THOUGHT}{thinking.closing}", THOUGHT
            return
        yield "", ""
        if thinking and not thinking.is_closed(prompt.text):
            yield f"{thinking.opening}\n{THOUGHT}\n{thinking.closing}\n", THOUGHT

    def _knows_start(self, parser: Any, reasoning: str | None, prompt: Prompt) -> bool:
        """The engine holds a grammar back until one of vLLM's parsers sees the reasoning end."""
        thinking = self._dialect.thinking
        if thinking is None or reasoning in (None, OURS):
            return True
        has_ended = self._new(parser, prompt, None).is_reasoning_end(prompt.tokens)
        return has_ended == thinking.is_closed(prompt.text)

    def _new(self, parser: Any, prompt: Prompt, tools: Any) -> Any:
        tokenizer, model = self._template.tokenizer, self._template.model
        return parser(tokenizer, tools, model_config=model, chat_template_kwargs=prompt.settings)

    def _reads(self, parser: Any, prompt: Prompt, text: str, right: Reading, choice: Any) -> bool:
        request = ChatCompletionRequest.model_validate(
            {"messages": [ASK], "chat_template_kwargs": prompt.settings}
            | ({"tools": TOOLS, "tool_choice": choice} if choice else {})
        )
        request = self._new(parser, prompt, request.tools).adjust_request(request)
        tokens = self._template.encode(text)
        skips = request.skip_special_tokens is not False
        texts = [
            self._template.tokenizer.decode(tokens[:count], skip_special_tokens=skips)
            for count in range(len(tokens) + 1)
        ]
        texts = [text.rstrip("\N{REPLACEMENT CHARACTER}") for text in (*texts, texts[-1])]
        tokens += self._template.end_tokens[:1] or [0]  # It adds no text.
        whole = self._new(parser, prompt, request.tools)
        whole.set_prompt_token_ids(prompt.tokens)
        reasoning, content, calls = whole.parse(texts[-1], request, True, tokens)
        pairs = [(call.name, call.arguments) for call in calls or ()]
        streams = (
            _streamed(
                self._new(parser, prompt, request.tools), request, prompt, tokens, texts, size
            )
            for size in PIECES
        )
        return _reading(reasoning, content, pairs) == right and all(s == right for s in streams)


def _streamed(
    parser: Any, request: Any, prompt: Prompt, tokens: list[int], texts: list[str], size: int
) -> Reading:
    """`texts` has the text of every number of `tokens`."""
    reasoning, content, calls = "", "", dict[int, tuple[str, str]]()
    for start in range(0, len(tokens), size):
        end = min(start + size, len(tokens))
        text, is_last = texts[end][len(texts[start]) :], end == len(tokens)
        delta = parser.parse_delta(
            text, tokens[start:end], request, prompt.tokens, finished=is_last
        )
        if delta is None:
            continue
        reasoning += delta.reasoning or ""
        content += delta.content or ""
        for call in delta.tool_calls or ():
            name, arguments = calls.get(call.index, ("", ""))
            more = call.function
            calls[call.index] = (name + (more.name or ""), arguments + (more.arguments or ""))
    return _reading(reasoning, content, list(calls.values()))


def _reading(reasoning: str | None, content: str | None, calls: list[tuple[str, str]]) -> Reading:
    parsed = tuple(Call(name, json.loads(arguments)) for name, arguments in calls)
    return Reading((reasoning or "").strip(), (content or "").strip(), parsed)
