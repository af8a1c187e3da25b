"""Checking a quantization config, and matching its lists of layers."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import regex
from pydantic import AfterValidator, BaseModel, ValidationError

from vllm_plugin_lowbit.formats.stored import CheckpointError

Config = TypeVar("Config", bound=BaseModel)


def parse_config(model: type[Config], config: Mapping[str, Any], source: str) -> Config:
    try:
        return model.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        found = "is missing" if first["type"] == "missing" else f"is {first['input']!r:.200}"
        reason = first["msg"].removeprefix("Value error, ")
        raise CheckpointError(
            f"{key} in the quantization config of {source} {found}: {reason}."
        ) from None


def is_listed(layer: str, names: list[str] | None) -> bool:
    """Whether any of `names` is a run of whole parts of the layer's name."""
    return any(f".{name}." in f".{layer}." for name in names or ())


def matches(pattern: str, layer: str) -> bool:
    """Whether a config's regular expression matches the start of a layer's name."""
    try:
        return regex.match(pattern, layer, timeout=1) is not None
    except (regex.error, TimeoutError) as error:
        raise CheckpointError(
            f"The quantization config's pattern {pattern!r} cannot be matched: {error}."
        ) from None


def _check_group_size(size: int) -> int:
    if size != -1 and size <= 0:
        raise ValueError("a group size is positive, or -1 for one group a row")
    return size


GroupSize = Annotated[int, AfterValidator(_check_group_size)]
