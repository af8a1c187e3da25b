"""MPNet, which vLLM lacks: a BERT whose attention adds a learned bias for each distance."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.bert import BertEmbeddingModel, BertModel
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.serving.ownership import is_our_platform

Tensor = torch.Tensor
FIRST_POSITION = 2  # It counts from after its padding id.
FARTHEST = 128  # Keys that are further from their query have the same bias.
AS_IN_BERT = WeightsMapper(
    orig_to_new_substr={
        ".attn.q.": ".self.query.",
        ".attn.k.": ".self.key.",
        ".attn.v.": ".self.value.",
        ".attn.o.": ".output.dense.",
        ".attention.LayerNorm.": ".attention.output.LayerNorm.",
    },
    orig_to_new_prefix={"mpnet.": "", "lm_head.": None},
)


class Embeddings(torch.nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = VocabParallelEmbedding(config.vocab_size, width)
        self.position_embeddings = VocabParallelEmbedding(config.max_position_embeddings, width)
        self.LayerNorm = torch.nn.LayerNorm(width, eps=config.layer_norm_eps)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        words = self.word_embeddings(input_ids) if inputs_embeds is None else inputs_embeds
        return self.LayerNorm(words + self.position_embeddings(position_ids + FIRST_POSITION))


class MPNetEmbeddingModel(BertEmbeddingModel):
    embedding_class = Embeddings

    def _build_model(self, vllm_config: VllmConfig, prefix: str = "") -> BertModel:
        if not is_our_platform():
            raise NotImplementedError(
                "lowbit runs MPNet only on a CPU. To hide the GPU, set CUDA_VISIBLE_DEVICES=''."
            )
        model, config = super()._build_model(vllm_config, prefix), self.config
        model.encoder.relative_attention_bias = torch.nn.Embedding(
            config.relative_attention_num_buckets, config.num_attention_heads, dtype=torch.float32
        )
        return model

    def load_weights(self, weights: Tensors) -> set[str]:
        from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

        renamed = AS_IN_BERT.apply(weights)
        stored = ((f"model.{name}", each) for name, each in renamed if "position_ids" not in name)
        loaded = AutoWeightsLoader(self).load_weights(stored)
        encoder: Any = self.model.encoder
        buckets = MPNetEncoder.relative_position_bucket(torch.arange(-FARTHEST, FARTHEST + 1))
        by_head = encoder.relative_attention_bias.weight.detach()[buckets].T
        shares = by_head.chunk(get_tensor_model_parallel_world_size())
        own = shares[get_tensor_model_parallel_rank()].contiguous()
        for layer in encoder.layer:
            layer.attention.self.attn.impl.distance_biases = own
        return loaded
