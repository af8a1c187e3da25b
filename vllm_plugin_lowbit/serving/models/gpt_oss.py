"""gpt-oss: the settings that vLLM has built in, and its tensors under the usual names."""

import math
from functools import partial
from itertools import groupby

import torch
from transformers import PreTrainedConfig
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.formats.gpt_oss import split_experts
from vllm_plugin_lowbit.kernels.nonlinearities import SWIGLU_LIMIT, SWIGLU_SLOPE

INNER = "model."
MAPPER = WeightsMapper(
    orig_to_new_substr={".self_attn.": ".attn.", ".embed_tokens.": ".embedding."},
    orig_to_new_stacked={f".{part}_proj.": (".qkv_proj.", part) for part in "qkv"},
)
# vLLM's model has these built in, whatever the config says.
FIXED = {"swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_SLOPE, "rms_norm_eps": 1e-5}


def check_fixed_settings(config: PreTrainedConfig) -> None:
    if config.model_type != "gpt_oss":
        return
    for key, value in FIXED.items():
        if not math.isclose(found := getattr(config, key, value), value, rel_tol=1e-6):
            raise NotImplementedError(f"{key} is {found}, but vLLM runs gpt-oss only with {value}.")


def replace_loading(model: torch.nn.Module, config: PreTrainedConfig) -> None:
    """Its own cuts and copies the experts itself, and skips any tensor that it does not know."""
    if type(model).__name__ == "GptOssForCausalLM":
        check_fixed_settings(config)
        vars(model)["load_weights"] = partial(_load_weights, model)


def _load_weights(model: torch.nn.Module, weights: Tensors) -> set[str]:
    """The inner model is loaded as a whole of its own, or vLLM would call its `load_weights`."""
    parts = (part for stored in weights for part in split_experts(*stored))
    loaded = set()
    for is_inner, run in groupby(parts, lambda part: part[0].startswith(INNER)):
        prefix = INNER if is_inner else ""
        loader = AutoWeightsLoader(model.get_submodule(prefix.rstrip(".")))
        renamed = ((name.removeprefix(prefix), tensor) for name, tensor in MAPPER.apply(run))
        loaded |= {prefix + name for name in loader.load_weights(renamed)}
    return loaded
