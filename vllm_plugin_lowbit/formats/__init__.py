"""One reader for each checkpoint format: a config and named tensors in, `QuantizedWeight` out."""

import json
from collections.abc import Mapping
from typing import Any

from vllm_plugin_lowbit.formats.auto_round import AutoRound
from vllm_plugin_lowbit.formats.awq import Awq
from vllm_plugin_lowbit.formats.base import Format, Unquantized
from vllm_plugin_lowbit.formats.bitsandbytes import BitsAndBytes
from vllm_plugin_lowbit.formats.compressed_tensors import CompressedTensors
from vllm_plugin_lowbit.formats.fp8 import Fp8
from vllm_plugin_lowbit.formats.gguf.format import Gguf
from vllm_plugin_lowbit.formats.gpt_oss import Mxfp4
from vllm_plugin_lowbit.formats.gptq import Gptq
from vllm_plugin_lowbit.formats.mlx import Mlx
from vllm_plugin_lowbit.formats.modelopt import ModelOpt
from vllm_plugin_lowbit.formats.stored import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.options import Options, Weights

__all__ = ["CheckpointError", "Format", "StoredMatrix", "Unquantized", "format_from_config"]

READERS = (Awq, Gptq, AutoRound, BitsAndBytes, CompressedTensors, Fp8, Mlx, ModelOpt, Mxfp4, Gguf)
FORMATS: dict[str, type[Format]] = {format_.quant_method: format_ for format_ in READERS}
ALIASES = {alias: name for name, format_ in FORMATS.items() for alias in format_.aliases}


def advice_on_serving(format_: Format, weights: Weights) -> str | None:
    """How to make the engine use these very weights, where its default gives others."""
    default = Options().weights if isinstance(format_, Unquantized) else "keep"
    if weights == default or not format_.stores_floats:
        return None
    option = json.dumps({"lowbit": {"weights": weights}})
    return (
        f"The engine's default for this model is {default}, not {weights}. To serve these very "
        f"weights, add: --additional-config '{option}'"
    )


def format_from_config(config: Mapping[str, Any], source: str = "config.json") -> Format:
    """The reader for a `quantization_config`. Errors name `source` as its file."""
    method = str(config.get("quant_method") or _implied_method(config)).lower()
    method = ALIASES.get(method, method)
    if method not in FORMATS:
        raise CheckpointError(
            f"quant_method in {source} is {config.get('quant_method')!r}, but lowbit reads "
            f"{', '.join(FORMATS)}. Use a checkpoint in one of those formats."
        )
    return FORMATS[method].parse(config, source)


def _implied_method(config: Mapping[str, Any]) -> str | None:
    """MLX names no method, and nor do older releases of the others."""
    if "quant_algo" in ModelOpt.flattened(config):
        return ModelOpt.quant_method
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return BitsAndBytes.quant_method
    is_gptq = {"desc_act", "sym"} & config.keys()
    if {"bits", "group_size"} <= config.keys():
        return Gptq.quant_method if is_gptq else Mlx.quant_method
    return None
