"""Checkpoints as people really have them."""

import json
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import engine, writers
from tests.support.engine import assert_agrees, in_fork, refusal
from tests.support.models import (
    AWQ,
    COMPRESSED,
    GPTQ,
    edit_config,
    edit_tensors,
    is_projection,
    write_model,
)
from vllm_plugin_lowbit.host import anonymous_bytes, release_freed_memory

LAYER = "model.layers.1"


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_stored_tensors_say_what_is_quantized(tmp_path, family):
    def quantizes(name):
        return is_projection(name) and not name.endswith(("q_proj", "0.mlp.up_proj", "o_proj"))

    config = writers.awq_config(modules_to_not_convert=["mlp.gate", "re:.*k_proj", "qkv_proj"])
    assert_agrees(tmp_path, write_model(tmp_path, family, (config, AWQ[1]), quantizes), "exact")


def test_a_quantized_head_and_embedding(tmp_path):
    assert_agrees(tmp_path, write_model(tmp_path, "llama", COMPRESSED, lambda _: True), "exact")


def test_several_config_groups_inside_one_fused_layer(tmp_path):
    def write(name, weight):
        bits, group = (8, -1) if name.endswith("v_proj") else (4, 32)
        rounded = writers.rounded(weight, bits, group, symmetric=True)
        return rounded.values, writers.compressed(rounded)

    groups = writers.config_group(), writers.config_group(8, -1, ["re:.*v_proj$"])
    reference = write_model(tmp_path, "llama", (writers.compressed_config(*groups), write))
    assert_agrees(tmp_path, reference, "exact")


def test_a_layers_tensors_in_different_files(tmp_path):
    reference = write_model(tmp_path, "llama", COMPRESSED)
    tensors = load_file(tmp_path / "model.safetensors")
    files = {name: f"model-{2 if 'zero' in name else 1}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "model.safetensors").unlink()
    assert_agrees(tmp_path, reference, "exact")


@pytest.mark.parametrize("flag", ["lowbit", None])
def test_an_old_awq_folder(tmp_path, flag):
    reference = write_model(tmp_path, "llama", AWQ)
    edit_config(tmp_path, quantization_config=None)
    old = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(old))
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_agrees(tmp_path, reference, "exact", quantization=flag)


def packed_values(folder, **options):
    from vllm_plugin_lowbit import kernels

    def collect(model):
        methods = {
            name: getattr(module, "quant_method", None) for name, module in model.named_modules()
        }
        return {
            name: (id(method.weights[0].data), kernels.dequantize(method.weights[0]).numpy())
            for name, method in methods.items()
            if getattr(method, "weights", ())
        }

    return engine.start(folder, **options).apply_model(collect)[0]


@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
def test_a_bf16_model_keeps_its_fp16_scales(tmp_path, dtype):
    values = {}

    def write(name, weight):
        values[name], tensors = AWQ[1](name, weight)
        return values[name], tensors

    write_model(tmp_path, "qwen3", (AWQ[0], write))
    edit_config(tmp_path, dtype="bfloat16")
    name = f"{LAYER}.mlp.down_proj"
    assert (in_fork(packed_values, tmp_path, dtype=dtype)[name][1] == values[name].numpy()).all()


@pytest.mark.parametrize("family", ["llama", "opt"])
@pytest.mark.parametrize("stored_twice", [False, True])
def test_tied_embeddings_share_one_packed_copy(tmp_path, family, stored_twice):
    def add_head(tensors):
        (name,) = (name for name in tensors if "embed_tokens" in name)
        tensors["lm_head.weight"] = tensors[name].clone()

    write_model(tmp_path, family, tie_word_embeddings=True)
    if stored_twice:
        edit_tensors(tmp_path, add_head)
    packed = in_fork(packed_values, tmp_path)
    copies = [packed[name][0] for name in packed if name.endswith(("embed_tokens", "lm_head"))]
    assert len(copies) == 2
    assert copies[0] == copies[1]


@pytest.mark.parametrize(
    ("weights", "least", "most"), [(None, 0.002, 0.04), ("int4", 0.04, 0.3), ("fp8", 0.01, 0.1)]
)
def test_rounding_on_load(tmp_path, weights, least, most):
    reference = write_model(tmp_path)
    options = {"activations": "float"} | ({"weights": weights} if weights else {})
    tokens = reference["input_ids"].tolist()
    logprobs, *_ = in_fork(
        engine.prefill_and_decode, tmp_path, tokens, dtype="float32", lowbit=options
    )
    assert least < engine.error(logprobs, reference["logits"]) < most


@pytest.fixture(scope="module")
def sound_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    write_model(folder, "llama", GPTQ)
    return folder


def without(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def replacing(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name)).contiguous()})


K_SCALES = f"{LAYER}.self_attn.k_proj.scales"
DAMAGES = {
    f"{LAYER}.input_layernorm.weight": without(f"{LAYER}.input_layernorm"),
    "lm_head.weight is missing": without("lm_head"),
    f"{LAYER}.mlp.up_proj.weight is missing": without(f"{LAYER}.mlp.up_proj"),
    f"{K_SCALES} is missing": without(K_SCALES),
    f"{K_SCALES} has shape [64, 4]": replacing(K_SCALES, torch.t),
    f"{K_SCALES} holds values that are not finite": replacing(K_SCALES, lambda s: s / 0),
    "lm_head.scales would be left unused": replacing("lm_head.scales", lambda _: torch.ones(4)),
    f"{K_SCALES}_2 does not fit": replacing(f"{K_SCALES}_2", lambda _: torch.ones(4)),
    "model.norm.weight does not fit": replacing("model.norm.weight", lambda w: w[:64]),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_tensor_is_named(tmp_path, sound_checkpoint, message):
    shutil.copytree(sound_checkpoint, tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, DAMAGES[message])
    assert message in refusal(tmp_path)


def peak_of_loading(folder):
    """The most anonymous memory that loading adds, and the bytes that stay packed."""
    from vllm_plugin_lowbit.serving.loader import StrictLoader

    def watched(loader, model, config, load=StrictLoader.load_weights):
        def watch():
            while not done.wait(0.0005):
                samples.append(anonymous_bytes())

        done = threading.Event()
        release_freed_memory()  # Else what start-up has freed would hide part of the growth.
        samples.append(anonymous_bytes())
        threading.Thread(target=watch).start()
        load(loader, model, config)
        methods = [
            m for m in model.modules() if hasattr(getattr(m, "quant_method", None), "weights")
        ]
        for module in methods:
            module.quant_method.process_weights_after_loading(module)
        done.set()
        sizes.extend(part.data.numel() for m in methods for part in m.quant_method.weights)

    samples, sizes = [], []
    StrictLoader.load_weights = watched
    engine.start(folder)
    return max(samples) - samples[0], sum(sizes)


@pytest.mark.parametrize("format_", [AWQ, GPTQ, COMPRESSED, None], ids=["awq", "gptq", "ct", "rtn"])
def test_loading_peaks_near_the_packed_size(tmp_path, format_):
    def repeat_layer(tensors):
        for name in [name for name in tensors if ".0." in name]:
            tensors |= {name.replace(".0.", f".{i}."): tensors[name].clone() for i in range(layers)}

    layers = 12
    write_model(
        tmp_path,
        "llama",
        format_,
        num_hidden_layers=1,
        hidden_size=1024,
        intermediate_size=2048,
        head_dim=256,
    )
    edit_tensors(tmp_path, repeat_layer)
    edit_config(tmp_path, num_hidden_layers=layers)
    peak, packed = in_fork(peak_of_loading, tmp_path)
    assert packed * 0.9 < peak < packed * (1.25 + 1 / layers)
