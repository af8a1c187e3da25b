"""The text that models are compared on, cut into windows as `llama-perplexity` cuts it."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import PreTrainedTokenizerBase

from vllm_plugin_lowbit.long_text import enough_for

BUILT_IN_WINDOWS = 16
FEWEST_TOKENS = 8


def paragraphs() -> list[str]:
    """The prose of Python's reference manual, which every installation has."""
    found = (
        " ".join(paragraph.split())
        for name in sorted(topics)
        for paragraph in topics[name].split("\n\n")
        if paragraph[:1].isalpha()
    )
    return list(dict.fromkeys(found))


def built_in_text() -> str:
    return "\n\n".join(paragraphs())


def read_text(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{file} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.removesuffix("\n")


def cut(
    text: str, tokenizer: PreTrainedTokenizerBase, context: int, most: int | None = None
) -> torch.Tensor:
    """[windows, tokens]. A text that is too short for one makes a single, shorter window."""
    if most:
        text = enough_for(most * context, text, tokenizer)
    has_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    plain = tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=True, verbose=False
    )
    tokens = torch.tensor([tokenizer.bos_token_id] * has_start + plain)
    if (size := min(context, len(tokens))) < FEWEST_TOKENS:
        raise ValueError(
            f"A window would have {size} tokens, but needs at least {FEWEST_TOKENS}. Give a longer "
            f"{'--context' if size == context else 'text'}."
        )
    windows = tokens[: len(tokens) // size * size].view(-1, size)[:most]
    if has_start:
        windows[:, 0] = tokenizer.bos_token_id
    return windows


def first_scored(windows: torch.Tensor) -> int:
    """The first half only gives the second its context."""
    return windows.shape[1] // 2


def check_same_tokens(
    windows: torch.Tensor, own: PreTrainedTokenizerBase, reference: PreTrainedTokenizerBase
) -> None:
    ids = windows.unique().tolist()
    spellings = (each.convert_ids_to_tokens(ids) for each in (own, reference))
    for number, ours, theirs in zip(ids, *spellings, strict=True):
        if ours != theirs and own.decode([number]) != reference.decode([number]):
            raise ValueError(
                f"Token {number} is {ours!r:.60} to the model, but {theirs!r:.60} to the "
                "reference. Only models with the same vocabulary can be compared."
            )
