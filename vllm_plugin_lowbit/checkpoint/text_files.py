"""Checks the small files that transformers and vLLM read for themselves.

Where one cannot be parsed, they either pass over it or fail without naming it.
"""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, ValidationError

from vllm_plugin_lowbit.checkpoint.files import check_not_a_pointer, read_json
from vllm_plugin_lowbit.formats.stored import CheckpointError

GENERATION = "generation_config.json"
MODEL_FILES = (
    "config.json",
    GENERATION,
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


def check_text_files(folder: Path, names: tuple[str, ...]) -> None:
    for file in (folder / name for name in names):
        if not file.exists():
            continue
        _check_encoding(file)
        if file.suffix == ".json":
            content = read_json(file)
            if file.name == GENERATION:
                _check_generation(file, content)


def _check_encoding(file: Path) -> None:
    check_not_a_pointer(file)
    fix = "Save it as UTF-8 without a byte-order mark."
    try:
        text = file.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{file} is not UTF-8 text ({error}). {fix}") from None
    if text.startswith(BYTE_ORDER_MARK):
        raise CheckpointError(f"{file} begins with a byte-order mark (BOM). {fix}")


def _check_generation(file: Path, content: dict) -> None:
    try:
        _Generation.model_validate(content)
    except ValidationError as error:
        last = error.errors()[-1]
        key = str(last["loc"][0])
        raise CheckpointError(
            f"{key} in {file} is {content[key]!r:.100}: {last['msg']}. Correct it there."
        ) from None
