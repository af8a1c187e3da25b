"""Which tokens are markers and which end an answer. Files often give either wrongly."""

import re

from gguf import TokenType

MARKER_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# Many files name one end token, while their chat template ends a turn with another.
ENDS = frozenset(
    [
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|endoftext|>"),
        *("<|im_end|>", "<|end|>", "<|end_of_turn|>", "<|EOT|>", "<|return|>", "<|call|>"),
        *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>"),
        *("<|flush|>", "<|calls|>", "<|ifm|im_end|>", "[e~["),
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        # These end a file, in a model that fills in code.
        *("<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>"),
    ]
)
# In some vocabularies these are text: Qwen and Gemma have HTML's </s>.
ENDS_IF_CONTROL = frozenset(["</s>", "<EOT>", "\u2581<EOT>", "[EOT]", "[EOS]", "<fim_pad>"])
# Fine-tunes spell it in many ways.
END_OF_TURN = re.compile(
    r"[<\[]\W?(end.?(of.?)?turn|turn.?end)(.?(token|id))?\W?[>\]]", re.IGNORECASE
)
SURELY_A_MARKER = re.compile(r"[<\[][|\uff5c][^\s<>]+[|\uff5c][>\]]|<start_of_turn>")
MAYBE_A_MARKER = re.compile(r"<(?!0x)[^\s<>]*[A-Za-z][^\s<>]*>|\[/?[A-Z_]{3,}\]|\[\|\w+\|\]")


def mended_types(
    tokens: list[str], types: list[int], merges: list[str], named: set[int | None], templates: str
) -> list[int]:
    """`types`, with markers made of the ordinary tokens that can only be meant as such.

    `named` has the ids that the file gives a role, such as BOS. That alone makes no marker, since
    converters write 0 for "none", and in a byte-level vocabulary 0 is "!".
    """
    mended, merged = list(types), None
    for index, (token, kind) in enumerate(zip(tokens, types, strict=False)):
        if kind not in (TokenType.NORMAL, TokenType.UNUSED) or not MAYBE_A_MARKER.fullmatch(token):
            continue
        is_sure = kind == TokenType.NORMAL and SURELY_A_MARKER.fullmatch(token)
        if is_sure or _is_an_end(token) or index in named:
            mended[index] = TokenType.CONTROL
        elif token in templates:
            merged = merged or {merge.replace(" ", "") for merge in merges}
            if token in ENDS_IF_CONTROL and token not in merged:
                mended[index] = TokenType.CONTROL
            elif token not in merged:  # It stays in answers, where a parser may look for it.
                mended[index] = TokenType.USER_DEFINED
    return mended


def ends_by_text(tokens: list[str], types: list[int]) -> list[int]:
    ends = {
        token: index
        for index, (token, kind) in enumerate(zip(tokens, types, strict=False))
        if _is_an_end(token) or (token in ENDS_IF_CONTROL and kind == TokenType.CONTROL)
    }
    return list(ends.values())


def ends_of_reasoning(tokens: list[str]) -> list[int]:
    """In gpt-oss and Solar-Open, <|end|> closes any message, so the answer may be still to come."""
    has_own_end = "<|return|>" in tokens or ("<|flush|>" in tokens and "<|calls|>" in tokens)
    return [tokens.index("<|end|>")] if has_own_end and "<|end|>" in tokens else []


def _is_an_end(token: str) -> bool:
    return token in ENDS or END_OF_TURN.fullmatch(token) is not None
