"""Undoes what MLX's own model code does to a checkpoint's names and tensors."""

import re
from collections import defaultdict

import torch

from vllm_plugin_lowbit.formats.base import Format, HfConfig, Tensors
from vllm_plugin_lowbit.formats.rounding import is_router
from vllm_plugin_lowbit.formats.stored import StoredMatrix

STACKED = re.compile(r"(.+?)\.(?:switch_mlp|experts(?:\.switch_glu)?)\.(gate|up|down)_proj\.(\w+)")
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}
NUMBERING_FAMILIES = ("mixtral", "minimax_m2", "phimoe")
LATENT_HALVES = ("embed_q", "unembed_out")  # Of kv_b_proj: each head's keys, turned, and values.
# Qwen's norms multiply by one plus their weight, and MLX stores that sum.
SHIFTED_NORM = re.compile(r"(layernorm|\.[qk]_norm|model\.norm)\.weight$")
SHIFTING_FAMILIES = ("qwen3_5", "qwen3_next")
LANGUAGE_MODEL = {"language_model.model.": "model.language_model.", "language_model.": ""}
QWEN = LANGUAGE_MODEL | {"vision_tower.": "model.visual."}
PREFIXES = dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"), QWEN)
PREFIXES["gemma4"] = LANGUAGE_MODEL


def as_in_transformers(tensors: Tensors, model_config: HfConfig, format_: Format) -> Tensors:
    family, text = model_config.model_type, model_config.get_text_config()
    tensors = ((_renamed(name, family), tensor) for name, tensor in tensors)
    tensors = _with_latent_halves_joined(_with_small_layers_decoded(tensors, text, format_))
    for name, tensor in tensors:
        if stacked := STACKED.fullmatch(name):
            block, role, suffix = stacked.groups()
            projection = NUMBERED[role] if family in NUMBERING_FAMILIES else f"{role}_proj"
            for expert, part in enumerate(tensor):
                yield f"{block}.experts.{expert}.{projection}.{suffix}", part
        else:
            yield name, _restored(name, tensor, family)


def _renamed(name: str, family: str) -> str:
    for old, new in PREFIXES.get(re.sub("_(moe|text|unified).*", "", family), {}).items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _restored(name: str, tensor: torch.Tensor, family: str) -> torch.Tensor:
    if hasattr(tensor, "was_restored"):
        return tensor
    if name.endswith(".weight") and tensor.dim() > 2:  # A convolution, with its channels last.
        restored = tensor.movedim(-1, 1)
    elif family.startswith(SHIFTING_FAMILIES) and SHIFTED_NORM.search(name):
        restored = tensor.float() - 1
    else:
        return tensor
    vars(restored)["was_restored"] = True
    return restored


def _with_small_layers_decoded(tensors: Tensors, text: HfConfig, format_: Format) -> Tensors:
    """Those that models multiply by as floats, whatever the format."""
    waiting: dict[str, StoredMatrix] = {}
    for name, tensor in tensors:
        layer, _, suffix = name.rpartition(".")
        is_packed = suffix in format_.suffixes or tensor.dtype == torch.uint32
        if not (is_packed and (columns := _columns_if_small(layer, text))):
            yield name, tensor
            continue
        rows = tensor.flatten(0, -2)
        matrix = waiting.setdefault(layer, StoredMatrix(layer, len(rows), columns))
        matrix.tensors[suffix] = rows
        if format_.is_complete(matrix):
            values = format_.read(waiting.pop(layer)).dequantize()
            yield f"{layer}.weight", values.view(*tensor.shape[:-1], columns)
    for matrix in waiting.values():
        format_.read(matrix)  # Names what is missing.


def _columns_if_small(layer: str, text: HfConfig) -> int | None:
    if is_router(layer):
        return text.hidden_size
    sizes = dict(zip(LATENT_HALVES, ("qk_nope_head_dim", "kv_lora_rank"), strict=True))
    return getattr(text, sizes.get(layer.rpartition(".")[2], ""), None)


def _with_latent_halves_joined(tensors: Tensors) -> Tensors:
    waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        attention, _, half = name.removesuffix(".weight").rpartition(".")
        if half not in LATENT_HALVES:
            yield name, tensor
            continue
        waiting[attention][half] = tensor
        if len(waiting[attention]) == len(LATENT_HALVES):
            halves = waiting.pop(attention)
            keys, values = (halves[each] for each in LATENT_HALVES)
            yield f"{attention}.kv_b_proj.weight", torch.cat([keys.mT, values], 1).flatten(0, 1)
