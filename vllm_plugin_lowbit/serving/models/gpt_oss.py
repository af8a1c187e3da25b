"""gpt-oss: the settings that vLLM has built in, and its tensors under the usual names."""

import math
from collections.abc import Iterable

import torch
from transformers import PreTrainedConfig
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_plugin_lowbit.formats.gpt_oss import split_experts
from vllm_plugin_lowbit.kernels.nonlinearities import SWIGLU_LIMIT, SWIGLU_SLOPE

MAPPER = WeightsMapper(
    orig_to_new_substr={".self_attn.": ".attn.", ".embed_tokens.": ".embedding."},
    orig_to_new_stacked={f".{part}_proj.": (".qkv_proj.", part) for part in "qkv"},
)
# vLLM's model has these built in, whatever the config says.
FIXED = {"swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_SLOPE, "rms_norm_eps": 1e-5}


def check_fixed_settings(config: PreTrainedConfig) -> None:
    for key, value in FIXED.items():
        if not math.isclose(found := getattr(config, key, value), value, rel_tol=1e-6):
            raise NotImplementedError(f"{key} is {found}, but vLLM runs gpt-oss only with {value}.")


def load_weights(model: torch.nn.Module, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
    parts = (part for stored in weights for part in split_experts(*stored))
    return AutoWeightsLoader(model).load_weights(parts, mapper=MAPPER)
