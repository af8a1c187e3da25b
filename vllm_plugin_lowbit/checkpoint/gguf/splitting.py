"""How a byte-level vocabulary splits text before it merges, by `tokenizer.ggml.pre`."""

from tokenizers import Regex, pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as KNOWN

# These take a word whole if it is a token, and begin with a BOS unless the file says otherwise.
LIKE_LLAMA_3 = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2"),
    *("jina-v5-nano", "tekken", "pixtral"),
)
WHOLE_WORDS = (*LIKE_LLAMA_3, "minicpm5", "glm4", "glm5", "kimi-k2")
# Older files do not say so themselves.
NORMALIZED = ("qwen2", "deepseek-r1-qwen", "qwen35", "modern-bert", "seed-coder")

GPT_2 = "gpt-2"  # It stands for the pattern that the tokenizers library has built in.
GPT_2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LINE_END, DIGIT, THREE_DIGITS = r"[\r\n]", r"\p{N}", r"\p{N}{1,3}"
ASIAN = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# Letters that have case, less those that DeepSeek's own list leaves out.
CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}"
    r"\x{A790}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]]"
)
PUNCTUATION = r"[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
RUNS = (512, 256, 128, 64, 32, 16, 8, 4, "1,2")
SPACES_BY_HALVES = "".join(rf"\s{{{count}}}(?!\S)|" for count in RUNS) + r"\s"
DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACES
)
# As Qwen2's, but punctuation does not take the line ends after it.
SEED_WORDS = (
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{DIGIT}| ?[^\s\p{{L}}\p{{N}}]+|"
)
SEED_WORDS += SPACES
# Several words in a row may be one token.
EXAONE_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
)
# Kimi splits as GPT-4o does, but keeps Chinese characters apart from all other letters.
UPPER, LOWER = (
    rf"[{own}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for own in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
KIMI_WORDS = "|".join(
    [
        r"\p{Han}+",
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for letters in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")
        ),
        THREE_DIGITS,
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        SPACES,
    ]
)

# Each pattern splits the pieces that the one before it has left.
PATTERNS: dict[str, tuple[str, ...]] = {
    **{name: (pattern,) for name, pattern in KNOWN.items()},
    **dict.fromkeys(
        ("gpt-2", "phi-2", "olmo", "mpt", "gigachat", "a.x-4.0", "mellum", "trillion"), (GPT_2,)
    ),
    **dict.fromkeys(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
        (DIGIT, GPT_2),
    ),
    **dict.fromkeys(("roberta-bpe", "modern-bert", "exaone4"), (GPT_2,)),
    "falcon": (r"[\p{P}$+<=>^~|`]+", GPT_2_WORDS, r"[0-9]{3}"),
    "jais-2": (KNOWN["llama3"].replace(r"\s+(?!\S)|\s+", SPACES_BY_HALVES),),
    "mellum2": (DIGIT, GPT_2),
    "exaone-moe": (EXAONE_WORDS,),
    "seed-coder": (SEED_WORDS,),
    "tiny_aya": (r"\d{1,3}(?=(?:\d{3})*\b)", KNOWN["gpt-4o"]),
    **dict.fromkeys(("stablelm2", "hunyuan", "solar-open"), (KNOWN["qwen2"],)),
    "pixtral": (KNOWN["tekken"],),  # transformers gives it Llama 3's.
    "minicpm5": (THREE_DIGITS, KNOWN["llama3"]),
    **dict.fromkeys(("glm4", "glm5", "chatglm-bpe"), (KNOWN["llama3"],)),
    "kimi-k2": (KIMI_WORDS,),
    **dict.fromkeys(
        ("deepseek-v3", "hunyuan-dense"),
        (THREE_DIGITS, r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+", DEEPSEEK_WORDS),
    ),
    "deepseek-coder": (LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", ASIAN, DIGIT),
    "deepseek-llm": (LINE_END, rf"\s?{CASED}+", rf"\s?{PUNCTUATION}+", r"\s+$", ASIAN, r"\p{N}+"),
}


def pre_tokenizer(pre: str) -> pre_tokenizers.PreTokenizer:
    if pre not in PATTERNS:
        raise ValueError(f"lowbit does not know how tokenizer.ggml.pre = {pre!r} splits text")
    splits = [pattern for pattern in PATTERNS[pre] if pattern != GPT_2]
    return pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=GPT_2 in PATTERNS[pre]),
        ]
    )
