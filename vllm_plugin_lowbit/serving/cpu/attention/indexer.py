"""The indexer of DeepSeek's sparse attention, on our kernels.

Its keys are cached in the model's dtype, as transformers has them. A GPU rounds them to FP8.
"""

from typing import Any

import torch
from vllm.config import CacheConfig, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.layernorm import LayerNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

from vllm_plugin_lowbit.kernels import attention, latent
from vllm_plugin_lowbit.serving.cpu.attention.caches import Cache
from vllm_plugin_lowbit.serving.cpu.attention.latent import CHOSEN, LowbitLatentBackend


class IndexerCache(DeepseekV32IndexerCache, Cache):
    def block_shapes(self, layer: Any, tokens: int) -> list[tuple[int, ...]]:
        return [(tokens, self.head_dim)]

    def get_attn_backend(self) -> Any:
        return LowbitLatentBackend


class LowbitIndexer(torch.nn.Module):
    """It takes the arguments of vLLM's `Indexer`, and has the same stored tensors."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: Any,
        hidden_size: int,
        q_lora_rank: int,
        quant_config: Any,
        cache_config: CacheConfig,
        topk_indices_buffer: torch.Tensor,
        prefix: str,
        **_: Any,
    ) -> None:
        super().__init__()
        self.topk_tokens, self._rotated = config.index_topk, config.qk_rope_head_dim
        self._heads, size = config.index_n_heads, config.index_head_dim

        def linear(name: str, inputs: int, outputs: int) -> ReplicatedLinear:
            settings: dict[str, Any] = {"quant_config": quant_config, "prefix": f"{prefix}.{name}"}
            return ReplicatedLinear(inputs, outputs, bias=False, return_bias=False, **settings)

        self.wq_b = linear("wq_b", q_lora_rank, self._heads * size)
        self.wk = linear("wk", hidden_size, size)
        self.weights_proj = linear("weights_proj", hidden_size, self._heads)
        self.k_norm = LayerNorm(size, eps=1e-6, dtype=torch.float32)
        dtype: Any = vllm_config.model_config.dtype
        self.k_cache = IndexerCache(size, dtype, f"{prefix}.k_cache", cache_config)
        self._shared = vars(topk_indices_buffer)
        self._shared[CHOSEN] = None

    def forward(
        self, x: torch.Tensor, latent_query: torch.Tensor, positions: torch.Tensor, rotate: Any
    ) -> None:
        """It leaves out the positive factors of a score, which change no choice."""
        context: Any = get_forward_context()
        if context.attn_metadata is None:  # A profiling run, which has no cache.
            return
        query = self.wq_b(latent_query).view(len(x), self._heads, -1)
        key, part = self.k_norm(self.wk(x))[:, None], slice(self._rotated)
        query[..., part], key[..., part] = rotate(positions, query[..., part], key[..., part])
        cache, name = self.k_cache.kv_cache[:, None], self.k_cache.prefix
        attention.write_cache(cache, key, None, context.slot_mapping[name])
        self._shared[CHOSEN] = latent.choose_keys(
            query, self.weights_proj(x), cache, context.attn_metadata[name], self.topk_tokens
        )
