"""Finds the part of a long text that gives its first or last tokens, without reading the rest."""

import re
from typing import Any

# A cut changes the tokens next to it. WordPiece may make 100 of a word that was one unknown.
MARGIN = 128
USUAL_CHARACTERS, MOST_CHARACTERS = 6, 256  # For a token.
ALWAYS_READ = 1 << 19
RUN = re.compile(r"\s+|[^\W_]+")


def enough_for(tokens: int, text: str, tokenizer: Any, from_end: bool = False) -> str:
    """A text whose first or last `tokens` are those of `text`.

    A tokenizer takes over 100 bytes for each character, however few tokens it is asked for.
    """
    wanted, way = tokens + MARGIN, -1 if from_end else 1
    size, found = USUAL_CHARACTERS * wanted, -1
    if len(text) <= 2 * size:
        return text
    text = text[::way]
    while size < len(text):
        part = text[:size][::way]
        earlier, found = found, len(tokenizer.encode(part, add_special_tokens=False))
        if found >= wanted:
            return part
        # Some tokenizers drop spaces, or make one token of a word of any length.
        if found == earlier and (run := RUN.match(text, size // 2)) and run.end() > size:
            text = text[:size] + text[run.end() :]
        if size > max(MOST_CHARACTERS * wanted, ALWAYS_READ):
            raise ValueError(
                f"The text gives only {found:,} tokens in {size:,} characters, so the tokenizer "
                "cannot read most of it. Shorten it, or remove what is not text."
            )
        size *= 2
    return text[::way]
