"""vLLM's latent attention on our kernel. `layers/latent_heads.py` hands each layer to it."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import MLAAttentionImpl

from vllm_plugin_lowbit.kernels import attention, latent
from vllm_plugin_lowbit.serving.cpu.attention import expansion, paged
from vllm_plugin_lowbit.serving.cpu.attention.caches import Cache, Step

# The layers of a sparse model share a buffer. Its attribute of this name is the last choice.
CHOSEN = "lowbit_chosen"


class LowbitLatentBackend(paged.LowbitAttentionBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return LowbitLatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False


class LowbitSparseBackend(LowbitLatentBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return LowbitSparseAttention

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class LowbitLatentAttention(MLAAttentionImpl, Cache):
    def __init__(
        self,
        *,
        scale: float,
        sliding_window: int | None,
        topk_indices_buffer: torch.Tensor | None = None,
        **_: Any,
    ) -> None:
        self.scale = float(scale)
        self.sliding_window = sliding_window
        self._shared = topk_indices_buffer
        if self.is_sparse and not hasattr(self._shared, CHOSEN):
            raise NotImplementedError(
                "A stage of this pipeline would start with a layer that takes its sparse "
                "attention from the one before. Move the cut with VLLM_PP_LAYER_PARTITION."
            )
        config = get_current_vllm_config()
        spans = torch.zeros(config.scheduler_config.max_num_seqs, 2, dtype=torch.int32)
        self._expanded = spans if expansion.may_expand(config.model_config) else None

    def begin_step(self, step: Step) -> None:
        if self._expanded is not None:
            spans = self._expanded.numpy()[: len(step.prompt_lengths)]
            spans[:, 0], spans[:, 1] = expansion.expanded_span(step.prompt_lengths)

    def attend(
        self, layer: Any, query: torch.Tensor, latents: torch.Tensor, rotated: torch.Tensor
    ) -> torch.Tensor:
        context: Any = get_forward_context()
        if context.attn_metadata is None:  # A profiling run, which has no cache.
            return query.new_zeros(len(query), layer.num_heads * layer.v_head_dim)
        cache, unit, _ = paged.typed_cache(layer, layer.kv_cache[:, None])
        if layer.kv_sharing_target_layer_name is None:
            keys = torch.cat([latents[:, None], rotated], dim=-1)
            keys = keys if unit == 1 else keys.float() / unit
            attention.write_cache(cache, keys, None, context.slot_mapping[layer.layer_name])
        method = getattr(layer.kv_b_proj, "base_layer", layer.kv_b_proj).quant_method
        out = latent.latent_attention(
            query,
            cache,
            context.attn_metadata[layer.layer_name],
            method.heads,
            scale=self.scale * unit,
            window=self.sliding_window,
            activations=method.settings.options.activations,
            expanded=self._expanded,
            chosen=getattr(self._shared, CHOSEN, None),
            adapters=_adapters_on(layer.kv_b_proj),
        )
        return (out if unit == 1 else out * unit).flatten(1)

    def record_logical_topk_ready(self) -> None:
        """vLLM calls this for a GPU's second stream."""

    def forward_mqa(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("lowbit runs only the whole layer, through `attend`.")


class LowbitSparseAttention(LowbitLatentAttention):
    is_sparse = True


def _adapters_on(layer: Any) -> latent.Adapters | None:
    if not hasattr(layer, "lora_a_stacked"):
        return None
    (a,), (b,) = layer.lora_a_stacked, layer.lora_b_stacked
    if layer.lora_config.fully_sharded_loras and layer.tp_size > 1:
        a = tensor_model_parallel_all_gather(a, dim=2).contiguous()
    return latent.Adapters(a, b, layer.punica_wrapper.token_lora_indices)
