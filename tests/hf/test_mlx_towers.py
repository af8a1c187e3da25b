"""Qwen3.5 as mlx-vlm saves it, with its tower, and as mlx-lm does, without."""

import pytest

from tests.support.loading import assert_loads
from tests.support.models import edit_config, edit_tensors
from tests.support.vision_models import write_vision_model

NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.visual.": "vision_tower.",
}
SHIFTED = ("layernorm.weight", "q_norm.weight", "k_norm.weight", "model.norm.weight")


@pytest.mark.parametrize("has_tower", [True, False])
def test_names_norms_and_convolutions_are_restored(tmp_path, has_tower):
    def as_mlx(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name).float() + name.endswith(SHIFTED)
            (old,) = filter(name.startswith, NAMES)
            if has_tower or "visual" not in name:
                turned = tensor.movedim(1, -1).contiguous() if tensor.dim() > 2 else tensor
                tensors[name.replace(old, NAMES[old])] = turned

    (_, reference), _ = write_vision_model(tmp_path, "qwen3.5")
    edit_tensors(tmp_path, as_mlx)
    edit_config(tmp_path, quantization={"bits": 4, "group_size": 64})
    assert (assert_loads(tmp_path, reference).model.visual is not None) == has_tower
