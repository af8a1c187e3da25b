"""gpt-oss in GGUF, where gate and up are stored apart."""

from typing import Literal

from pydantic import Field, field_validator

from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings, Size


class GptOssSettings(Settings):
    # Ollama does not say which kind.
    rope_scaling: Literal["none", "linear", "yarn"] = Field("yarn", alias="rope.scaling.type")
    yarn_truncates: bool = Field(False, alias="rope.scaling.yarn_truncate")
    window_pattern: Size | list[bool] = Field(2, alias="attention.sliding_window_pattern")

    @field_validator("window_pattern")
    @classmethod
    def _alternates(cls, value: int | list[bool]) -> int | list[bool]:
        if value != (2 if isinstance(value, int) else [i % 2 == 0 for i in range(len(value))]):
            raise ValueError("vLLM gives a window to every other layer")
        return value


def _config(s: Settings, common: Config) -> Config:
    return {
        "intermediate_size": s.expert_inner or s.inner,
        "sliding_window": s.window,
        "layer_types": s.layer_types,
        "attention_bias": True,
    }


FAMILY = Family("gpt_oss", _config, settings=GptOssSettings, named_as="gpt-oss")
