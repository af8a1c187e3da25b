"""Layers as bitsandbytes itself quantizes, saves and decodes them."""

import torch

CONFIG = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def four_bits(weight, kind="nf4", nested=True, block=64, storage=torch.uint8):
    """The values, and the tensors by suffix."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(
        weight, blocksize=block, compress_statistics=nested, quant_type=kind, quant_storage=storage
    )
    parts = {f"weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    return dequantize_4bit(codes, state), {"weight": codes, **parts}


NF4 = (CONFIG, lambda name, weight: four_bits(weight))
