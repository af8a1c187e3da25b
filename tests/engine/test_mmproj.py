"""A GGUF with its tower in a second file."""

import re
import shutil
from functools import partial
from pathlib import Path

import gguf
import pytest
import torch

from tests.support import engine
from tests.support.archived_families import archived, unpack
from tests.support.engine import EXACT, in_fork, refusal
from tests.support.gguf_files import save
from tests.support.mmproj import write_pair
from tests.support.vision_models import IMAGE, PROMPT, TOWERS_ARCHIVE, prompt_logprobs
from vllm_plugin_lowbit.checkpoint.gguf.companions import named_for
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.gguf.vision.finding import find_beside, is_mmproj
from vllm_plugin_lowbit.checkpoint.gguf.vision.model import GgufWithTower


@pytest.mark.parametrize(
    ("family", "variant"), [("gemma3", "swapped"), ("gemma4", "named"), ("qwen3.5", "beside")]
)
def test_an_image_is_seen_as_by_the_original(tmp_path, family, variant):
    (prompt, reference), options = write_pair(tmp_path, family, variant == "swapped"), EXACT
    if variant == "named":
        moved = (tmp_path / "mmproj-m.gguf").rename(tmp_path / "eyes")
        options = EXACT | {"lowbit": EXACT["lowbit"] | {"mmproj": str(moved)}}
    ((tokens, logprobs),), _ = in_fork(prompt_logprobs, tmp_path / "m.gguf", [prompt], **options)
    assert tokens == reference["input_ids"].tolist()
    engine.assert_close(logprobs, reference["logits"][:-1], worst=1e-3)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
@pytest.mark.parametrize("mode", ["exact", pytest.param("default", marks=pytest.mark.slow)])
def test_a_pair_from_llama_cpps_own_converter(tmp_path, family, mode):
    file, reference = archived(unpack(tmp_path, TOWERS_ARCHIVE), family)
    prompt = {"prompt": PROMPT, "multi_modal_data": {"image": IMAGE}}
    options = engine.MODES[mode][0]
    ((tokens, logprobs),), host_calls = in_fork(prompt_logprobs, file, [prompt], **options)
    assert tokens == reference["input_ids"].tolist()
    engine.assert_close(logprobs[-len(reference["logits"]) :], reference["logits"], mode)
    assert host_calls == []


def test_qwen2_vls_first_files_have_up_and_down_swapped_and_no_inner_size(tmp_path):
    file, _ = archived(unpack(tmp_path, TOWERS_ARCHIVE), "qwen2_vl")
    new, old = tmp_path / "mmproj-qwen2_vl.gguf", tmp_path / "old.gguf"
    reader = gguf.GGUFReader(new)
    keys = {name: field.contents() for name, field in reader.fields.items() if "clip." in name}
    swap = partial(re.sub, "ffn_(up|down)", lambda x: "ffn_down" if x[1] == "up" else "ffn_up")
    tensors = {swap(each.name): (each.data, each.tensor_type.name) for each in reader.tensors}
    save(old, "clip", keys | {"clip.vision.feed_forward_length": 0}, tensors)
    ours, theirs = (dict(GgufWithTower(GgufModel(file), each).tensors()) for each in (old, new))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_another_models_tower_is_passed_over_or_refused(tmp_path):
    for family in ("gemma4", "qwen3.5"):
        (tmp_path / family).mkdir()
        write_pair(tmp_path / family, family)
    model = GgufModel(tmp_path / "qwen3.5/m.gguf")
    own = tmp_path / "qwen3.5/mmproj-m.gguf"
    assert find_beside(model) == (own, None)
    own.rename(own.with_name("mmproj-medical-f16.gguf"))
    other = shutil.copy(tmp_path / "gemma4/mmproj-m.gguf", own.with_name("mmproj-F16.gguf"))
    found, doubt = find_beside(model)
    assert found is None
    assert "does not seem to belong to m.gguf" in doubt
    assert "has the projector 'gemma4v'" in refusal(model.file.path, lowbit={"mmproj": str(other)})
    assert "is not a file" in refusal(model.file.path, lowbit={"mmproj": str(own)})


def test_a_split_in_a_subfolder_finds_the_tower_in_the_root(tmp_path):
    write_pair(tmp_path, "qwen3.5")
    for folder, found in (("UD-Q4_K_XL", tmp_path / "mmproj-m.gguf"), ("unrelated", None)):
        (tmp_path / folder).mkdir()
        model = shutil.copy(tmp_path / "m.gguf", tmp_path / folder)
        assert find_beside(GgufModel(Path(model))) == (found, None)


def takes_images(file):
    from vllm.engine.arg_utils import EngineArgs

    config = EngineArgs(str(file), quantization="lowbit").create_engine_config()
    return config.model_config.is_multimodal_model


def test_a_tower_that_cannot_be_read_leaves_the_text(tmp_path):
    write_pair(tmp_path, "qwen3.5")
    file = tmp_path / "mmproj-m.gguf"
    assert in_fork(takes_images, tmp_path / "m.gguf")
    file.write_bytes(file.read_bytes().replace(b"v.blk.1.ln1.bias", b"v.blk.1.ln9.bias"))
    assert not in_fork(takes_images, tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["mmproj-BF16.gguf", "mmproj-F32.gguf", "mmproj-Q8_0.gguf"], "mmproj-Q8_0.gguf"),
        (["mmproj-model-f16.gguf", "mmproj-gemma-3-12b-it-f16.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-f16.gguf", "Gemma-3-4b-it.mmproj-f32.gguf"], "Gemma-3-4b-it.mmproj-f32.gguf"),
        (["mmproj-medgemma-4b-it-F16.gguf", "gemma-3-4b-it-F16.gguf"], None),
    ],
)
def test_the_names_that_repositories_use(files, chosen):
    assert next(iter(named_for("gemma-3-4b-it-Q4_K_M.gguf", is_mmproj, files)), None) == chosen
