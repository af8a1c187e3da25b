"""Writes the W8A8 and ModelOpt checkpoints here with the real tools.

    python -m tests.checkpoints.with_quantizers

They are from llmcompressor 0.15 and nvidia-modelopt 0.49, which need an older transformers than
lowbit does, and so an environment of their own. A reference is the tool's own model, with its
weights rounded but not its activations.
"""

import copy
import tempfile

import modelopt.torch.quantization as mtq
import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer

from tests.support.engine import OWN_CHECKPOINTS
from tests.support.models import randomize, sized

SOURCE = tempfile.TemporaryDirectory()  # The tools read the config from there again.
SMALL = sized(hidden_size=64, intermediate_size=96, num_attention_heads=2, num_key_value_heads=1)
TOKENS = torch.randint(3, 200, (24,), generator=torch.Generator().manual_seed(0))
INT8 = {"num_bits": 8, "type": "int", "strategy": "tensor"}
STATIC = {"weights": INT8, "input_activations": INT8 | {"symmetric": False}, "targets": ["Linear"]}
LLM_COMPRESSOR = {
    "ct-w8a8": {"scheme": "W8A8", "targets": "Linear"},
    "ct-w8a8-static": {"config_groups": {"all": STATIC}},
}
MODEL_OPT = {"modelopt-fp8": mtq.FP8_DEFAULT_CFG, "modelopt-nvfp4": mtq.NVFP4_DEFAULT_CFG}


def new_model():
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **SMALL)
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(SOURCE.name)
    return AutoModelForCausalLM.from_pretrained(SOURCE.name)


def save_reference(name, model):
    with torch.no_grad():
        reference = {"input_ids": TOKENS, "logits": model(TOKENS[None]).logits[0]}
    (OWN_CHECKPOINTS / name / "reference").mkdir(exist_ok=True)
    save_file(reference, OWN_CHECKPOINTS / name / "reference/expected.safetensors")


def with_llm_compressor(name, settings):
    model, data = new_model(), Dataset.from_dict({"input_ids": [TOKENS.tolist()]})
    recipe = QuantizationModifier(ignore=["lm_head"], **settings)
    loader = torch.utils.data.DataLoader(data.with_format("torch"))
    oneshot(model=model, processor=GPT2Tokenizer(), recipe=recipe, dataset=loader, pipeline="basic")
    weights_only = copy.deepcopy(model)
    for layer in weights_only.modules():
        if hasattr(layer, "quantization_scheme"):
            layer.quantization_scheme.input_activations = None
    model.save_pretrained(OWN_CHECKPOINTS / name, save_compressed=True)
    save_reference(name, weights_only)


def with_model_opt(name, settings):
    model = mtq.quantize(new_model(), settings, lambda model: model(TOKENS[None]))
    export_hf_checkpoint(model, export_dir=OWN_CHECKPOINTS / name)
    stored, weights_only = load_file(OWN_CHECKPOINTS / name / "model.safetensors"), new_model()
    for key, weight in weights_only.state_dict().items():
        codes, scale = stored[key], stored.get(f"{key}_scale")
        if codes.dtype == torch.uint8:
            levels = {"scale": scale, "double_scale": stored[f"{key}_scale_2"]}
            packed = NVFP4QTensor(weight.shape, weight.dtype, codes)
            weight.copy_(packed.dequantize(block_sizes={-1: 16}, **levels))
        elif scale is not None:
            weight.copy_(FP8QTensor(weight.shape, weight.dtype, codes).dequantize(scale=scale))
    save_reference(name, weights_only)


if __name__ == "__main__":
    for name, settings in LLM_COMPRESSOR.items():
        with_llm_compressor(name, settings)
    for name, settings in MODEL_OPT.items():
        with_model_opt(name, settings)
