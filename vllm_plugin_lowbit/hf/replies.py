"""The prompt that a server would give the model, and what the model must write after it."""

import copy
import json
import re
from collections import deque
from typing import Any

from vllm_plugin_lowbit.chat.dialect import USUAL_THINKING, after_reasoning, beyond, learn_dialect
from vllm_plugin_lowbit.chat.history import with_past_calls
from vllm_plugin_lowbit.chat.template import ASK, RESULT, SETTINGS, Message, Template
from vllm_plugin_lowbit.chat.text_fields import with_text_fields

ANCHOR = "lowbitanchor"  # What comes before it may be rewritten once a reply follows.
AS_PAST = {"add_generation_prompt": False}
TEMPLATE = "the model's chat template"


class TrainedTemplate(Template):
    @property
    def source(self) -> str:
        return self.tokenizer.get_chat_template(tools=self.tools)

    def apply(self, chat: list[Message], settings: dict[str, Any]) -> str:
        return self.tokenizer.apply_chat_template(list(map(self._as_served, chat)), **settings)

    def _as_served(self, message: Message) -> Message:
        turn = {key: value for key, value in message.items() if value is not None}
        thought = {"reasoning_content": turn["reasoning"]} if "reasoning" in turn else {}
        return with_text_fields({"content": ""} | turn | thought, self.text_fields)


class Replies:
    """For chats that have the same settings of the template."""

    def __init__(self, tokenizer: Any, ends: int | list[int] | None, settings: Message) -> None:
        self.template = TrainedTemplate(tokenizer, ends, settings)
        self._dialect = learn_dialect(self.template)

    def completed(self, messages: list[Message]) -> list[Message]:
        """As a client would have them from the server: reasoning apart, and calls with ids."""
        messages, count, unanswered = copy.deepcopy(messages), 0, deque[str]()
        new_ids: dict[str | None, str] = {}
        for message in messages:
            if message["role"] == "assistant":
                self._set_reasoning_apart(message)
                unanswered.clear()
            for call in message.get("tool_calls", ()):
                own = call.get("id") or f"call{count:05}"
                if self._dialect.ids_hold_names:
                    own = new_ids[call.get("id")] = f"functions.{call['function']['name']}:{count}"
                call["id"], count = own, count + 1
                unanswered.append(own)
            if message["role"] == "tool" and unanswered:
                given, in_turn = message.get("tool_call_id"), unanswered.popleft()
                message["tool_call_id"] = new_ids.get(given, given) if given else in_turn
        return messages

    def render(self, messages: list[Message], tools: Any, **settings: Any) -> str:
        if self._dialect.calls:
            messages = with_past_calls(messages, self._dialect)
        goes_on = messages[-1]["role"] != "assistant"
        usual = {"add_generation_prompt": goes_on, "tools": tools, "tokenize": False}
        return self.template.apply(messages, self.template.defaults | usual | settings)

    def last_reply(self, messages: list[Message], tools: Any) -> tuple[str, str]:
        """The prompt for the last message, and that message with the token that ends it."""
        *history, message = messages
        prompt = self.render(history, tools, add_generation_prompt=True)
        anchored = [*history[:-1], history[-1] | {"content": history[-1]["content"] + ANCHOR}]
        opening = self.render(anchored, tools, add_generation_prompt=True).rpartition(ANCHOR)[2]

        def turn(*following: Message) -> str:
            _, anchor, whole = self.render([*anchored, *following], tools, **AS_PAST).rpartition(
                ANCHOR
            )
            if anchor:
                return beyond(opening, whole)
            return beyond(prompt, self.render([*history, *following], tools, **AS_PAST))

        reply = turn(message)
        bare = message | {"reasoning": None, "thinking": None}
        if not self._fits_prompt(opening, reply, message):
            reply = self._with_reasoning(opening, turn(bare), message)
        written = self.template.until_end(reply)
        self._check_whole(written, reply, message)
        if ending := self._ending(reply[len(written) :]):
            return prompt, written + ending
        # The token that opens the next turn may be the one that stops the model.
        calls = message.get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": x["id"], "content": RESULT} for x in calls]
        after = turn(bare, *(results or [ASK])).partition(RESULT if calls else ASK["content"])[0]
        before = self.template.until_end(after)
        if before != after and before.strip()[-1:] == written.strip()[-1:]:
            blanks = before[len(before.rstrip()) :]
            return prompt, written.rstrip() + blanks + self._ending(after[len(before) :])
        return prompt, written + "".join(self.template.end_texts[:1])

    def _ending(self, text: str) -> str:
        return max(filter(text.startswith, self.template.end_texts), key=len, default="")

    def _set_reasoning_apart(self, message: Message) -> None:
        if not self._dialect.thinking or message.get("reasoning"):
            return
        for markers in (self._dialect.thinking, *USUAL_THINKING):
            pattern = r"\s*{}(.*?){}(.*)".format(*map(re.escape, markers))
            if found := re.fullmatch(pattern, message["content"], re.DOTALL):
                message |= {"reasoning": found[1].strip() or None, "content": found[2].lstrip()}
                return

    def _fits_prompt(self, opening: str, reply: str, message: Message) -> bool:
        """A finished turn may lack the reasoning, or not go on from where its prompt ends."""
        thinking, thought = self._dialect.thinking, (message.get("reasoning") or "").strip()
        if thought and thought not in reply.rsplit(message["content"].strip() or ANCHOR, 1)[0]:
            return False
        if thought and message.get("tool_calls") and self._dialect.drops_calls:
            return False  # It was written into the text, behind any markers of the template's own.
        if thinking and thinking.is_open(opening):
            return thinking.closing in reply and not reply.lstrip().startswith(thinking.opening)
        is_closed = thinking is not None and thinking.is_closed(opening)
        return not (is_closed and (thought or after_reasoning(reply, thinking) != reply))

    def _with_reasoning(self, opening: str, reply: str, message: Message) -> str:
        thinking, thought = self._dialect.thinking, (message.get("reasoning") or "").strip()
        if thinking is None:
            raise ValueError(f"reasoning: {TEMPLATE} has no place for it")
        answer = after_reasoning(reply, thinking).lstrip()
        if thinking.is_closed(opening):
            if not thought:
                return answer
            raise ValueError(f"reasoning: {TEMPLATE} has closed it already{self._switch()}")
        start = "" if thinking.is_open(opening) else f"{thinking.opening}\n"
        return f"{start}{thought}\n{thinking.closing}\n\n{answer}"

    def _switch(self) -> str:
        thinking = self._dialect.thinking
        for settings in SETTINGS:
            if thinking and not thinking.is_closed(self.template.render([ASK], **settings) or ""):
                return f'. Give the chat "chat_template_kwargs": {json.dumps(settings)}'
        return ""

    def _check_whole(self, written: str, reply: str, message: Message) -> None:
        parts = [(key, message.get(key) or "") for key in ("reasoning", "content")]
        parts += [("tool_calls", x["function"]["name"]) for x in message.get("tool_calls", ())]
        for key, text in parts:
            if text.strip() not in reply:
                raise ValueError(f"{key}: {TEMPLATE} leaves it out")
            if text.strip() not in written:
                raise ValueError(f"{key}: a token that stops the model comes before its end")
        for call in message.get("tool_calls", ()):
            if (arguments := str(call["function"]["arguments"])) != self.template.until_end(
                arguments
            ):
                raise ValueError("tool_calls: a token that stops the model comes before its end")
