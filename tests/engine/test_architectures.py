"""Other families, as both vLLM's native classes and its Transformers backend build them."""

import pytest

from tests.support.engine import WORST, assert_agrees, refusal
from tests.support.families import NO_GROUPS, OLDER
from tests.support.models import AWQ, write_model


@pytest.mark.parametrize("case", OLDER)
def test_logits(tmp_path, case):
    family, format_, settings = OLDER[case]
    reference = write_model(tmp_path, family, format_, **settings)
    # vLLM gives Bloom the exact GELU, and transformers the one with tanh.
    worst = 10 * WORST if family == "bloom" else WORST
    assert_agrees(tmp_path, reference, "exact", lowbit={"weights": "keep"}, worst=worst)


def test_packed_words_that_vllm_would_scramble_are_refused(tmp_path):
    write_model(tmp_path, "bloom", AWQ, **NO_GROUPS, hidden_size=192, num_attention_heads=2)
    assert "query_key_value.qweight is rearranged" in refusal(tmp_path)
