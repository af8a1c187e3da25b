"""The prompt that sentence-transformers puts in front of every text for a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import ModelConfig
from vllm.entrypoints.pooling.base.io_processor import PoolingIOProcessor
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.serving.ownership import if_ours, notes_on
from vllm_plugin_lowbit.serving.requests.pooling_limits import (
    SAYS_HOW_TO_TRUNCATE,
    render_within_limits,
)

SETTINGS = "config_sentence_transformers.json"
NAMES_ITS_PROMPT = "lowbit_names_its_prompt"


@if_ours
def render(stock: Callable, self: PoolingIOProcessor, render_params: dict[str, Any]) -> Any:
    """vLLM reads the model's prompts only for a request that names one."""
    prompt, given = notes_on(self.model_config).default_prompt, render_params.get("prompts")
    is_text = isinstance(given, dict) and "prompt" in given and "prompt_token_ids" not in given
    if prompt and given and is_text and NAMES_ITS_PROMPT not in render_params:
        render_params = render_params | {"prompts": given | {"prompt": prompt + given["prompt"]}}
    return render_within_limits(partial(stock, self), self.model_config, render_params)


def cohere_items(stock: Callable, self: PoolingIOProcessor, ctx: Any) -> Any:
    marks = {NAMES_ITS_PROMPT: True} if ctx.request.input_type else {}
    return [item | marks | {SAYS_HOW_TO_TRUNCATE: True} for item in stock(self, ctx)]


def default_prompt_of(model: ModelConfig) -> str | None:
    settings = get_hf_file_to_dict(SETTINGS, model.model, model.revision) or {}
    if (name := settings.get("default_prompt_name")) is None:
        return None
    prompts = settings.get("prompts") or {}
    if not isinstance(prompt := prompts.get(name), str):
        raise CheckpointError(
            f"default_prompt_name in {model.model}/{SETTINGS} is {name!r}, but its prompts are "
            f"{list(prompts)}. Correct it there."
        )
    if prompt and settings.get("model_type") == "CrossEncoder":
        raise _unsupported(model, "a reranker")
    if prompt and _pools_without_prompt(model):
        raise _unsupported(model, "a model whose pooling leaves out the prompt (include_prompt)")
    return prompt


def _pools_without_prompt(model: ModelConfig) -> bool:
    if model.pooler_config and model.pooler_config.seq_pooling_type == "LAST":
        return False
    modules = get_hf_file_to_dict("modules.json", model.model, model.revision) or []
    folders = (module["path"] for module in modules if module["type"].endswith(".Pooling"))
    configs = (
        get_hf_file_to_dict(f"{x}/config.json", model.model, model.revision) for x in folders
    )
    return any(config and config.get("include_prompt") is False for config in configs)


def _unsupported(model: ModelConfig, kind: str) -> CheckpointError:
    return CheckpointError(
        f"{model.model}/{SETTINGS} has a default_prompt_name, which lowbit cannot apply to {kind}. "
        "To serve the model without its prompt, set that key to null in a copy of it."
    )
