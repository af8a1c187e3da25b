"""Reads a file of chats as tokens, with labels on what the model must write when it is served."""

import contextlib
import functools
import itertools
import json
import re
import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import torch

from vllm_plugin_lowbit.hf.chat_files import records_in
from vllm_plugin_lowbit.hf.chat_layouts import chat_in
from vllm_plugin_lowbit.hf.chat_schema import REASONING, Chat, describe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from vllm_plugin_lowbit.hf.replies import Replies

NOT_LEARNED = -100
Example = dict[str, torch.Tensor]  # "input_ids" and "labels", each a batch of one.
Message = dict[str, Any]
Tokens = list[int]
Labelled = tuple[Tokens, Tokens]
# Is given the places of some messages. It returns their tokens, and where the last one's start.
Encoder = Callable[[list[int]], tuple[Tokens, int]]
MARK = "lowbitmark{}x"
SERVED_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING}
FAULTS = (AttributeError, TypeError, ValueError, RecursionError, jinja2.TemplateError)


def read_chats(
    file: str | PathLike[str], tokenizer: "PreTrainedTokenizerBase", most_tokens: int | None = None
) -> list[list[Example]]:
    """Each chat's examples: one, unless the template rewrites a turn once another follows."""
    from vllm_plugin_lowbit.checkpoint.opening import open_checkpoint
    from vllm_plugin_lowbit.hf.replies import Replies

    if not tokenizer.chat_template:
        raise ValueError("The model has no chat template. Use its Instruct or chat version.")
    model = str(tokenizer.name_or_path or "")
    ends = open_checkpoint(model).end_tokens() if model else None
    replies_under = functools.cache(lambda settings: Replies(tokenizer, ends, json.loads(settings)))
    chats, unread = [], set[str]()
    for record in records_in(Path(file)):
        try:
            chat, keys = chat_in(record.parse(), record.is_of_table)
            replies = replies_under(json.dumps(chat.chat_template_kwargs or {}))
            chats.append(_encode(chat, replies, most_tokens))
        except FAULTS as error:
            problem = f"{record.place} of {file} is not a chat in UTF-8 that can be trained on"
            raise ValueError(f"{problem}: {describe(error)}") from None
        own = {key for message in chat.messages for key in message.for_template()} - SERVED_KEYS
        unread |= keys | {key for key in own if key not in replies.template.source}
    if not chats:
        raise ValueError(f"{file} has no chats.")
    if unread:
        warnings.warn(f"{file} has keys that are not read: {sorted(unread)}", stacklevel=2)
    return chats


def _encode(chat: Chat, replies: "Replies", most_tokens: int | None) -> list[Example]:
    said = [at for at, message in enumerate(chat.messages) if at and message.role == "assistant"]
    if not (learned := [place for place in said if chat.messages[place].weight != 0]):
        raise ValueError('it needs "messages" with a reply from the "assistant"')
    messages = replies.completed([message.for_template() for message in chat.messages])
    tools, said = chat.tools or None, [place for place in said if place <= learned[-1]]
    _check_nothing_is_dropped(messages, tools, replies.render)

    def encode(places: list[int]) -> tuple[Tokens, int]:
        try:
            texts = replies.last_reply([messages[place] for place in places], tools)
        except ValueError as error:
            raise ValueError(f"messages.{places[-1]}.{error}") from None
        tokens, start = _tokens_of(*texts, replies.template.tokenizer)
        if most_tokens and len(tokens) > most_tokens:
            raise ValueError(f"it has {len(tokens):,} tokens, but the model takes {most_tokens:,}")
        return tokens, start

    examples: list[Labelled] = []
    if len(learned) > 1:
        with contextlib.suppress(ValueError, jinja2.TemplateError):  # It may be of no real turn.
            examples = _as_one_example(said, set(learned), encode)
    return [
        {"input_ids": torch.tensor([tokens]), "labels": torch.tensor([labels])}
        for tokens, labels in examples or _turn_by_turn(learned, encode)
    ]


def _tokens_of(prompt: str, reply: str, tokenizer: Any) -> tuple[Tokens, int]:
    tokenize = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    start, whole = tokenize(prompt), tokenize(prompt + reply)
    if (
        whole[: len(start)] != start
    ):  # One token spans both, but a served prompt ends where it ends.
        apart = start + tokenize(reply)
        whole = apart if tokenizer.decode(apart) == tokenizer.decode(whole) else whole
    pairs = enumerate(zip(start, whole, strict=False))
    return whole, next((at for at, pair in pairs if pair[0] != pair[1]), len(start))


def _turn_by_turn(learned: list[int], encode: Encoder) -> list[Labelled]:
    """It renders all that comes before each turn, so its time grows with the square of the chat."""
    examples: list[Labelled] = []
    for place in reversed(learned):
        tokens, start = encode(list(range(place + 1)))
        if start >= len(tokens):
            raise ValueError(f"messages.{place}: the model's chat template gives it no tokens")
        if not examples or examples[-1][0][: len(tokens)] != tokens:
            examples.append((tokens, [NOT_LEARNED] * len(tokens)))
        examples[-1][1][start : len(tokens)] = tokens[start:]
    return examples[::-1]


def _as_one_example(said: list[int], learned: set[int], encode: Encoder) -> list[Labelled]:
    """Renders each reply after only the chat's opening and the reply before it.

    It gives nothing unless those pieces add up to the whole chat, token for token.
    """
    whole, opening = encode(list(range(said[-1] + 1)))[0], list(range(said[0]))
    labels: Tokens = []
    for earlier, place in zip([None, *said], said, strict=False):
        known = [] if earlier is None else encode([*opening, earlier])[0]
        tokens, start = encode([*opening, *range(earlier or place, place + 1)])
        expected = known + whole[len(labels) : len(labels) + len(tokens) - len(known)]
        if tokens != expected or not len(known) <= start < len(tokens):
            return []
        labels += [NOT_LEARNED] * (start - len(known))
        labels += tokens[start:] if place in learned else [NOT_LEARNED] * (len(tokens) - start)
    return [(whole, labels)] if len(labels) == len(whole) else []


def _check_nothing_is_dropped(messages: list[Message], tools: Any, render: Callable) -> None:
    """A template skips, without a word, the roles and tools that it does not know."""
    whole = render(messages, tools)
    with contextlib.suppress(TypeError, jinja2.TemplateError):  # Some cannot do without them.
        if tools and render(messages, None) == whole:
            raise ValueError("tools: the model's chat template ignores them")
    marked = [_marked(message, place) for place, message in enumerate(messages)]
    found = set(map(int, re.findall(MARK.format(r"(\d+)"), render(marked, tools))))
    for place in sorted(set(range(len(messages))) - found):
        if render([*messages[:place], marked[place], *messages[place + 1 :]], tools) == whole:
            key = "tool_calls" if messages[place].get("tool_calls") else "role"
            raise ValueError(f"messages.{place}.{key}: the model's chat template leaves it out")


def _marked(message: Message, place: int) -> Message:
    if calls := message.get("tool_calls"):
        renamed = calls[0] | {"function": calls[0]["function"] | {"name": MARK.format(place)}}
        return message | {"tool_calls": [renamed, *calls[1:]]}
    return message | {"content": message["content"] + MARK.format(place)}


def shown(example: Example, tokenizer: Any, most_letters: int = 300) -> str:
    """Its text, with the learned parts in angle quotes. A long part loses its middle."""
    pairs = zip(example["input_ids"][0].tolist(), example["labels"][0].tolist(), strict=True)
    parts, half = [], most_letters // 2
    for is_learned, run in itertools.groupby(pairs, lambda pair: pair[1] != NOT_LEARNED):
        text = tokenizer.decode([token for token, _ in run])
        text = text if len(text) <= most_letters else f"{text[:half]} ... {text[-half:]}"
        parts.append(f"«{text}»" if is_learned else text)
    return "".join(parts)
