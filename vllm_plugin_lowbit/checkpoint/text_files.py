"""Reads a model's small files, and checks those that transformers and vLLM read for themselves.

Where one cannot be parsed, they either pass over it or fail without naming it.
"""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, ValidationError

from vllm_plugin_lowbit.checkpoint.weight_files import check_not_a_pointer
from vllm_plugin_lowbit.formats.stored import CheckpointError

GENERATION = "generation_config.json"
MODEL_FILES = (
    "config.json",
    GENERATION,
    "config_sentence_transformers.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "chat_template.json",
    "chat_template.jinja",
)
BYTE_ORDER_MARK = "\ufeff"


class _AnyObject(BaseModel):
    """It takes no key, so a tokenizer's megabytes are checked without being built in Python."""


class _Generation(BaseModel):
    """The keys that the engine uses. A token in quotes would never end an answer."""

    model_config = ConfigDict(strict=True)

    eos_token_id: list[int] | int | None = None
    temperature: NonNegativeFloat | None = None
    top_p: NonNegativeFloat | None = None
    min_p: NonNegativeFloat | None = None
    top_k: float | None = None
    repetition_penalty: NonNegativeFloat | None = None
    max_new_tokens: NonNegativeInt | None = None


def read_json(file: Path) -> dict[str, Any]:
    check_not_a_pointer(file)
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"{file} is not valid JSON ({error}). Correct it there. JSON allows no comments, and "
            "no comma before a closing bracket."
        ) from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} is not a JSON object, but {content!r:.60}. Correct it.")
    return content


def check_text_files(folder: Path, names: tuple[str, ...]) -> None:
    for file in filter(Path.exists, (folder / name for name in names)):
        text = _read_text(file)
        if file.name == GENERATION:
            _check_generation(file)
        elif file.suffix == ".json":
            try:
                _AnyObject.model_validate_json(text)
            except ValidationError:
                read_json(file)  # Python's own parser has the last word, and says why.


def _read_text(file: Path) -> str:
    check_not_a_pointer(file)
    fix = "Save it as UTF-8 without a byte-order mark."
    try:
        text = file.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{file} is not UTF-8 text ({error}). {fix}") from None
    if text.startswith(BYTE_ORDER_MARK):
        raise CheckpointError(f"{file} begins with a byte-order mark (BOM). {fix}")
    return text


def _check_generation(file: Path) -> None:
    content = read_json(file)
    try:
        _Generation.model_validate(content)
    except ValidationError as error:
        last = error.errors()[-1]
        key = str(last["loc"][0])
        raise CheckpointError(
            f"{key} in {file} is {content[key]!r:.100}: {last['msg']}. Correct it there."
        ) from None
