"""Writes the ModelOpt checkpoints here with nvidia-modelopt 0.49.

    python -m tests.checkpoints.with_model_opt

A reference is the original model with the tool's own decoding of the stored weights.
"""

import copy

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

from tests.checkpoints.sources import TOKENS, new_model, save_reference
from tests.support.references import CHECKPOINTS

BLOCKS = {-1: 32, -2: 32}
MIXED = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
MIXED["quant_cfg"] += [
    {"quantizer_name": "*self_attn*weight_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
    {"quantizer_name": "*self_attn*input_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
    {
        "quantizer_name": "*down_proj.weight_quantizer",
        "cfg": {"num_bits": (4, 3), "block_sizes": BLOCKS},
    },
    {"quantizer_name": "*down_proj.input_quantizer", "enable": False},
    {"quantizer_name": "*1.self_attn.o_proj*", "enable": False},
]
MODELS = {
    "modelopt-fp8": mtq.FP8_DEFAULT_CFG,
    "modelopt-nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "modelopt-mixed-blocks": MIXED,
}


def write(name, settings):
    model = mtq.quantize(new_model(), settings, lambda model: model(TOKENS[None]))
    export_hf_checkpoint(model, export_dir=CHECKPOINTS / name)
    (CHECKPOINTS / name / "generation_config.json").unlink(missing_ok=True)
    stored, weights_only = load_file(CHECKPOINTS / name / "model.safetensors"), new_model()
    for key, weight in weights_only.state_dict().items():
        codes, scale = stored[key], stored.get(f"{key}_scale")
        if codes.dtype == torch.uint8:
            levels = {"scale": scale, "double_scale": stored[f"{key}_scale_2"]}
            packed = NVFP4QTensor(weight.shape, weight.dtype, codes)
            weight.copy_(packed.dequantize(block_sizes={-1: 16}, **levels))
        elif scale is not None:
            packed = FP8QTensor(weight.shape, weight.dtype, codes)
            blocks = BLOCKS if scale.dim() > 1 else None
            weight.copy_(packed.dequantize(scale=scale.squeeze(), block_sizes=blocks))
    save_reference(name, weights_only)


if __name__ == "__main__":
    for name, settings in MODELS.items():
        write(name, settings)
