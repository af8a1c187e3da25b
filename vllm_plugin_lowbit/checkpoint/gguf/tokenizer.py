"""The tokenizer, its special tokens and the chat template, from a GGUF file alone."""

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from vllm_plugin_lowbit.checkpoint.gguf import encoder_tokenizer, splitting, templates
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.markers import MARKER_TYPES
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings
from vllm_plugin_lowbit.checkpoint.gguf.vocabulary import (
    SPACE,
    EncoderVocabulary,
    Vocabulary,
    chat_templates,
    read_vocabulary,
)

USE_THE_FLAG = "Name the original model with --tokenizer."


def build_tokenizer(file: Container, settings: Settings) -> PreTrainedTokenizerFast:
    try:
        vocabulary = read_vocabulary(file, settings)
    except ValueError as error:
        raise type(error)(f"{error} {USE_THE_FLAG}") from None
    try:
        backend = _backend(vocabulary, file.architecture)
        _add_markers(backend, vocabulary, file.architecture)
        if isinstance(vocabulary, EncoderVocabulary):
            encoder_tokenizer.mark_texts(backend, vocabulary)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise file.error(
            f"has a tokenizer that cannot be built ({error!s:.300})", USE_THE_FLAG
        ) from None
    stored = chat_templates(file, settings)
    named = {name: _completed(text, vocabulary) for name, text in stored.items()}
    types = ["token_type_ids"] if getattr(settings, "token_types", 1) > 1 else []
    return PreTrainedTokenizerFast(
        model_input_names=["input_ids", *types, "attention_mask"],
        tokenizer_object=backend,
        chat_template=named if named.keys() - {"default"} else named.get("default"),
        bos_token=vocabulary.marker(vocabulary.bos),
        eos_token=next(filter(None, map(vocabulary.marker, vocabulary.ends())), None),
        unk_token=vocabulary.marker(vocabulary.unknown),
        pad_token=vocabulary.marker(vocabulary.padding),
        model_max_length=settings.context,
        clean_up_tokenization_spaces=False,
    )


def _backend(vocabulary: Vocabulary, architecture: str) -> Tokenizer:
    if vocabulary.model == "gpt2":
        return _byte_pairs(vocabulary)
    if not isinstance(vocabulary, EncoderVocabulary):
        return _sentence_pieces(vocabulary, architecture)
    if vocabulary.model == "bert":
        return encoder_tokenizer.word_pieces(vocabulary)
    return encoder_tokenizer.unigrams(vocabulary)


def _completed(template: str, vocabulary: Vocabulary) -> str:
    if vocabulary.adds_bos and (bos := vocabulary.token(vocabulary.bos)):
        template = templates.with_one_bos(template, bos)
    for name, index in (("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos)):
        # An ordinary token has no such name in the tokenizer.
        if (token := vocabulary.token(index)) and not vocabulary.marker(index):
            template = templates.with_variable(template, name, token)
    return template


def _ids_of(tokens: list[str], types: list[int]) -> dict[str, int]:
    """An unused token is left out, as in the original tokenizer, and so has no text."""
    listed, unused = enumerate(zip(tokens, types, strict=True)), TokenType.UNUSED
    return {token: index for index, (token, kind) in listed if kind != unused}


def _merges_of(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    unused = set(vocabulary.tokens) - ids.keys()
    pairs = (merge.partition(" ")[::2] for merge in vocabulary.merges)
    return [(a, b) for a, b in pairs if unused.isdisjoint((a, b, a + b))]


def _normalizers(vocabulary: Vocabulary) -> list[normalizers.Normalizer]:
    steps = [
        (vocabulary.strips_accents, normalizers.NFD()),
        (vocabulary.strips_accents, normalizers.StripAccents()),
        (vocabulary.composes, normalizers.NFC()),
        (vocabulary.lowers, normalizers.Lowercase()),
    ]
    return [step for is_wanted, step in steps if is_wanted]


def _byte_pairs(vocabulary: Vocabulary) -> Tokenizer:
    """transformers' own converter splits no digits, and drops markers that are not ASCII."""
    splitter = splitting.pre_tokenizer(vocabulary.pre)
    ids = _ids_of(vocabulary.tokens, vocabulary.types)
    takes_words = vocabulary.pre in splitting.WHOLE_WORDS
    backend = Tokenizer(models.BPE(ids, _merges_of(vocabulary, ids), ignore_merges=takes_words))
    backend.pre_tokenizer = splitter
    if steps := _normalizers(vocabulary):
        backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentence_pieces(vocabulary: Vocabulary, architecture: str) -> Tokenizer:
    """transformers' classes put no space after a marker, as SentencePiece and llama.cpp do."""
    tokens, scores = vocabulary.tokens, _scores_of(vocabulary)
    if architecture in ("gemma2", "gemma3", "gemma-embedding"):
        # Runs of spaces are stored as such, and merge by id.
        tokens = [token if token.strip(" ") else SPACE * len(token) for token in tokens]
        scores = [-index for index in range(len(tokens))]
    ids = _ids_of(tokens, vocabulary.types)
    merges = _merges_of(vocabulary, ids) or generate_merges(
        ids, {token: scores[index] for token, index in ids.items()}
    )
    unknown = vocabulary.marker(vocabulary.unknown)
    backend = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    scheme = vocabulary.space_scheme
    spaces = [*[normalizers.Prepend(SPACE)] * (scheme == "always"), normalizers.Replace(" ", SPACE)]
    backend.normalizer = normalizers.Sequence([*_normalizers(vocabulary), *spaces])
    if scheme == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    restoring = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    stripping = decoders.Strip(" ", left=int(scheme != "never"))
    backend.decoder = decoders.Sequence([*restoring, stripping])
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
        if kind in MARKER_TYPES and backend.token_to_id(token) == index
    ]
    backend.add_tokens(added)

    wanted = {
        "bos": (vocabulary.adds_bos, vocabulary.bos),
        "eos": (vocabulary.adds_eos, vocabulary.eos),
    }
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
