"""What quantization configs have in common: lists of layers, and a group size."""

from collections.abc import Mapping
from typing import Annotated, TypeVar

import regex
from pydantic import AfterValidator

from vllm_plugin_lowbit.formats.stored import CheckpointError

Entry = TypeVar("Entry")
# Writers, transformers and vLLM nest a model's layers in these in different ways.
WRAPPERS = regex.compile(r"^((language_)?model\.)+")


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
