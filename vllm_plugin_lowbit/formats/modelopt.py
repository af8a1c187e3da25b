"""FP8 and NVFP4 as NVIDIA's Model Optimizer exports them."""

from fnmatch import fnmatchcase
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from vllm_plugin_lowbit.formats.base import Format, Scheme
from vllm_plugin_lowbit.formats.fp4 import Fp4Scheme
from vllm_plugin_lowbit.formats.fp8 import Fp8Scheme


class ModelOptFp4(Fp4Scheme):
    codes_suffix = "weight"
    global_suffix = "weight_scale_2"
    optional = ("input_scale",)

    def global_factor(self, stored: float) -> float:
        return stored


class ModelOpt(Format):
    quant_method = "modelopt"
    aliases = ("modelopt_fp4",)
    suffixes: ClassVar = {"weight_scale": 0, "weight_scale_2": None, "input_scale": None}

    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]
    group_size: PositiveInt | None = None
    ignore: list[str] | None = Field(
        None, validation_alias=AliasChoices("ignore", "exclude_modules")
    )

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, config: dict[str, Any]) -> Any:
        """hf_quant_config.json has the keys one level down."""
        return config.get("quantization", config)

    def scheme_for(self, layer: str) -> Scheme:
        if self.quant_algo.endswith("NVFP4"):
            return ModelOptFp4(self.group_size or 16, has_global_scale=True)
        return Fp8Scheme("tensor or channel", is_static=self.quant_algo == "FP8")

    def lists_as_skipped(self, layer: str) -> bool:
        return any(fnmatchcase(layer, pattern) for pattern in self.ignore or ())
