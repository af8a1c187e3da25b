"""vLLM's attention backend for a text encoder, which has no cache and no causal mask."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata

from vllm_plugin_lowbit.kernels.attention import encoder_attention
from vllm_plugin_lowbit.serving.cpu.attention import paged

# While a plan is made, its sequences take the place of any that a model's code would name.
TRIAL_STARTS: ContextVar[torch.Tensor] = ContextVar("trial_starts")


@contextlib.contextmanager
def trying(starts: torch.Tensor) -> Iterator[None]:
    earlier = TRIAL_STARTS.set(starts)
    try:
        yield
    finally:
        TRIAL_STARTS.reset(earlier)


class LowbitEncoderBackend(paged.LowbitAttentionBackend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_impl_cls() -> Any:
        return LowbitEncoderAttention

    @staticmethod
    def get_builder_cls() -> Any:
        return StartsBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type == AttentionType.ENCODER_ONLY

    @classmethod
    def supports_sink(cls) -> bool:
        return False


class StartsBuilder(paged.SequencesBuilder):
    def describe(self, batch: CommonAttentionMetadata) -> torch.Tensor:
        return batch.query_start_loc


class LowbitEncoderAttention(paged.LowbitAttention):
    distance_biases: torch.Tensor | None = None  # MPNet sets them, once it has loaded.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.alibi_slopes is not None:
            raise NotImplementedError("lowbit cannot run an encoder with ALiBi on a CPU.")

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if (starts := TRIAL_STARTS.get(attn_metadata)) is None:  # A profiling run.
            return output.zero_()
        limits: Any = {"window": self.sliding_window, "soft_cap": self.logits_soft_cap}
        limits["distance_biases"] = self.distance_biases
        encoder_attention(output, query, key, value, starts, scale=self.scale, **limits)
        return output
