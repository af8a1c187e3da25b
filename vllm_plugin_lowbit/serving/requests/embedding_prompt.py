"""The prompt that sentence-transformers puts in front of every text for a model."""

from vllm.config import ModelConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_plugin_lowbit.formats import CheckpointError

SETTINGS = "config_sentence_transformers.json"
DEFAULT_PROMPT = "lowbit_default_prompt"  # It is left on the model's config under this name.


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
