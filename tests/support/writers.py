"""Writes quantized tensors as the real quantizers do, sharing no code with the readers."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass
class Rounded:
    bits: int
    codes: torch.Tensor  # [rows, columns]
    scales: torch.Tensor  # [rows, groups]
    zeros: torch.Tensor  # [rows, groups]
    groups: torch.Tensor  # [columns]

    @property
    def values(self):
        return (self.codes - self.zeros[:, self.groups]) * self.scales.float()[:, self.groups]


def rounded(weight, bits=4, group=32, symmetric=False, shuffled=False, dtype=torch.float16):
    columns = weight.shape[1]
    groups = torch.arange(columns) // (columns if group == -1 else group)
    groups = groups[torch.randperm(columns)] if shuffled else groups
    members = [weight[:, groups == index] for index in range(groups.max() + 1)]
    peaks = torch.stack([part.abs().amax(1) for part in members], 1)
    scales = (peaks / (1 << bits - 1)).clamp(min=1e-4).to(dtype)
    zeros = torch.full(scales.shape, 1 << bits - 1)
    zeros = zeros if symmetric else zeros + torch.randint(-1, 2, scales.shape)
    codes = (weight / scales.float()[:, groups]).round().long() + zeros[:, groups]
    return Rounded(bits, codes.clamp(0, (1 << bits) - 1), scales, zeros, groups)


def to_words(fields, bits):
    """Each row as one stream of bits, lowest first, cut into int32 words."""
    stream = np.unpackbits(
        fields.byte().contiguous().numpy()[..., None], axis=2, count=bits, bitorder="little"
    )
    stream = stream.reshape(len(fields), -1)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").copy().view(np.int32))


def awq(weight, zero_point=True):
    def interleaved(fields):
        return to_words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    tensors = {"qweight": interleaved(weight.codes), "scales": weight.scales.T}
    return tensors | ({"qzeros": interleaved(weight.zeros)} if zero_point else {})


def gptq(weight, version=1):
    zeros = (weight.zeros - int(version == 1)) % (1 << weight.bits)
    return {
        "qweight": to_words(weight.codes, weight.bits).T,
        "qzeros": to_words(zeros.T, weight.bits),
        "scales": weight.scales.T,
        "g_idx": weight.groups.int(),
    }


def compressed(weight, symmetric=True, act_order=False):
    tensors = {
        "weight_packed": to_words(weight.codes, weight.bits),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.codes.shape),
    }
    if not symmetric:
        tensors["weight_zero_point"] = to_words(weight.zeros.T, weight.bits).T
    return tensors | ({"weight_g_idx": weight.groups.int()} if act_order else {})


def fp8(weight, block=(128, 128), dtype=torch.float8_e4m3fn):
    """The values, and the tensors, with a different scale for each block."""
    rows, columns = (
        torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True)
    )
    scales = (torch.rand(rows[-1] + 1, columns[-1] + 1) + 0.5) * weight.abs().max() / 100
    spread = scales[rows][:, columns]
    codes = (weight / spread).to(dtype)
    return codes.float() * spread, {"weight": codes, "weight_scale_inv": scales}


def fp8_config(block=(128, 128), **extra):
    return {"quant_method": "fp8", "weight_block_size": block and list(block), **extra}


def awq_config(group=32, **extra):
    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", **extra}


def gptq_config(bits=4, group=32, **extra):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False, **extra}


def config_group(bits=4, group=32, targets=("Linear",), **extra):
    size = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    return {"targets": list(targets), "weights": {"num_bits": bits, "type": "int", **size, **extra}}


def compressed_config(*groups, **extra):
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        **extra,
    }
