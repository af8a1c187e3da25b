"""Multi-head latent attention, on the compressed cache.

Every token takes vLLM's decode path, in which all heads attend to the latents themselves. The
kernel is causal, so prompts, their chunks and cached prefixes need no path of their own.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata, MLAAttentionImpl

from vllm_plugin_lowbit.kernels import attention
from vllm_plugin_lowbit.serving.cpu.attention import paged


class LowbitLatentBackend(paged.LowbitAttentionBackend):
    supported_kv_cache_dtypes: ClassVar = list(paged.FLOAT_CACHES)

    @staticmethod
    def get_impl_cls() -> Any:
        return LowbitLatentAttention

    @staticmethod
    def get_builder_cls() -> Any:
        return AllDecodeBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False


@dataclass(frozen=True)
class AllDecode:
    """The names are those that vLLM's layer reads."""

    decode: attention.Sequences
    num_decodes: int
    num_decode_tokens: int
    num_actual_tokens: int
    num_prefills: int = 0


class AllDecodeBuilder(paged.SequencesBuilder):
    def describe(self, batch: CommonAttentionMetadata) -> AllDecode:
        tokens = batch.num_actual_tokens
        return AllDecode(super().describe(batch), batch.num_reqs, tokens, tokens)


class LowbitLatentAttention(MLAAttentionImpl):
    def __init__(
        self, *, scale: float, kv_lora_rank: int, sliding_window: int | None, **_: Any
    ) -> None:
        self.scale = float(scale)
        self.kv_lora_rank = kv_lora_rank
        self.sliding_window = sliding_window

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *quantization: Any,
        **more_quantization: Any,
    ) -> None:
        latents = torch.cat([kv_c_normed[:, None], k_pe], dim=-1)
        attention.write_cache(kv_cache[:, None], latents, None, slot_mapping)

    def forward_mqa(
        self,
        q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: AllDecode,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        query = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        out = query.new_empty((*query.shape[:2], self.kv_lora_rank))
        cache, sequences = kv_c_and_k_pe_cache[:, None], attn_metadata.decode
        attention.paged_attention(
            out, query, cache, sequences, scale=self.scale, window=self.sliding_window
        )
        return out, None
