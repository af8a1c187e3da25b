"""Models under the names that mlx-vlm and mlx-lm give to their tensors."""

from functools import partial

import pytest
import torch

from tests.support.engine import EXACT, assert_agrees, assert_close, in_fork
from tests.support.families import MINIMAX
from tests.support.loading import assert_loads
from tests.support.models import edit_config, edit_tensors, write_model
from tests.support.vision_models import prompt_logprobs, qwen, write_vision_model

NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.visual.": "vision_tower.",
}
SHIFTED = ("layernorm.weight", "q_norm.weight", "k_norm.weight", "model.norm.weight")
SETTINGS = {"bits": 4, "group_size": 64}


def save_as_mlx_vlm(folder, shifted=(), has_tower=True):
    def change(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name).float() + name.endswith(shifted)
            (old,) = filter(name.startswith, NAMES)
            if has_tower or "visual" not in name:
                turned = tensor.movedim(1, -1).contiguous() if tensor.dim() > 2 else tensor
                tensors[name.replace(old, NAMES[old])] = turned

    edit_tensors(folder, change)
    edit_config(folder, quantization=SETTINGS)
    file = folder / "processor_config.json"
    file.write_text(file.read_text().replace("Qwen2VLImageProcessor", "Qwen3VLImageProcessor"))


@pytest.mark.parametrize("has_tower", [True, False])
def test_qwen35s_names_norms_and_convolutions_are_restored(tmp_path, has_tower):
    (_, reference), _ = write_vision_model(tmp_path, "qwen3.5")
    save_as_mlx_vlm(tmp_path, SHIFTED, has_tower)
    assert (assert_loads(tmp_path, reference).model.visual is not None) == has_tower


@pytest.mark.each_vllm
def test_qwen3_vl_sees_an_image_and_then_text_in_its_step_plan(tmp_path):
    rope = {"rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    build = partial(qwen, "qwen3_vl", {"rope_parameters": rope}, deepstack_visual_indexes=[0])
    prompts, references = zip(*reversed(write_vision_model(tmp_path, build)), strict=True)
    save_as_mlx_vlm(tmp_path)
    results, host_calls = in_fork(prompt_logprobs, tmp_path, prompts, **EXACT)
    assert host_calls == []
    for (_, logprobs), reference in zip(results, references, strict=True):
        assert_close(logprobs, reference["logits"][:-1])


@pytest.mark.slow
def test_minimax_m2s_experts(tmp_path):
    def stack(tensors):
        for block in (f"model.layers.{layer}.block_sparse_moe" for layer in range(2)):
            for old, new in (("w1", "gate"), ("w3", "up"), ("w2", "down")):
                experts = [tensors.pop(f"{block}.experts.{e}.{old}.weight") for e in range(4)]
                tensors[f"{block}.switch_mlp.{new}_proj.weight"] = torch.stack(experts)

    reference = write_model(tmp_path, "minimax_m2", **MINIMAX)
    edit_tensors(tmp_path, stack)
    edit_config(tmp_path, quantization=SETTINGS)
    assert_agrees(tmp_path, reference, "exact")
