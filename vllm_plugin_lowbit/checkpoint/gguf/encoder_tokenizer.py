"""The vocabularies that only encoders have, WordPiece and Unigram, and their way to mark a pair."""

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from vllm_plugin_lowbit.checkpoint.gguf.markers import MARKER_TYPES
from vllm_plugin_lowbit.checkpoint.gguf.vocabulary import SPACE, EncoderVocabulary


def word_pieces(vocabulary: EncoderVocabulary) -> Tokenizer:
    """The file marks the pieces that begin a word, where BERT marks the others."""
    pieces = vocabulary.tokens
    for index, (token, kind) in enumerate(zip(pieces, vocabulary.types, strict=True)):
        if token.startswith(SPACE):
            pieces[index] = token[1:]
        elif kind not in MARKER_TYPES and not (token.startswith("[") and token.endswith("]")):
            pieces[index] = f"##{token}"
    ids = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.WordPiece(ids, unk_token=vocabulary.token(vocabulary.unknown)))
    # Older files do not say whether the model knows case. One that does has capitals.
    stated = vocabulary.model_fields_set
    has_capitals = any(each.isascii() and each.isalpha() and each.istitle() for each in pieces)
    lowers = vocabulary.lowers if "lowers" in stated else not has_capitals
    strips = vocabulary.strips_accents if "strips_accents" in stated else lowers
    backend.normalizer = normalizers.BertNormalizer(strip_accents=strips, lowercase=lowers)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def unigrams(vocabulary: EncoderVocabulary) -> Tokenizer:
    scored = list(zip(vocabulary.tokens, vocabulary.scores, strict=True))
    backend = Tokenizer(models.Unigram(scored, vocabulary.types.index(TokenType.UNKNOWN)))
    steps: list[normalizers.Normalizer] = []
    if table := bytes(byte % 256 for byte in vocabulary.character_map):
        steps.append(normalizers.Precompiled(table))
    if vocabulary.joins_spaces:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, vocabulary.space_scheme)
    backend.decoder = decoders.Metaspace(SPACE, vocabulary.space_scheme)
    return backend


def mark_texts(backend: Tokenizer, vocabulary: EncoderVocabulary) -> None:
    """BERT tells a pair's texts apart by their types, and RoBERTa by a doubled separator."""
    marks = {"first": vocabulary.bos, "last": vocabulary.eos}
    known = [
        {"id": name, "ids": [index], "tokens": [vocabulary.token(index)]}
        for name, index in marks.items()
    ]
    second = "$B:1 last:1" if vocabulary.model == "bert" else "last $B last"
    if vocabulary.pre == "modern-bert":  # It has neither.
        second = "$B last"
    single = "first $A last"
    backend.post_processor = processors.TemplateProcessing(single, f"{single} {second}", known)
