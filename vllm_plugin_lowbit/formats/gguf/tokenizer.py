"""The tokenizer, its special tokens and the chat template, from a GGUF file alone."""

from pathlib import Path

from gguf import TokenType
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

from vllm_plugin_lowbit.formats.gguf.model import GgufModel
from vllm_plugin_lowbit.formats.gguf.vocabulary import Vocabulary, read_vocabulary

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
SPACE = "\u2581"


def build_tokenizer(model: GgufModel) -> PreTrainedTokenizerFast:
    try:
        vocabulary = read_vocabulary(model)
    except ValueError as error:
        raise type(error)(f"{error} {USE_THE_FLAG}") from None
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
    described = {"tokens": vocabulary.tokens, "scores": _scores_of(vocabulary)}
    if vocabulary.merges:
        described["merges"] = vocabulary.merges
    converted = converters.select_tokenizer_builder(architecture, "llama")(described)
    # Only its merges: transformers' class adds markers, and puts no space after one as the
    # SentencePiece library and llama.cpp do.
    backend = Tokenizer(converted.backend_tokenizer.model)
    adds_space = bool(vocabulary.adds_space)
    backend.normalizer = normalizers.Sequence(
        [*([normalizers.Prepend(SPACE)] if adds_space else []), normalizers.Replace(" ", SPACE)]
    )
    restoring = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*restoring, decoders.Strip(" ", left=int(adds_space))])
    return backend


def _scores_of(vocabulary: Vocabulary) -> list[float]:
    scored = zip(vocabulary.scores, vocabulary.types, strict=False)
    if len({score for score, kind in scored if kind == TokenType.NORMAL}) > 1:
        return vocabulary.scores
    # A model that had no SentencePiece file gets one score for all. Its ids are in the order of
    # merging, but for runs of spaces, which merge last.
    last = len(vocabulary.tokens)
    return [
        -(index if token.strip(SPACE) else last) for index, token in enumerate(vocabulary.tokens)
    ]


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
