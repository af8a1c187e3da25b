"""FP8 and NVFP4 as NVIDIA's Model Optimizer exports them, for a whole model or layer by layer."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import AliasChoices, BeforeValidator, Field, NonNegativeInt

from vllm_plugin_lowbit.formats.base import Format, Scheme
from vllm_plugin_lowbit.formats.compressed_tensors import Rounding
from vllm_plugin_lowbit.formats.fp4 import Fp4Scheme
from vllm_plugin_lowbit.formats.fp8 import CODE_DTYPES, Fp8Scheme
from vllm_plugin_lowbit.formats.settings import Settings, entry_for, plain_names
from vllm_plugin_lowbit.formats.stored import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.weight import Grid

Algorithm = Literal[
    "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"
]
AnyCase = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)
SMOOTHING = {
    "pre_quant_scale": "a scale for each input",
    "has_zero_point": "zero points in this format",
    "lora_rank": "a low-rank correction",
}


class ModelOptFp4(Fp4Scheme):
    codes_suffix = "weight"
    global_suffix = "weight_scale_2"
    global_scale_divides = False
    optional = ("input_scale",)


class WeightOnlyFp8(Fp8Scheme):
    """Needs no scale for its activations. A grid of blocks may be [rows, 1, columns, 1]."""

    optional = ("input_scale",)

    def changes_nothing(self, matrix: StoredMatrix, suffix: str) -> bool:
        return True

    def _scales(self, matrix: StoredMatrix) -> Grid:
        stored = matrix.tensors[self.scale_suffix]
        grid = stored.squeeze(1, 3) if stored.dim() == 4 else stored
        return super()._scales(replace(matrix, tensors={self.scale_suffix: grid}))


class LayerSettings(Settings):
    refused: ClassVar = SMOOTHING

    quant_algo: Annotated[Algorithm, AnyCase]
    group_size: NonNegativeInt | None = None


class Restatement(Settings):
    """What `quant_algo` says, repeated for readers of compressed-tensors."""

    harmless = "targets"
    refused: ClassVar = SMOOTHING

    weights: Rounding | None = None
    input_activations: Rounding | None = None


class ModelOpt(Format):
    quant_method = "modelopt"
    aliases = ("modelopt_fp4", "modelopt_mixed")
    suffixes: ClassVar = {"weight_scale": 0, "weight_scale_2": None, "input_scale": None}
    harmless = """
        producer kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported
    """
    refused: ClassVar = SMOOTHING

    quant_algo: Annotated[Literal[Algorithm, "MIXED_PRECISION"] | None, AnyCase]
    group_size: NonNegativeInt | None = None
    # vLLM chooses the KV cache's type from these, and any type is right.
    kv_cache_quant_algo: Any = None
    kv_cache_scheme: Any = None
    quantized_layers: dict[str, LayerSettings] | None = None
    config_groups: dict[str, Restatement] | None = None
    ignore: list[str] | None = Field(
        None, validation_alias=AliasChoices("ignore", "exclude_modules")
    )

    @classmethod
    def flattened(cls, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """hf_quant_config.json has most keys one level down."""
        if not isinstance(inner := config.get("quantization"), Mapping):
            return config
        return {key: config[key] for key in config if key != "quantization"} | dict(inner)

    @property
    def cache_scheme(self) -> dict[str, Any] | None:
        fp8 = {"type": "float", "num_bits": 8}
        asked = self.kv_cache_scheme or self.kv_cache_quant_algo
        is_fp8 = (
            fp8.items() <= asked.items() if isinstance(asked, dict) else asked in ("FP8", "fp8")
        )
        return fp8 | {"strategy": "tensor", "symmetric": True, "dynamic": False} if is_fp8 else None

    def scheme_for(self, layer: str) -> Scheme:
        own = self._settings_for(layer)
        if own is None or own.quant_algo is None:
            raise CheckpointError(
                f"{layer} is stored quantized, but neither quant_algo nor quantized_layers says "
                "how. Check the quantization config."
            )
        if "NVFP4" in own.quant_algo:
            return ModelOptFp4(own.group_size or 16, has_global_scale=True)
        if own.quant_algo == "FP8_PB_WO":
            return WeightOnlyFp8((own.group_size or 128,) * 2, is_static=False)
        return Fp8Scheme("tensor or channel", is_static=own.quant_algo == "FP8")

    def scheme_of(self, matrix: StoredMatrix) -> Scheme:
        """Some mixed exports list their layers only in a second file. The tensors say as much."""
        weight, scale = (matrix.tensors.get(key) for key in ("weight", "weight_scale"))
        if self.quant_algo != "MIXED_PRECISION" or self.quantized_layers:
            return super().scheme_of(matrix)
        if weight is None or weight.dtype == torch.uint8:
            return ModelOptFp4(16, has_global_scale=True)
        if weight.dtype not in CODE_DTYPES:
            return super().scheme_of(matrix)
        in_blocks = scale is not None and scale.numel() not in (1, matrix.rows)
        return WeightOnlyFp8((128, 128) if in_blocks else "tensor or channel", is_static=False)

    def lists_as_skipped(self, layer: str) -> bool:
        is_unlisted = self.quant_algo is None or self._settings_for(layer) is None
        return is_unlisted or any(fnmatchcase(layer, pattern) for pattern in self.ignore or ())

    def _settings_for(self, layer: str) -> "ModelOpt | LayerSettings | None":
        return entry_for(layer, self._by_name) if self.quant_algo == "MIXED_PRECISION" else self

    @cached_property
    def _by_name(self) -> dict[str, LayerSettings]:
        return plain_names(self.quantized_layers or {})
