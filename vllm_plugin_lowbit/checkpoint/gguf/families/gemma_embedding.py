"""EmbeddingGemma in GGUF: Gemma 3 without a causal mask, and two matrices after its pooling."""

from typing import Literal

from pydantic import Field

from vllm_plugin_lowbit.checkpoint.gguf.families import gemma3
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Place, Root
from vllm_plugin_lowbit.checkpoint.gguf.settings import Positive, Settings

PROJECTIONS = ("dense_2", "dense_3")


class EmbeddingSettings(Settings):
    rope_base: Positive = Field(1e6, alias="rope.freq_base")
    is_causal: Literal[False] = Field(False, alias="attention.causal")

    def obstacle(self) -> str | None:
        if all(f"{name}.weight" in self.shapes for name in PROJECTIONS):
            return None
        return (
            "lacks the matrices that follow its pooling, which llama.cpp's converter keeps only "
            "under --sentence-transformers-dense-modules"
        )


def _config(s: EmbeddingSettings, common: Config) -> Config:
    own = {"use_bidirectional_attention": not s.is_causal, "architectures": ["Gemma3TextModel"]}
    return gemma3.FAMILY.config(s, common) | own


FAMILY = gemma3.FAMILY._replace(
    config=_config,
    settings=EmbeddingSettings,
    outside_layers=lambda s: {
        name: Place("", lambda _: (), is_needed=False) for name in PROJECTIONS
    },
    root=lambda s: Root("embed_tokens", "layers.", "", "norm"),
    is_encoder=True,
    projections=PROJECTIONS,
)
