"""The config of compressed-tensors, as llm-compressor writes it."""

from typing import Any, ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from vllm_plugin_lowbit.formats.base import Format, Scheme
from vllm_plugin_lowbit.formats.compressed_integers import CompressedIntegers, UnpackedIntegers
from vllm_plugin_lowbit.formats.fp4 import Fp4Scheme
from vllm_plugin_lowbit.formats.fp8 import Fp8Scheme
from vllm_plugin_lowbit.formats.rounding import with_own_groups
from vllm_plugin_lowbit.formats.settings import AUTO_ROUND_NOTES, GroupSize, Settings, matches
from vllm_plugin_lowbit.formats.stored import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight

PackingName = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "dense",
]
STRATEGIES = {
    ("int", 4): ("channel", "group"),
    ("int", 8): ("tensor", "channel", "group"),
    ("float", 4): ("group", "tensor_group"),
    ("float", 8): ("tensor", "channel", "group", "block"),
}


class Rounding(Settings, extra="allow"):
    """How activations were to be rounded. lowbit chooses that itself, but an export keeps it."""

    harmless = """
        actorder block_structure group_size observer observer_kwargs scale_dtype strategy zp_dtype
    """

    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    dynamic: bool | Literal["local"] = False


class Weights(Settings):
    harmless = "observer observer_kwargs scale_dtype zp_dtype"  # The tensors have their dtypes.
    refused: ClassVar = {"dynamic": "scales of weights that are computed as the model runs"}

    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: str
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal["group", "dynamic", "weight", "static"] | bool | None = None

    @property
    def has_act_order(self) -> bool:
        return self.actorder in ("group", "dynamic", True)

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.strategy not in (choices := STRATEGIES[self.type, self.num_bits]):
            raise ValueError(f"the strategy of {self.type}{self.num_bits} is one of {choices}")
        if "group" in self.strategy and (self.group_size or 0) <= 0:
            raise ValueError(f"the strategy {self.strategy} needs a positive group_size")
        if self.strategy == "block" and self.block_structure is None:
            raise ValueError("the strategy block needs a block_structure")
        if self.type == "float" and (self.has_act_order or not self.symmetric):
            raise ValueError("float weights can have neither zero points nor actorder group")
        return self


class Sparsity(Settings):
    """Zeros among weights that are stored in full are weights like any other."""

    harmless = "global_sparsity ignore registry_requires_subclass sparsity_structure targets"

    format: Literal["dense"] = "dense"


class ConfigGroup(Settings):
    targets: list[str]
    weights: Weights | None = None
    input_activations: Rounding | None = None
    output_activations: Rounding | None = None
    format: PackingName | None = None

    def scheme(self, weights: Weights, packing: str) -> Scheme:
        group = weights.group_size if weights.group_size and "group" in weights.strategy else -1
        if weights.type == "int":
            is_packed = (self.format or packing) not in ("int-quantized", "naive-quantized")
            is_per_tensor = weights.strategy == "tensor"
            return (CompressedIntegers if is_packed else UnpackedIntegers)(
                weights.num_bits, group, weights.symmetric, weights.has_act_order, is_per_tensor
            )
        if weights.num_bits == 4:
            return Fp4Scheme(group, has_global_scale=weights.strategy == "tensor_group")
        blocks: dict[str, Any] = {"block": weights.block_structure, "group": (1, group)}
        is_static = self.input_activations is not None and not self.input_activations.dynamic
        return Fp8Scheme(blocks.get(weights.strategy, weights.strategy), is_static)


class CompressedTensors(Format):
    quant_method = "compressed-tensors"
    aliases = ("compressed_tensors",)
    suffixes: ClassVar = {
        "weight_packed": 0,
        "weight_scale": 0,
        "weight_zero_point": 0,
        "weight_shape": None,
        "weight_g_idx": None,
        "weight_global_scale": None,
        "input_scale": None,
        "input_zero_point": None,
        "input_global_scale": None,
    }
    # vLLM adds the numbers of heads.
    harmless = f"""
        global_compression_ratio quantization_status version total_num_heads total_num_kv_heads
        dequantize {AUTO_ROUND_NOTES}
    """
    refused: ClassVar = {"moe_sparsity_config": "a different number of experts in each layer"}

    format: Literal[PackingName, "mixed-precision"] = "dense"
    config_groups: dict[str, ConfigGroup] = {}  # noqa: RUF012 (pydantic copies it)
    kv_cache_scheme: Rounding | None = None
    ignore: list[str] | None = None
    sparsity_config: Sparsity | None = None

    @model_validator(mode="after")
    def _is_compressed(self) -> Self:
        if any((group.format or self.format) == "dense" for group in self._weight_groups):
            raise ValueError(
                "format is 'dense' for weights that are to be quantized, so they were saved "
                "before they were rounded. Save the model with save_compressed=True"
            )
        return self

    @property
    def _weight_groups(self) -> list[ConfigGroup]:
        return [group for group in self.config_groups.values() if group.weights]

    @property
    def has_fp8_cache_scales(self) -> bool:
        cache = self.kv_cache_scheme
        return cache is None or (cache.type, cache.num_bits, cache.symmetric) == ("float", 8, True)

    @property
    def cache_scheme(self) -> dict[str, Any] | None:
        return self.kv_cache_scheme.model_dump() if self.kv_cache_scheme else None

    @property
    def asks_for_fp8_cache(self) -> bool:
        return self.kv_cache_scheme is not None and self.has_fp8_cache_scales

    @property
    def stores_floats(self) -> bool:
        return not self._weight_groups

    def scheme_for(self, layer: str) -> Scheme:
        if (group := self._group_for(layer)) and group.weights:
            return group.scheme(group.weights, self.format)
        raise CheckpointError(
            f"{layer} is stored quantized, but none of the targets in config_groups names it. "
            "Check the quantization config in config.json."
        )

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        weight = super().read(matrix)
        is_plain = weight.table is None and len(weight.scales) == 1
        return with_own_groups(weight) if is_plain else weight

    def lists_as_skipped(self, layer: str) -> bool:
        return any(_names(target, layer) for target in self.ignore or ()) or not any(
            target == "Linear" or _names(target, layer)
            for group in self._weight_groups
            for target in group.targets
        )

    def _group_for(self, layer: str) -> ConfigGroup | None:
        """A layer's name outranks a pattern, and a pattern outranks a class."""
        groups = self._weight_groups
        by_target = {target: group for group in groups for target in group.targets}
        ranked = sorted(by_target, key=lambda target: (target.startswith("re:"), target))
        named = [target for target in ranked if _names(target, layer)]
        is_embedding = "Embedding" in by_target and "embed" in layer.rpartition(".")[2]
        class_name = "Embedding" if is_embedding else "Linear"
        only_group = groups[0] if len(groups) == 1 else None
        return by_target.get([*named, class_name][0], only_group)


def _names(target: str, layer: str) -> bool:
    return matches(target[3:], layer) if target.startswith("re:") else target == layer
