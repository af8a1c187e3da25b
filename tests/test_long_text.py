"""A long text gives the same first or last tokens, and only about those are read."""

import functools

import pytest
import transformers

from vllm_plugin_lowbit.long_text import enough_for
from vllm_plugin_lowbit.tools.windows import built_in_text

WORD_PIECE, BPE = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE, KEPT = built_in_text()[:60_000], 200
TEXTS = [
    PROSE,
    "\u6f22\u5b57" * 30_000,
    " " * 100_000 + PROSE[:9000] + "\n" * 100_000,
    "Hi " + "a" * 100_000 + " there",
    "x" * 90 + " Hi " + "b" * 50_000 + "\t" * 50_000 + PROSE[:9000],
]


class Counting:
    def __init__(self, name):
        self.characters, self._tokenizer = 0, transformers.AutoTokenizer.from_pretrained(name)

    def encode(self, text, **options):
        self.characters += len(text)
        return self._tokenizer.encode(text, verbose=False, **options)


@pytest.mark.parametrize("name", [WORD_PIECE, BPE])
def test_the_tokens_are_those_of_the_whole_text(name):
    tokenizer = Counting(name)
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    for text in TEXTS:
        whole, tokenizer.characters = encode(text), 0
        assert encode(enough_for(KEPT, text, tokenizer))[:KEPT] == whole[:KEPT]
        assert tokenizer.characters < len(text) / 2
        if name == WORD_PIECE or text in TEXTS[:2]:  # BPE pairs a run's letters from its start.
            assert encode(enough_for(KEPT, text, tokenizer, True))[-KEPT:] == whole[-KEPT:]


def test_megabytes_that_give_no_tokens_are_refused():
    with pytest.raises(ValueError, match="gives only 0 tokens"):
        enough_for(KEPT, "\x01 " * 5_000_000, Counting(WORD_PIECE))
