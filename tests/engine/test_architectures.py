"""Other families, as both vLLM's native classes and its Transformers backend build them."""

import pytest

from tests.support.engine import assert_agrees, refusal
from tests.support.models import AWQ, COMPRESSED, GPTQ, write_model

NO_GROUPS = {"num_key_value_heads": None, "head_dim": None, "intermediate_size": None}
FAMILIES = {
    "mistral, sliding window": ("mistral", AWQ, {"sliding_window": 7}),
    "qwen3, tied": ("qwen3", GPTQ, {"tie_word_embeddings": True}),
    "gemma2, soft cap": (
        "gemma2",
        COMPRESSED,
        {"sliding_window": 7, "attn_logit_softcapping": 1.0},
    ),
    "gemma3": (
        "gemma3_text",
        AWQ,
        {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi3, fused in the file": ("phi3", GPTQ, {}),
    "gpt_neox, interleaved heads": ("gpt_neox", AWQ, NO_GROUPS | {"intermediate_size": 192}),
    "falcon, heads reordered on load": (
        "falcon",
        AWQ,
        NO_GROUPS | {"new_decoder_architecture": True, "num_kv_heads": 2},
    ),
    "bloom, alibi": ("bloom", None, NO_GROUPS),
    "opt": ("opt", COMPRESSED, NO_GROUPS | {"ffn_dim": 192}),
    "gpt2, transposed": ("gpt2", None, NO_GROUPS),
    "cohere": ("cohere", AWQ, {}),
}


@pytest.mark.parametrize("case", FAMILIES)
def test_logits(tmp_path, case):
    family, format_, settings = FAMILIES[case]
    reference = write_model(tmp_path, family, format_, **settings)
    assert_agrees(tmp_path, reference, "exact", lowbit={"weights": "keep"})


def test_packed_words_that_vllm_would_scramble_are_refused(tmp_path):
    write_model(tmp_path, "bloom", AWQ, **NO_GROUPS, hidden_size=192, num_attention_heads=2)
    assert "query_key_value.qweight is rearranged" in refusal(tmp_path)
