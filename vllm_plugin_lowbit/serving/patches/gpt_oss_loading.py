"""Replaces gpt-oss's `load_weights` with the loading that vLLM's other models have.

Its own cuts and copies the experts itself, and skips any tensor that it does not know. Registering
another class would also change runs without lowbit. This can go when it calls the weight loaders.
"""

from functools import partial

import torch

from vllm_plugin_lowbit.serving.models import gpt_oss


def replace_gpt_oss_loading(model: torch.nn.Module) -> None:
    if type(model).__name__ == "GptOssForCausalLM":
        gpt_oss.check_fixed_settings(vars(model)["config"])
        vars(model.model)["load_weights"] = None
        vars(model)["load_weights"] = partial(gpt_oss.load_weights, model)
