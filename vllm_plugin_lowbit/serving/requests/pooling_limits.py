"""A request for embeddings or scores whose text is too long, or that names its `dimensions`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError

from vllm_plugin_lowbit.serving.ownership import notes_on

SAYS_HOW_TO_TRUNCATE = "lowbit_says_how_to_truncate"  # As a request to Cohere's route always does.
ABOUT_LENGTH = ("input_text", "input_tokens")


def allow_full_width(model: ModelConfig) -> None:
    """vLLM takes `dimensions` only for a model that may be cut shorter, but clients send it."""
    listed = model.matryoshka_dimensions
    notes_on(model).has_one_width = not model.is_matryoshka
    if listed or not model.is_matryoshka:
        model.hf_config.matryoshka_dimensions = sorted({*(listed or ()), model.embedding_size})


def render_within_limits(render: Callable, model: ModelConfig, item: dict[str, Any]) -> Any:
    """`render` tokenizes an item, which is one text or pair of a request."""
    _check_dimensions(model, getattr(item["params"], "dimensions", None))
    tokenizing = item["tok_params"]
    leaves_it_open = tokenizing.truncate_prompt_tokens is None and SAYS_HOW_TO_TRUNCATE not in item
    if leaves_it_open and notes_on(model).truncates_texts:
        item = item | {"tok_params": replace(tokenizing, truncate_prompt_tokens=-1)}
    try:
        return render(item)
    except VLLMValidationError as error:
        if not leaves_it_open or error.parameter not in ABOUT_LENGTH:
            raise
        raise VLLMValidationError(
            f"A text is longer than the {tokenizing.max_total_tokens} tokens that this model "
            'takes. To use only its start, send "truncate_prompt_tokens": -1. To cut every text '
            """so, start with --additional-config '{"lowbit": {"long_texts": "truncate"}}'.""",
            parameter=error.parameter,
        ) from None


def _check_dimensions(model: ModelConfig, asked: int | None) -> None:
    if asked is not None and notes_on(model).has_one_width and asked != model.embedding_size:
        raise VLLMValidationError(
            f"dimensions is {asked}, but this model's vectors have {model.embedding_size} numbers. "
            "If it was trained so that their first ones serve alone (Matryoshka), start with "
            """--hf-overrides '{"is_matryoshka": true}'.""",
            parameter="dimensions",
        )
