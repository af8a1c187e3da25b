"""Each family is configured and loaded, and every layer multiplies by the checkpoint's values."""

import pytest

from tests.rehearsal.cuda_platform import CAPABILITY
from tests.rehearsal.layers import kernels_of
from tests.support.engine import in_fork
from tests.support.families import EXPERTS, OLDER, RECENT
from tests.support.models import AWQ, BLOCK_FP8, COMPRESSED, DEEPSEEK, write_model

MARLIN, MARLIN_EXPERTS, FP8_EXPERTS = "vLLM's Marlin", "vLLM's Marlin experts", "vLLM's FP8 experts"
OWN_FP8 = "CUTLASS block FP8" if CAPABILITY == 90 else "Triton"
# vLLM's kernels for latent attention fix these.
LATENT = DEEPSEEK | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
LATENT |= {"v_head_dim": 128, "q_lora_rank": 128, "moe_intermediate_size": 128}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    **{name: (*each, {MARLIN} if each[1] else set()) for name, each in OLDER.items()},
    **{name: (family, AWQ, settings, {MARLIN}) for name, (family, settings) in RECENT.items()},
    # vLLM runs these in bf16, which cannot hold their fp16 scales.
    **{name: (*each, {"CUDA W4A16"}) for name, each in OLDER.items() if name.startswith("gemma")},
    "llama": ("llama", AWQ, {}, {MARLIN}),
    "qwen2": ("qwen2", COMPRESSED, {}, {MARLIN}),
    "mixtral": ("mixtral", AWQ, MIXTRAL, {MARLIN, MARLIN_EXPERTS}),
    "qwen3-moe": ("qwen3_moe", COMPRESSED, EXPERTS, {MARLIN, MARLIN_EXPERTS}),
    "deepseek-v3": ("deepseek_v3", BLOCK_FP8, LATENT, {OWN_FP8, FP8_EXPERTS}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family(tmp_path, name):
    family, format_, settings, expected = FAMILIES[name]
    write_model(tmp_path, family, format_, **settings)
    assert expected <= in_fork(kernels_of, tmp_path)
