"""The patches that a model gets once it is built, and before it loads."""

from functools import partial

import torch
from vllm.config import ModelConfig

from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings
from vllm_plugin_lowbit.serving.loading.stored_files import stored_sizes
from vllm_plugin_lowbit.serving.patches import layer_methods
from vllm_plugin_lowbit.serving.patches.attention_temperature import tabulate_temperature
from vllm_plugin_lowbit.serving.patches.gpt_oss_loading import replace_gpt_oss_loading
from vllm_plugin_lowbit.serving.patches.suppressed_tokens import suppress_tokens
from vllm_plugin_lowbit.serving.patching import install


def patch_model(model: torch.nn.Module, config: ModelConfig, settings: LoadSettings) -> None:
    layer_methods.forget_absent_heads(model)
    suppress_tokens(model, config.hf_config)
    may_equal_head = config.word_embeddings_untied_by_checkpoint
    with_embeddings = may_equal_head or settings.format.packs_embeddings
    layer_methods.adopt_heads(model, settings, with_embeddings, config.runner_type == "pooling")
    if not settings.is_dummy:
        layer_methods.adopt_routers(model, settings, partial(stored_sizes, config))
    if settings.is_gpu:
        install("head_dtype", *["draft_sharing"] * bool(settings.engine.speculative_config))
    else:
        layer_methods.adopt_towers(model, settings)
        layer_methods.adopt_latent_heads(model, settings)
        tabulate_temperature(model, config.max_model_len)
    replace_gpt_oss_loading(model)
