"""--kv-cache-dtype fp8 against transformers with keys and values rounded the same way."""

import json
import shutil

import pytest
import torch

from tests.support import engine
from tests.support.engine import assert_agrees, in_fork
from tests.support.families import GEMMA_4_SHARING, LINEAR_ATTENTION
from tests.support.models import AWQ, DEEPSEEK, edit_config, edit_tensors, logits_of, write_model
from tests.support.references import reference_checkpoint

# A key or value within fp32's noise of the midpoint of two FP8 codes may go to either, and so
# move by about a tenth. One such tie costs a later position 0.001. Processors differ in which do.
WORST_WITH_TIES = 0.02


def with_rounded_cache(folder, tokens, dtype, scales=(1, 1)):
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def attend(module, query, key, value, *args, **kwargs):
        rounded = ((x / s).to(dtype).float() * s for x, s in zip((key, value), scales, strict=True))
        return sdpa_attention_forward(module, query, *rounded, *args, **kwargs)

    AttentionInterface.register("rounded", attend)
    AttentionMaskInterface.register("rounded", sdpa_mask)
    return {"input_ids": tokens, "logits": logits_of(folder, tokens, "rounded")}


@pytest.mark.parametrize(
    ("family", "settings", "name", "dtype"),
    [
        ("llama", {}, "fp8_e4m3", torch.float8_e4m3fn),
        ("gemma4_text", GEMMA_4_SHARING, "fp8", torch.float8_e4m3fn),
        ("qwen3_5_text", LINEAR_ATTENTION, "fp8_e5m2", torch.float8_e5m2),
    ],
)
def test_without_scales(tmp_path, family, settings, name, dtype):
    exact = write_model(tmp_path, family, **settings)
    rounded = with_rounded_cache(tmp_path, exact["input_ids"], dtype)
    assert engine.error(rounded["logits"], exact["logits"]) > 0.005
    assert_agrees(
        tmp_path, rounded, "exact", {"weights": "keep"}, worst=WORST_WITH_TIES, kv_cache_dtype=name
    )


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_checkpoints_scales_are_used(tmp_path, is_eager):
    tokens, scales = write_model(tmp_path, "qwen3")["input_ids"], (0.03, 0.07)
    rounded = with_rounded_cache(tmp_path, tokens, torch.float8_e4m3fn, scales)
    stored = {
        f"model.layers.{layer}.self_attn.{part}_scale": torch.tensor(scale)
        for layer in range(2)
        for part, scale in zip("kv", scales, strict=True)
    }
    edit_tensors(tmp_path, lambda tensors: tensors.update(stored))
    options = {"kv_cache_dtype": "fp8", "enforce_eager": is_eager}
    assert_agrees(tmp_path, rounded, "exact", {"weights": "keep"}, worst=WORST_WITH_TIES, **options)


def blocks_and_host_calls(folder, **options):
    llm = engine.start(folder, kv_cache_memory_bytes=1 << 22, **options)
    runner = engine.runner_of(llm)
    return runner.kv_cache_config.num_blocks, runner.planned.plan.host_calls


def test_twice_as_many_tokens_fit_and_the_plan_stays(tmp_path):
    write_model(tmp_path, format_=AWQ)
    blocks, _ = in_fork(blocks_and_host_calls, tmp_path)
    assert in_fork(blocks_and_host_calls, tmp_path, kv_cache_dtype="fp8") == (2 * blocks, [])


def test_a_latent_cache(tmp_path, monkeypatch):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention as Layer

    def expand_rounded(self, *cached, expand=Layer.expand_kv):
        return expand(self, *(x.to(torch.float8_e4m3fn).float() for x in cached))

    exact = write_model(tmp_path, "deepseek_v3", **DEEPSEEK)
    monkeypatch.setattr(Layer, "expand_kv", expand_rounded)
    rounded = exact | {"logits": logits_of(tmp_path, exact["input_ids"])}
    assert engine.error(rounded["logits"], exact["logits"]) > 0.005
    assert_agrees(
        tmp_path, rounded, "exact", {"weights": "keep"}, worst=WORST_WITH_TIES, kv_cache_dtype="fp8"
    )


def test_a_modelopt_checkpoint_chooses_it_unless_the_user_says_otherwise(tmp_path):
    folder = shutil.copytree(reference_checkpoint("modelopt-fp8")[0], tmp_path / "model")
    edit_config(folder, quantization_config=None)
    settings = json.loads((folder / "hf_quant_config.json").read_text())
    settings["quantization"]["kv_cache_quant_algo"] = "FP8"
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    blocks, _ = in_fork(blocks_and_host_calls, folder, kv_cache_dtype="bfloat16")
    assert in_fork(blocks_and_host_calls, folder) == (2 * blocks, [])
