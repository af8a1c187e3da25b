"""Reads a file of chats as tokens, with labels on the assistant's turns."""

import functools
import json
import re
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import torch

from vllm_plugin_lowbit.hf.chat_schema import Chat, describe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NOT_LEARNED = -100
Example = dict[str, torch.Tensor]  # "input_ids" and "labels", each a batch of one.
Message = dict[str, Any]
Tokens = list[int]
Labelled = tuple[Tokens, Tokens]
Encoder = Callable[[list[Message], bool], Tokens]  # With True, it opens the assistant's next turn.
MARK = "lowbitmark{}x"


def read_chats(
    file: str | PathLike[str], tokenizer: "PreTrainedTokenizerBase", most_tokens: int | None = None
) -> list[list[Example]]:
    """Each line's examples: one, unless the template rewrites a turn once another follows."""
    if not tokenizer.chat_template:
        raise ValueError("The model has no chat template. Use its Instruct or chat version.")
    chats = []
    for number, line in enumerate(Path(file).read_bytes().splitlines(), 1):
        try:
            if line.decode("utf-8-sig").strip():
                chats.append(_encode(Chat.model_validate(json.loads(line)), tokenizer, most_tokens))
        except (TypeError, ValueError, RecursionError, jinja2.TemplateError) as error:
            problem = f"Line {number} of {file} is not a chat in UTF-8 JSON that can be trained on"
            raise ValueError(f"{problem}: {describe(error)}") from None
    if not chats:
        raise ValueError(f"{file} has no chats.")
    return chats


def _encode(chat: Chat, tokenizer: Any, most_tokens: int | None) -> list[Example]:
    turns = [
        place
        for place, message in enumerate(chat.messages)
        if place and message.role == "assistant" and message.weight != 0
    ]
    if not turns:
        raise ValueError('it needs "messages" with a reply from the "assistant"')
    options = (chat.chat_template_kwargs or {}) | {"tools": chat.tools or None, "tokenize": False}
    render = functools.partial(tokenizer.apply_chat_template, **options)
    tokenize = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    messages = [message.for_template() for message in chat.messages]
    _check_nothing_is_dropped(messages, bool(chat.tools), render)

    def encode(messages: list[Message], as_prompt: bool) -> Tokens:
        tokens = tokenize(render(messages, add_generation_prompt=as_prompt))
        if most_tokens and len(tokens) > most_tokens and not as_prompt:
            raise ValueError(f"it has {len(tokens):,} tokens, but the model takes {most_tokens:,}")
        return tokens

    messages = messages[: turns[-1] + 1]
    joined = _as_one_example(messages, turns, encode) if len(turns) > 1 else []
    examples = joined or _turn_by_turn(messages, turns, encode)
    return [
        {"input_ids": torch.tensor([tokens]), "labels": torch.tensor([labels])}
        for tokens, labels in examples
    ]


def _turn_by_turn(messages: list[Message], turns: list[int], encode: Encoder) -> list[Labelled]:
    """It renders all that comes before each turn, so its time grows with the square of the chat."""
    examples: list[Labelled] = []
    for place in reversed(turns):
        tokens, start = _last_reply(messages[: place + 1], encode)
        if start >= len(tokens):
            raise ValueError(f"messages.{place}: the model's chat template gives it no tokens")
        if not examples or examples[-1][0][: len(tokens)] != tokens:
            examples.append((tokens, [NOT_LEARNED] * len(tokens)))
        examples[-1][1][start : len(tokens)] = tokens[start:]
    return examples[::-1]


def _as_one_example(messages: list[Message], turns: list[int], encode: Encoder) -> list[Labelled]:
    """Renders each reply after only the chat's opening and the reply before it.

    It gives nothing unless those pieces add up to the whole chat, token for token.
    """
    replies = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
    whole, opening, learned = encode(messages, False), messages[: replies[0]], set(turns)
    labels: Tokens = []
    for earlier, place in zip([None, *replies], replies, strict=False):
        known = [] if earlier is None else encode([*opening, messages[earlier]], False)
        tokens, start = _last_reply(opening + messages[earlier or place : place + 1], encode)
        expected = known + whole[len(labels) : len(labels) + len(tokens) - len(known)]
        if tokens != expected or not len(known) <= start < len(tokens):
            return []
        labels += [NOT_LEARNED] * (start - len(known))
        labels += tokens[start:] if place in learned else [NOT_LEARNED] * (len(tokens) - start)
    return [(whole, labels)] if len(labels) == len(whole) else []


def _last_reply(messages: list[Message], encode: Encoder) -> tuple[Tokens, int]:
    """The chat's tokens, and where its last message starts."""
    tokens, prompt = encode(messages, False), encode(messages[:-1], True)
    # Some templates end a prompt with more than comes before a finished reply.
    pairs = enumerate(zip(prompt, tokens, strict=False))
    return tokens, next((at for at, pair in pairs if pair[0] != pair[1]), len(prompt))


def _check_nothing_is_dropped(
    messages: list[Message], has_tools: bool, render: Callable[..., str]
) -> None:
    """A template skips, without a word, the roles and tools that it does not know."""
    whole = render(messages)
    if has_tools and render(messages, tools=None) == whole:
        raise ValueError("tools: the model's chat template ignores them")
    marked = [_marked(message, place) for place, message in enumerate(messages)]
    shown = set(map(int, re.findall(MARK.format(r"(\d+)"), render(marked))))
    for place in sorted(set(range(len(messages))) - shown):
        if render([*messages[:place], marked[place], *messages[place + 1 :]]) == whole:
            key = "tool_calls" if messages[place].get("tool_calls") else "role"
            raise ValueError(f"messages.{place}.{key}: the model's chat template leaves it out")


def _marked(message: Message, place: int) -> Message:
    if calls := message.get("tool_calls"):
        renamed = calls[0] | {"function": calls[0]["function"] | {"name": MARK.format(place)}}
        return message | {"tool_calls": [renamed, *calls[1:]]}
    return message | {"content": message["content"] + MARK.format(place)}
