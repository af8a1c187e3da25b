"""Reads a file of chats as tokens, with labels on the assistant's turns."""

import functools
import json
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
    examples: list[tuple[list[int], list[int]]] = []
    for place in reversed(turns):
        prompt = tokenize(render(messages[:place], add_generation_prompt=True))
        tokens = tokenize(render(messages[: place + 1]))
        if most_tokens and len(tokens) > most_tokens:
            raise ValueError(f"it has {len(tokens):,} tokens, but the model takes {most_tokens:,}")
        if not examples or examples[-1][0][: len(tokens)] != tokens:
            examples.append((tokens, [NOT_LEARNED] * len(tokens)))
        # Some templates end a prompt with more than comes before a finished reply.
        differing = (
            at for at, pair in enumerate(zip(prompt, tokens, strict=False)) if pair[0] != pair[1]
        )
        if (start := next(differing, len(prompt))) >= len(tokens):
            raise ValueError(f"messages.{place}: the model's chat template gives it no tokens")
        examples[-1][1][start : len(tokens)] = tokens[start:]
    return [
        {"input_ids": torch.tensor([tokens]), "labels": torch.tensor([labels])}
        for tokens, labels in reversed(examples)
    ]


def _check_nothing_is_dropped(
    messages: list[dict[str, Any]], has_tools: bool, render: Callable[..., str]
) -> None:
    """A template skips, without a word, the roles and tools that it does not know."""
    whole = render(messages)
    if has_tools and render(messages, tools=None) == whole:
        raise ValueError("tools: the model's chat template ignores them")
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            other = calls[0] | {"function": calls[0]["function"] | {"name": "another name"}}
            changes = {"tool_calls": [other, *calls[1:]]}
        else:
            changes = {"content": message["content"] + "."}
        if render([*messages[:place], message | changes, *messages[place + 1 :]]) == whole:
            key = "tool_calls" if calls else "role"
            raise ValueError(f"messages.{place}.{key}: the model's chat template leaves it out")
