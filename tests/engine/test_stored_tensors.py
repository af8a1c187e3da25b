"""Stored tensors that vLLM's code for a model would drop, or would look for in vain."""

import re

import pytest
import torch

from tests.support import engine
from tests.support.engine import assert_agrees, in_fork
from tests.support.families import EXPERTS
from tests.support.loading import assert_loads
from tests.support.models import AWQ, edit_tensors, write_model
from tests.support.vision_models import byte_tokenizer, write_vision_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def test_a_bias_that_only_transformers_expects_is_used(tmp_path):
    reference = write_model(tmp_path, "qwen3", AWQ, attention_bias=True)
    assert_agrees(tmp_path, reference, "exact")
    assert_loads(tmp_path, reference)


def load(folder):
    engine.load_model(folder)


def test_a_surplus_expert_is_refused(tmp_path):
    def add_expert(tensors):
        third = [name for name in tensors if ".experts.3." in name]
        tensors |= {name.replace(".3.", ".4."): tensors[name].clone() for name in third}

    write_model(tmp_path, "qwen3_moe", AWQ, **EXPERTS)
    edit_tensors(tmp_path, add_expert)
    with pytest.raises(ValueError, match=r"experts\.4\.down_proj\.\w+ (has no place|does not fit)"):
        in_fork(load, tmp_path)


def test_a_model_without_a_head_takes_only_a_copy_of_its_embedding(tmp_path):
    write_model(tmp_path, "gemma2", AWQ)
    edit_tensors(tmp_path, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}))
    in_fork(load, tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors[HEAD].neg_())
    with pytest.raises(ValueError, match=f"{HEAD} has no place in vLLM's own code"):
        in_fork(load, tmp_path)


def embedding_of(folder, tokens):
    byte_tokenizer({}).save_pretrained(folder)  # vLLM pools nothing without one.
    options = {"runner": "pooling", "convert": "embed", "skip_tokenizer_init": False}
    llm = engine.start(folder, **options, **engine.EXACT)
    (output,) = llm.embed([{"prompt_token_ids": tokens}], use_tqdm=False)
    return output.outputs.embedding


@pytest.mark.parametrize("stored", [EMBEDDING, HEAD])
def test_a_tied_model_gives_embeddings(tmp_path, stored):
    reference = write_model(tmp_path, "llama", AWQ, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda tensors: tensors.update({stored: tensors.pop(EMBEDDING)}))
    tokens = reference["input_ids"]
    with torch.no_grad():
        state = assert_loads(tmp_path, reference).model(tokens[None]).last_hidden_state[0, -1]
    found = torch.tensor(in_fork(embedding_of, tmp_path, tokens.tolist()))
    assert (found - state / state.norm()).norm() < engine.MODES["exact"][1]


def test_a_bias_that_a_running_tower_would_drop_is_refused(tmp_path):
    def add_bias(tensors):
        name = next(
            name
            for name in tensors
            if "vision_tower" in name and "down_proj" in name and name.endswith("weight")
        )
        tensors[name.replace("weight", "bias")] = torch.ones(len(tensors[name]))

    write_vision_model(tmp_path, "gemma4, per-layer embeddings")
    edit_tensors(tmp_path, add_bias)
    refusal = engine.refusal(tmp_path, skip_tokenizer_init=False)
    assert re.search(r"vision_tower.*bias (has no place|does not fit)", refusal)


def test_cache_scales_under_mistrals_own_names_may_stay_unused(tmp_path):
    reference = write_model(tmp_path, "mistral", AWQ)
    names = [f"layers.0.attention.{each}_fake_quantizer.qscale_act" for each in "kv"]
    edit_tensors(tmp_path, lambda tensors: tensors.update({n: torch.ones(()) for n in names}))
    assert_agrees(tmp_path, reference, "exact")
