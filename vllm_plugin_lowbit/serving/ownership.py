"""Whether lowbit runs a model. One process may hold engines of both kinds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.options import Options


def is_our_platform() -> bool:
    return getattr(type(current_platform), "runs_only_lowbit", False)


def will_be_ours(quantization: str | None) -> bool:
    """Before there is a config: if the user asks for lowbit, or nothing else could run here."""
    return quantization == NAME or is_our_platform()


def is_ours(model: ModelConfig | None) -> bool:
    return model is not None and model.quantization == NAME


def has_our_scheduler(config: VllmConfig) -> bool:
    return str(config.scheduler_config.scheduler_cls).startswith("vllm_plugin_lowbit.")


def runs_ours(part: Any) -> bool:
    """For any part of vLLM that holds its model's config, or its engine's."""
    return is_ours(getattr(part, "model_config", None) or part.vllm_config.model_config)


def if_ours(replacement: Callable) -> Callable:
    """For a patch of a method. vLLM's own method runs where `self` serves another's model."""

    @functools.wraps(replacement)
    def choose(stock: Callable, self: Any, *args: Any, **kwargs: Any) -> Any:
        if runs_ours(self):
            return replacement(stock, self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    return choose


@dataclass
class ModelNotes:
    """What the front end has found out about a model."""

    default_prompt: str | None = None
    truncates_texts: bool = False  # Though a request for embeddings or scores does not ask for it.
    has_one_width: bool = False  # Whether its embeddings may not be cut shorter.
    dialect: Any = None  # As `chat/dialect.py` learns it.
    obstacle_to_tools: str | None = None
    has_named_tool_parser: bool = False
    text_fields: tuple[str, ...] = ()  # Those of a past turn that its template takes only as text.
    takes_tags: bool = True  # Whether its grammars' backend knows xgrammar's structural tags.
    chose_reasoning: bool = False  # Whether lowbit chose that parser, and not the user.


def notes_on(model: ModelConfig) -> ModelNotes:
    """They stay on its config, which is all that the parts of a server share."""
    return vars(model).setdefault("lowbit_notes", ModelNotes())


def options_in(additional_config: object, defaults: Options | None = None) -> Options:
    """With what the user has written for lowbit in vLLM's setting, which need not be a dict."""
    given = additional_config.get(NAME, {}) if isinstance(additional_config, dict) else {}
    return (defaults or Options()).updated(given)
