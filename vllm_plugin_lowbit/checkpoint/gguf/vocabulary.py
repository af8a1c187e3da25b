"""A GGUF file's vocabulary and its markers, with what old and minimal files leave out filled in."""

import itertools
import re
from typing import Any, Literal

from gguf import TokenType
from pydantic import Field, NonNegativeInt

from vllm_plugin_lowbit.checkpoint.gguf import markers, splitting, templates
from vllm_plugin_lowbit.checkpoint.gguf.container import Container, Keys
from vllm_plugin_lowbit.checkpoint.gguf.families import gemma3
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

PREFIX = "tokenizer."
SPACE = "\u2581"
TEMPLATE_KEY = re.compile(r"tokenizer\.chat_template(?:\.(?P<name>\w{1,100}))?", re.ASCII)
LAYERS_OF_MISTRAL_SMALL = 40


class Markers(Keys):
    """Each alias follows `tokenizer.`, as in `Vocabulary`."""

    model: str | None = Field(None, alias="ggml.model")
    tokens: list[str] = Field([], alias="ggml.tokens")
    types: list[int] = Field([], alias="ggml.token_type")
    merges: list[str] = Field([], alias="ggml.merges")
    unknown: NonNegativeInt | None = Field(None, alias="ggml.unknown_token_id")
    padding: NonNegativeInt | None = Field(None, alias="ggml.padding_token_id")
    bos: NonNegativeInt | None = Field(None, alias="ggml.bos_token_id")
    eos: NonNegativeInt | None = Field(None, alias="ggml.eos_token_id")
    eot: NonNegativeInt | None = Field(None, alias="ggml.eot_token_id")
    eom: NonNegativeInt | None = Field(None, alias="ggml.eom_token_id")
    fim_padding: NonNegativeInt | None = Field(None, alias="ggml.fim_pad_token_id")
    repository: NonNegativeInt | None = Field(None, alias="ggml.fim_rep_token_id")
    file_separator: NonNegativeInt | None = Field(None, alias="ggml.fim_sep_token_id")
    more_ends: list[int] = Field([], alias="ggml.eos_token_ids")  # Ollama's.
    suppressed: list[int] = Field([], alias="ggml.suppress_tokens")

    def fill_in(self, chat_templates: dict[str, str]) -> None:
        if self.model == "llama":  # SentencePiece's defaults.
            given = (self.unknown, self.bos, self.eos)
            self.unknown, self.bos, self.eos = (
                i if at is None else at for i, at in enumerate(given)
            )
        self.types = markers.mended_types(
            self.tokens,
            self.types or [TokenType.NORMAL] * len(self.tokens),
            self.merges if self.model == "gpt2" else [],
            {self.unknown, self.padding, self.bos, *self._named_ends()},
            "\n".join(chat_templates.values()),
        )
        if self.eos in markers.ends_of_reasoning(self.tokens):  # An engine always stops at this.
            self.eos = self.ends()[0]

    def _named_ends(self) -> list[int]:
        of_code = (self.fim_padding, self.repository, self.file_separator)
        named = (self.eos, self.eot, self.eom, *self.more_ends, *of_code)
        return [index for index in named if index is not None]

    def ends(self) -> list[int]:
        by_text = markers.ends_by_text(self.tokens, self.types)
        too_early = markers.ends_of_reasoning(self.tokens)
        return [end for end in dict.fromkeys(self._named_ends() + by_text) if end not in too_early]


class Vocabulary(Markers):
    model: Literal["gpt2", "llama", "gemma4"] = Field(alias="ggml.model")
    pre: str = Field("default", alias="ggml.pre")
    scores: list[float] = Field([], alias="ggml.scores")
    adds_bos: bool | None = Field(None, alias="ggml.add_bos_token")
    adds_eos: bool = Field(False, alias="ggml.add_eos_token")
    adds_space: bool | None = Field(None, alias="ggml.add_space_prefix")
    space_scheme: Literal["always", "first", "never"] = Field(
        "always", alias="ggml.metaspace.prepend_scheme"
    )
    composes: bool | None = Field(None, alias="ggml.normalizer.nfc")
    lowers: bool = Field(False, alias="ggml.normalizer.lowercase")
    strips_accents: bool = Field(False, alias="ggml.normalizer.strip_accents")

    def token(self, index: int | None) -> str | None:
        """Converters write an id past the end for "none"."""
        return self.tokens[index] if index is not None and index < len(self.tokens) else None

    def marker(self, index: int | None) -> str | None:
        """None for an ordinary token, which transformers would otherwise drop from answers."""
        token = self.token(index)
        return token if token and self.types[index or 0] in markers.MARKER_TYPES else None


class EncoderVocabulary(Vocabulary):
    """BERT's and its kin's, which mark both ends of a text whatever the file says."""

    model: Literal["gpt2", "bert", "t5"] = Field(alias="ggml.model")  # type: ignore[assignment]
    first: NonNegativeInt | None = Field(None, alias="ggml.cls_token_id")
    separator: NonNegativeInt | None = Field(None, alias="ggml.seperator_token_id")
    character_map: list[int] = Field([], alias="ggml.precompiled_charsmap")
    joins_spaces: bool = Field(False, alias="ggml.remove_extra_whitespaces")

    def fill_in(self, chat_templates: dict[str, str]) -> None:
        def named(given: tuple[int | None, ...], *texts: str) -> int | None:
            by_text = (self.tokens.index(text) for text in texts if text in self.tokens)
            return next(itertools.chain(by_text, (at for at in given if at is not None)), None)

        is_bert = self.model == "bert" or self.pre == "modern-bert"
        self.bos = named((self.first, self.bos), "[CLS]" if is_bert else "<s>")
        self.eos = named((self.separator, self.eos), "[SEP]" if is_bert else "</s>")
        self.unknown = named((self.unknown,), "[UNK]" if is_bert else "<unk>")
        super().fill_in(chat_templates)


def _kind_of_vocabulary(file: Container) -> type[Vocabulary]:
    return EncoderVocabulary if file.architecture.endswith("bert") else Vocabulary


def _stored_templates(file: Container) -> dict[str, str]:
    return {
        key: value
        for key, value in file.metadata.items()
        if TEMPLATE_KEY.fullmatch(key) and isinstance(value, str)
    }


def keys_read(file: Container) -> set[str]:
    """Those that `build_tokenizer` and `token_ids` read."""
    kind = _kind_of_vocabulary(file)
    declared = kind.keys_of(*kind.model_fields)
    return {PREFIX + key for key in declared} | _stored_templates(file).keys()


def template_note(file: Container) -> str | None:
    problems = (templates.problem_with(text) for text in _stored_templates(file).values() if text)
    return next(filter(None, problems), None)


def chat_templates(file: Container, settings: Settings) -> dict[str, str]:
    """In Jinja, by name. If there is any, one is named "default"."""
    stored = {
        key.partition("chat_template.")[2] or "default": text
        for key, text in _stored_templates(file).items()
        if text
    }
    named = stored.get("default") or stored.get("tool_use")
    if default := named or _implied_template(file, settings):
        stored["default"] = default
    return {name: templates.as_jinja(text) for name, text in stored.items()}


def _implied_template(file: Container, settings: Settings) -> str | None:
    """For the chat models that are known to come without one."""
    if file.architecture == "gemma3" and gemma3.is_from_ollama(file.under("gemma3.")):
        return "gemma"
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if _pre_of(file) not in ("tekken", "pixtral") or not isinstance(tokens, list):
        return None
    if "[SYSTEM_PROMPT]" in tokens:
        return "mistral-v7-tekken"
    if "[INST]" in tokens:
        return "mistral-v3-tekken"
    return "mistral-v7-tekken" if settings.layers == LAYERS_OF_MISTRAL_SMALL else None


def _pre_of(file: Container) -> str:
    keys = file.under("tokenizer.ggml.")
    if keys.get("pre") == "refact" and file.architecture.startswith("granite"):
        return "gpt-2"  # Granite 3 has the same tokens as Refact, but does not split digits first.
    if (pre := keys.get("pre") or "default") != "default" or keys.get("model") != "gpt2":
        return pre
    if file.architecture.startswith("qwen"):
        return "qwen35" if file.architecture.startswith("qwen35") else "qwen2"
    if keys.get("tokens", [])[128000:128001] == ["<|begin_of_text|>"]:
        return "llama3"
    implied = {"mistral3": "tekken", "gpt-oss": "gpt-4o", "gptoss": "gpt-4o"}
    return implied.get(file.architecture, pre)


def read_vocabulary(file: Container, settings: Settings) -> Vocabulary:
    vocabulary = _kind_of_vocabulary(file).parse(file, PREFIX)
    size = len(vocabulary.tokens)
    if not size or not {len(vocabulary.types), len(vocabulary.scores)} <= {0, size}:
        counts = f"{len(vocabulary.types)} token types and {len(vocabulary.scores)} scores"
        raise file.error(f"has {size} tokens, {counts}")
    vocabulary.fill_in(chat_templates(file, settings))
    for column in (vocabulary.tokens, vocabulary.types, vocabulary.scores):
        del column[settings.vocabulary :]  # Tokens for images may have no embedding.
    vocabulary.pre = _pre_of(file)
    if vocabulary.pre == "gemma4" and vocabulary.merges:  # Ollama calls its model "llama".
        vocabulary.model = "gemma4"
    if vocabulary.model == "gemma4":  # As llama.cpp does, whatever the file says.
        vocabulary.adds_bos = True
    if vocabulary.adds_bos is None:
        is_like_llama_3 = vocabulary.pre in splitting.LIKE_LLAMA_3
        vocabulary.adds_bos = vocabulary.model == "llama" or is_like_llama_3
    if vocabulary.composes is None:
        vocabulary.composes = vocabulary.pre in splitting.NORMALIZED
    if vocabulary.adds_space is None:
        vocabulary.adds_space = not file.architecture.startswith("gemma")
    if not vocabulary.adds_space:
        vocabulary.space_scheme = "never"
    return vocabulary


def token_ids(file: Container, settings: Settings) -> dict[str, Any]:
    """For the model's config and its generation config."""
    found = Markers.parse(file, PREFIX)
    found.fill_in(chat_templates(file, settings))
    known = range(settings.vocabulary)
    suppressed = [index for index in found.suppressed if index in known]
    return {
        "bos_token_id": found.bos if found.bos is not None and found.bos in known else None,
        "eos_token_id": [index for index in found.ends() if index in known] or None,
    } | ({"suppress_tokens": suppressed} if suppressed else {})
