"""The scales that a checkpoint stores for an FP8 KV cache."""

import torch
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from vllm_plugin_lowbit.checkpoint.tensor_names import CACHE_SCALE
from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.serving.log_lines import logger


def scales_its_cache(layer: torch.nn.Module) -> bool:
    """Without a method vLLM drops the stored scales. With one it refuses e5m2, which needs none."""
    dtype = getattr(layer, "kv_cache_dtype", "auto")
    return is_quantized_kv_cache(dtype) and dtype != "fp8_e5m2"


def with_one_scale_a_layer(tensors: Tensors) -> Tensors:
    """The largest of the heads' scales clips none of them, and costs a float no precision."""
    for name, tensor in tensors:
        if _is_scale(name):
            layer, _, suffix = name.rpartition(".")
            matrix = StoredMatrix(layer, 0, 0, {suffix: tensor.float().amax()})
            if suffix.startswith(("k", "v")):  # vLLM replaces the others if they are unset.
                matrix.scalar(suffix)
            if tensor.numel() > 1:
                logger.info_once("lowbit: the KV cache uses each layer's largest scale of a head.")
                tensor = matrix.tensors[suffix]
        yield name, tensor


def naming_unused_scales(tensors: Tensors) -> Tensors:
    for name, tensor in tensors:
        if _is_scale(name):
            logger.info_once(
                "lowbit: the checkpoint's k_scale and v_scale are unused. They count only under "
                "--kv-cache-dtype fp8, and only if they were made for FP8."
            )
        yield name, tensor


def _is_scale(name: str) -> bool:
    return name.endswith("_scale") and bool(CACHE_SCALE.fullmatch(name))
