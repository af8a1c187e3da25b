"""Checking a quantization config, and matching its lists of layers."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import regex
from pydantic import AfterValidator, BaseModel, ValidationError

from vllm_plugin_lowbit.formats.settings import RefusedKeyError
from vllm_plugin_lowbit.formats.stored import CheckpointError

Config = TypeVar("Config", bound=BaseModel)
Entry = TypeVar("Entry")
# Writers, transformers and vLLM nest a model's layers in these in different ways.
WRAPPERS = regex.compile(r"^((language_)?model\.)+")


def parse_config(model: type[Config], config: Mapping[str, Any], source: str) -> Config:
    try:
        return model.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        place, value = first["loc"], first["input"]
        if isinstance(refusal := first.get("ctx", {}).get("error"), RefusedKeyError):
            place, value = (*place, refusal.key), refusal.value
        key = ".".join(map(str, place))
        found = "is missing" if first["type"] == "missing" else f"is {value!r:.200}"
        reason = first["msg"].removeprefix("Value error, ")
        if not key:
            raise CheckpointError(f"In the quantization config of {source}, {reason}.") from None
        raise CheckpointError(
            f"{key} in the quantization config of {source} {found}: {reason}."
        ) from None


def is_listed(layer: str, names: list[str] | None) -> bool:
    """Whether any of `names` is a run of whole parts of the layer's name."""
    return any(f".{name}." in f".{layer}." for name in names or ())


def plain_names(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {WRAPPERS.sub("", name.strip()): entry for name, entry in entries.items()}


def entry_for(layer: str, by_plain_name: Mapping[str, Entry]) -> Entry | None:
    """The layer's own, or else that of the nearest module around it, such as all the experts."""
    name = WRAPPERS.sub("", layer)
    while name and name not in by_plain_name:
        name = name.rpartition(".")[0]
    return by_plain_name.get(name)


def matches(pattern: str, layer: str, *, anywhere: bool = False) -> bool:
    """Whether a config's regular expression matches the start of a layer's name, or any part."""
    try:
        return (regex.search if anywhere else regex.match)(pattern, layer, timeout=1) is not None
    except (regex.error, TimeoutError) as error:
        raise CheckpointError(
            f"The quantization config's pattern {pattern!r} cannot be matched: {error}."
        ) from None


def _check_group_size(size: int) -> int:
    if size != -1 and size <= 0:
        raise ValueError("a group size is positive, or -1 for one group a row")
    return size


GroupSize = Annotated[int, AfterValidator(_check_group_size)]
