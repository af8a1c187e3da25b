"""The tokenizer, its special tokens and the chat template, from a GGUF file alone."""

from pathlib import Path
from typing import Literal

from gguf import TokenType
from pydantic import BaseModel, Field, NonNegativeInt
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping as converters

from vllm_plugin_lowbit.formats.gguf.model import GgufModel, parse_metadata

USE_THE_FLAG = "Name the original model with --tokenizer."
# Values of `tokenizer.ggml.pre` beside those that transformers has a pattern for.
SPLIT_AS_GPT2 = ("gpt-2", "phi-2", "olmo", "mpt")
SPLIT_DIGITS_FIRST = (
    "smollm",
    "starcoder",
    "refact",
    "command-r",
    "codeshell",
    "exaone",
    "minerva-7b",
)
AS_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")
NORMALIZED = ("qwen2", "deepseek-r1-qwen", "qwen35")
# Many files name one end token, while their chat template ends a turn with another.
TURN_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<end_of_turn>",
)


class Markers(BaseModel):
    """Each alias follows `tokenizer.`, as in `Vocabulary`."""

    tokens: list[str] = Field([], alias="ggml.tokens")
    types: list[int] = Field([], alias="ggml.token_type")
    bos: NonNegativeInt | None = Field(None, alias="ggml.bos_token_id")
    eos: NonNegativeInt | None = Field(None, alias="ggml.eos_token_id")
    eot: NonNegativeInt | None = Field(None, alias="ggml.eot_token_id")
    eom: NonNegativeInt | None = Field(None, alias="ggml.eom_token_id")


class Vocabulary(Markers):
    model: Literal["gpt2", "llama"] = Field(alias="ggml.model")
    pre: str = Field("default", alias="ggml.pre")
    scores: list[float] = Field([], alias="ggml.scores")
    merges: list[str] = Field([], alias="ggml.merges")
    unknown: NonNegativeInt | None = Field(None, alias="ggml.unknown_token_id")
    padding: NonNegativeInt | None = Field(None, alias="ggml.padding_token_id")
    adds_bos: bool | None = Field(None, alias="ggml.add_bos_token")
    adds_eos: bool = Field(False, alias="ggml.add_eos_token")
    adds_space: bool = Field(True, alias="ggml.add_space_prefix")
    chat_template: str | None = None

    def token(self, index: int | None) -> str | None:
        """Converters write an id past the end for "none"."""
        return self.tokens[index] if index is not None and index < len(self.tokens) else None


def token_ids(model: GgufModel) -> dict[str, int | list[int] | None]:
    """For the model's config and its generation config."""
    markers = parse_metadata(Markers, model.file, "tokenizer.")
    added = (TokenType.CONTROL, TokenType.USER_DEFINED)
    listed = enumerate(zip(markers.tokens, markers.types, strict=False))
    named = [index for index, (token, kind) in listed if token in TURN_ENDS and kind in added]
    bos, *ends = (
        index if index is not None and index < model.vocabulary_size else None
        for index in (markers.bos, markers.eos, markers.eot, markers.eom, *named)
    )
    return {
        "bos_token_id": bos,
        "eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None,
    }


def build_tokenizer(model: GgufModel) -> PreTrainedTokenizerFast:
    try:
        vocabulary = parse_metadata(Vocabulary, model.file, "tokenizer.")
    except ValueError as error:
        raise type(error)(f"{error} {USE_THE_FLAG}") from None
    size = len(vocabulary.tokens)
    if not 0 < size <= model.vocabulary_size or len(vocabulary.types) not in (0, size):
        sizes = f"{size} tokens and {len(vocabulary.types)} token types"
        raise model.file.error(f"has {sizes} for {model.vocabulary_size} embeddings", USE_THE_FLAG)
    try:
        if vocabulary.model == "gpt2":
            backend = _byte_pairs(vocabulary)
        else:
            backend = _sentence_pieces(vocabulary, model.architecture)
        _add_markers(backend, vocabulary, model.architecture)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise model.file.error(
            f"has a tokenizer that cannot be built ({error!s:.300})", USE_THE_FLAG
        ) from None
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=vocabulary.chat_template,
        bos_token=vocabulary.token(vocabulary.bos),
        eos_token=vocabulary.token(vocabulary.eos),
        unk_token=vocabulary.token(vocabulary.unknown),
        pad_token=vocabulary.token(vocabulary.padding),
        model_max_length=model.settings.context,
        clean_up_tokenization_spaces=False,
    )


def save_tokenizer(model: GgufModel, folder: Path) -> None:
    build_tokenizer(model).save_pretrained(folder)
    # Loaders want a model type beside it. Some would swap in their own class, but not this one.
    (folder / "config.json").write_text('{"model_type": "llama"}')


def _byte_pairs(vocabulary: Vocabulary) -> Tokenizer:
    """transformers' own converter splits no digits, and drops markers that are not ASCII."""
    pre = vocabulary.pre
    pattern = converters.GGUF_PRE_TOKENIZER_SPLITS.get(pre)
    if not pattern and pre not in SPLIT_AS_GPT2 + SPLIT_DIGITS_FIRST:
        raise ValueError(f"lowbit does not know how tokenizer.ggml.pre = {pre!r} splits text")
    ids = {token: index for index, token in enumerate(vocabulary.tokens)}
    merges = [merge.partition(" ")[::2] for merge in vocabulary.merges]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=pre in AS_LLAMA_3))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *([pre_tokenizers.Digits(individual_digits=True)] if pre in SPLIT_DIGITS_FIRST else []),
            *([pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern),
        ]
    )
    backend.normalizer = normalizers.NFC() if pre in NORMALIZED else None
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentence_pieces(vocabulary: Vocabulary, architecture: str) -> Tokenizer:
    if len(vocabulary.scores) != len(vocabulary.tokens):
        raise ValueError(
            f"it has {len(vocabulary.scores)} scores for {len(vocabulary.tokens)} tokens"
        )
    described = {"tokens": vocabulary.tokens, "scores": vocabulary.scores}
    converted = converters.select_tokenizer_builder(architecture, "llama")(
        described
    ).backend_tokenizer
    # Without the markers that transformers' class adds, whether the vocabulary has them or not.
    backend = Tokenizer(converted.model)
    if vocabulary.adds_space:
        backend.normalizer, backend.pre_tokenizer = converted.normalizer, converted.pre_tokenizer
        backend.decoder = converted.decoder
    else:
        backend.normalizer = normalizers.Replace(" ", "\u2581")
        backend.decoder = decoders.Sequence(
            [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        )
    return backend


def _add_markers(backend: Tokenizer, vocabulary: Vocabulary, architecture: str) -> None:
    # Phi-3's markers swallow the white space after them, which its file does not record.
    is_phi = (architecture, vocabulary.model) == ("phi3", "llama")
    added = [
        AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for index, (token, kind) in enumerate(
            zip(vocabulary.tokens, vocabulary.types, strict=False)
        )
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        and backend.token_to_id(token) == index
    ]
    backend.add_tokens(added)

    by_default = vocabulary.model == "llama" or vocabulary.pre in AS_LLAMA_3
    adds_bos = by_default if vocabulary.adds_bos is None else vocabulary.adds_bos
    wanted = {"bos": (adds_bos, vocabulary.bos), "eos": (vocabulary.adds_eos, vocabulary.eos)}
    markers = [
        {"id": name, "ids": [index], "tokens": [token]}
        for name, (is_added, index) in wanted.items()
        if is_added and (token := vocabulary.token(index))
    ]
    names = {marker["id"] for marker in markers}
    single, second = (
        [piece for piece in ("bos", text, "eos") if piece == text or piece in names]
        for text in ("$A", "$B")
    )
    backend.post_processor = processors.TemplateProcessing(single, single + second, markers)
