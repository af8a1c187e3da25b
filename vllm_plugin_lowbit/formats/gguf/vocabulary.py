"""A GGUF file's vocabulary and its markers, with what old and minimal files leave out filled in."""

import re
from typing import Literal, Self

from gguf import TokenType
from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from vllm_plugin_lowbit.formats.gguf.model import GgufModel, parse_metadata

# Many files name one end token, while their chat template ends a turn with another.
TURN_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
)
LOOKS_LIKE_A_MARKER = re.compile(r"<\|.+\|>|<(start|end)_of_turn>")


class Markers(BaseModel):
    """Each alias follows `tokenizer.`, as in `Vocabulary`."""

    model: str | None = Field(None, alias="ggml.model")
    tokens: list[str] = Field([], alias="ggml.tokens")
    types: list[int] = Field([], alias="ggml.token_type")
    unknown: NonNegativeInt | None = Field(None, alias="ggml.unknown_token_id")
    bos: NonNegativeInt | None = Field(None, alias="ggml.bos_token_id")
    eos: NonNegativeInt | None = Field(None, alias="ggml.eos_token_id")
    eot: NonNegativeInt | None = Field(None, alias="ggml.eot_token_id")
    eom: NonNegativeInt | None = Field(None, alias="ggml.eom_token_id")

    @model_validator(mode="after")
    def _fill_in(self) -> Self:
        if self.model == "llama":  # SentencePiece's defaults.
            given = (self.unknown, self.bos, self.eos)
            self.unknown, self.bos, self.eos = (
                i if at is None else at for i, at in enumerate(given)
            )
        named = {self.unknown, self.bos, self.eos, self.eot, self.eom}
        self.types = self.types or [
            TokenType.CONTROL
            if index in named or LOOKS_LIKE_A_MARKER.fullmatch(token)
            else TokenType.NORMAL
            for index, token in enumerate(self.tokens)
        ]
        return self


class Vocabulary(Markers):
    model: Literal["gpt2", "llama", "gemma4"] = Field(alias="ggml.model")
    pre: str = Field("default", alias="ggml.pre")
    scores: list[float] = Field([], alias="ggml.scores")
    merges: list[str] = Field([], alias="ggml.merges")
    padding: NonNegativeInt | None = Field(None, alias="ggml.padding_token_id")
    adds_bos: bool | None = Field(None, alias="ggml.add_bos_token")
    adds_eos: bool = Field(False, alias="ggml.add_eos_token")
    adds_space: bool | None = Field(None, alias="ggml.add_space_prefix")
    chat_template: str | None = None

    def token(self, index: int | None) -> str | None:
        """Converters write an id past the end for "none"."""
        return self.tokens[index] if index is not None and index < len(self.tokens) else None


def read_vocabulary(model: GgufModel) -> Vocabulary:
    vocabulary = parse_metadata(Vocabulary, model.file, "tokenizer.")
    size = len(vocabulary.tokens)
    if not size or len(vocabulary.types) != size or len(vocabulary.scores) not in (0, size):
        counts = f"{len(vocabulary.types)} token types and {len(vocabulary.scores)} scores"
        raise model.file.error(f"has {size} tokens, {counts}")
    for column in (vocabulary.tokens, vocabulary.types, vocabulary.scores):
        del column[model.vocabulary_size :]  # Tokens for images may have no embedding.
    if vocabulary.model == "gemma4":  # As llama.cpp does, whatever the file says.
        vocabulary.adds_bos = True
    if vocabulary.adds_space is None:
        vocabulary.adds_space = not model.architecture.startswith("gemma")
    if vocabulary.pre == "default" and model.architecture.startswith("qwen"):
        vocabulary.pre = "qwen2"
    if vocabulary.pre == "default" and vocabulary.token(128000) == "<|begin_of_text|>":
        vocabulary.pre = "llama3"
    return vocabulary


def token_ids(model: GgufModel) -> dict[str, int | list[int] | None]:
    """For the model's config and its generation config."""
    markers = parse_metadata(Markers, model.file, "tokenizer.")
    added = (TokenType.CONTROL, TokenType.USER_DEFINED)
    listed = enumerate(zip(markers.tokens, markers.types, strict=False))
    named = {token: i for i, (token, kind) in listed if token in TURN_ENDS and kind in added}
    if "<|return|>" in named:  # In gpt-oss, <|end|> also ends the reasoning before an answer.
        named.pop("<|end|>", None)
    bos, *ends = (
        index if index is not None and index < model.vocabulary_size else None
        for index in (markers.bos, markers.eos, markers.eot, markers.eom, *named.values())
    )
    return {
        "bos_token_id": bos,
        "eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None,
    }
