"""The config of compressed-tensors, as llm-compressor writes it."""

from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from vllm_plugin_lowbit.formats.base import Format, GroupSize, Scheme, matches
from vllm_plugin_lowbit.formats.compressed_integers import CompressedIntegers
from vllm_plugin_lowbit.formats.stored import CheckpointError

PackingName = Literal["pack-quantized"]


class Weights(BaseModel):
    type: Literal["int"] = "int"
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["channel", "group"]
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal["group", "dynamic", "weight", "static"] | bool | None = None

    @model_validator(mode="after")
    def _strategy_has_its_size(self) -> Self:
        if self.strategy == "group" and self.group_size is None:
            raise ValueError("the strategy group needs a group_size")
        return self


class ConfigGroup(BaseModel):
    targets: list[str]
    weights: Weights
    format: PackingName | None = None

    def scheme(self) -> Scheme:
        weights = self.weights
        group_size = weights.group_size if weights.strategy == "group" else None
        act_order = weights.actorder in ("group", "dynamic", True)
        return CompressedIntegers(weights.num_bits, group_size or -1, weights.symmetric, act_order)


class CompressedTensors(Format):
    quant_method = "compressed-tensors"
    suffixes: ClassVar = {
        "weight_packed": 0,
        "weight_scale": 0,
        "weight_zero_point": 0,
        "weight_shape": None,
        "weight_g_idx": None,
    }

    format: Literal[PackingName, "mixed-precision"]
    config_groups: dict[str, ConfigGroup] = Field(min_length=1)
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    @field_validator("sparsity_config")
    @classmethod
    def _stored_dense(cls, config: dict[str, Any] | None) -> dict[str, Any] | None:
        if config and config.get("format") != "dense":
            raise ValueError("weights that are stored sparse are not supported")
        return config

    @field_validator("transform_config")
    @classmethod
    def _no_transforms(cls, config: dict[str, Any] | None) -> dict[str, Any] | None:
        if config:
            raise ValueError("rotations and other transforms are not supported")
        return config

    def scheme_for(self, layer: str) -> Scheme:
        if group := self._group_for(layer):
            return group.scheme()
        raise CheckpointError(
            f"{layer} is stored quantized, but none of the targets in config_groups names it. "
            "Check the quantization config in config.json."
        )

    def lists_as_skipped(self, layer: str) -> bool:
        return any(_names(target, layer) for target in self.ignore or ()) or not any(
            target == "Linear" or _names(target, layer)
            for group in self.config_groups.values()
            for target in group.targets
        )

    def _group_for(self, layer: str) -> ConfigGroup | None:
        """A layer's name outranks a pattern, and a pattern outranks a class."""
        groups = list(self.config_groups.values())
        by_target = {target: group for group in groups for target in group.targets}
        ranked = sorted(by_target, key=lambda target: (target.startswith("re:"), target))
        named = [target for target in ranked if _names(target, layer)]
        class_name = "Embedding" if "embed" in layer.rpartition(".")[2] else "Linear"
        only_group = groups[0] if len(groups) == 1 else None
        return by_target.get([*named, class_name][0], only_group)


def _names(target: str, layer: str) -> bool:
    return matches(target[3:], layer) if target.startswith("re:") else target == layer
