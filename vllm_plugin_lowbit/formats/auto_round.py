"""Intel's AutoRound: integers in one of three packings, with settings for each layer."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

import regex
from pydantic import Field, model_validator

from vllm_plugin_lowbit.formats.awq import AwqScheme
from vllm_plugin_lowbit.formats.base import Format, Scheme
from vllm_plugin_lowbit.formats.gptq import Gptq, GptqScheme, ZeroEncoding
from vllm_plugin_lowbit.formats.settings import (
    AUTO_ROUND_NOTES,
    ROTATIONS,
    TWO_LEVELS,
    GroupSize,
    Settings,
    entry_for,
    is_listed,
    matches,
    plain_names,
)
from vllm_plugin_lowbit.formats.stored import CheckpointError

Bits = Annotated[int, Field(ge=2, le=8)]
PATTERN_SIGNS = regex.compile(r"[*+?^$|\\(\[{]")
# The words of `packing_format`, between colons. Those that name a kernel say nothing of the layout.
GPTQ_WORDS = {"auto_gptq", "gptq", "auto"}
AWQ_WORDS = {"auto_awq", "awq"}
OTHER_WORDS = {"auto_round", "gptqmodel", "exllamav2", "triton", "tritonv2", "gemm", "torch"}


class LayerSettings(Settings):
    harmless = AUTO_ROUND_NOTES
    refused: ClassVar = ROTATIONS | TWO_LEVELS

    bits: Bits | Literal[16, 32] | None = None
    group_size: int | None = None
    sym: bool | None = None
    data_type: str | None = None

    @property
    def keeps_floats(self) -> bool:
        return (self.bits or 0) > 8


class AutoRound(Format):
    quant_method = "auto-round"
    aliases = ("auto_round", "intel/auto-round")
    suffixes: ClassVar = Gptq.suffixes
    harmless = AUTO_ROUND_NOTES
    refused: ClassVar = TWO_LEVELS

    bits: Bits
    group_size: GroupSize = 128
    sym: bool = True
    data_type: str = "int"
    packing_format: str | None = None
    backend: str = "auto"  # Older releases name the packing here.
    block_name_to_quantize: str | list[str] | list[list[str]] | None = None
    extra_config: dict[str, LayerSettings] | None = None

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        rules = (self.extra_config or {}).items()
        types = {name: rule.data_type for name, rule in rules if not rule.keeps_floats}
        for name, type_ in {"the model": self.data_type, **types}.items():
            if type_ and not type_.startswith("int"):
                raise ValueError(
                    f"the data_type of {name} is {type_!r}, but lowbit reads only AutoRound's "
                    "integers. Export the model in the format llm_compressor instead"
                )
        if not self._packing <= GPTQ_WORDS | AWQ_WORDS | OTHER_WORDS:
            raise ValueError(
                f"packing_format is {self.packing_format or self.backend!r}, but lowbit reads "
                "auto_round, auto_round:auto_gptq and auto_round:auto_awq"
            )
        return self

    @property
    def _packing(self) -> set[str]:
        return set((self.packing_format or self.backend).split(":"))

    def scheme_for(self, layer: str) -> Scheme:
        # A pattern such as .*mlp\.gate.* also matches layers that were quantized after all.
        own = next((rule for rule in self._rules(layer) if not rule.keeps_floats), LayerSettings())
        bits, symmetric = own.bits or self.bits, self.sym if own.sym is None else own.sym
        group = self.group_size if own.group_size is None else own.group_size
        if group <= 0 and group != -1:
            raise CheckpointError(
                f"extra_config gives {layer} the group_size {group}, but a group size is positive, "
                "or -1 for one group a row. Check the quantization config."
            )
        if self._packing & AWQ_WORDS:
            return AwqScheme(bits, group, symmetric)
        encoding: ZeroEncoding = "field minus one" if self._packing & GPTQ_WORDS else "exact"
        return GptqScheme(bits, group, symmetric, False, encoding)

    def lists_as_skipped(self, layer: str) -> bool:
        if rules := self._rules(layer):
            return rules[0].keeps_floats
        blocks = self.block_name_to_quantize
        if not isinstance(blocks, str):
            return False
        return not is_listed(layer, list(plain_names(dict.fromkeys(blocks.split(",")))))

    def _rules(self, layer: str) -> list[LayerSettings]:
        """A layer's name outranks a pattern, which may match anywhere in it."""
        named = entry_for(layer, self._by_name)
        found = [rule for pattern, rule in self._patterns if matches(pattern, layer, anywhere=True)]
        return [named, *found] if named else found

    @cached_property
    def _by_name(self) -> dict[str, LayerSettings]:
        return plain_names(self.extra_config or {})

    @cached_property
    def _patterns(self) -> list[tuple[str, LayerSettings]]:
        """Whole names are left out, since a mixture of experts may list tens of thousands."""
        return [
            (key, rule)
            for key, rule in (self.extra_config or {}).items()
            if PATTERN_SIGNS.search(key) or not any(map(str.isdigit, key.split(".")))
        ]
