"""What a model's config says about the memory that serving it takes, and how it can be split."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from vllm_plugin_lowbit.checkpoint.size import VOCABULARY_ENTRY_BYTES
from vllm_plugin_lowbit.checkpoint.state_sizes import state_sizes

CACHE_ELEMENT_BYTES, STATE_ELEMENT_BYTES = 2, 4
VOCABULARY_PADDING = 64
# Measured: vLLM with its libraries, and a layer's first page of cache.
SERVER_BYTES, CACHE_PAGE_BYTES = 1150_000_000, 2 << 20
# vLLM divides each of these among the ranks.
SPLIT_SIZES = (
    "num_attention_heads",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
RECURRENT_KINDS = ("linear_attention", "conv")


def cache_bytes_a_token(config: PreTrainedConfig) -> int:
    """At most: a layer with a sliding window stops growing."""
    if getattr(config, "kv_lora_rank", None):
        latent = config.kv_lora_rank + config.qk_rope_head_dim
        elements = config.num_hidden_layers * (latent + getattr(config, "index_head_dim", 0))
    else:
        elements = sum(2 * _kv_heads(each) * _head_size(each) for each in _caching_layers(config))
    return elements * CACHE_ELEMENT_BYTES


def server_bytes(config: PreTrainedConfig) -> int:
    """What the processes of an idle server on a CPU hold beside the weights."""
    vocabulary = config.vocab_size * VOCABULARY_ENTRY_BYTES
    return SERVER_BYTES + vocabulary + config.num_hidden_layers * CACHE_PAGE_BYTES


def state_bytes_a_sequence(config: PreTrainedConfig) -> int:
    if not (layers := sum(kind in RECURRENT_KINDS for kind in _kinds(config))):
        return 0
    if not (sizes := state_sizes(config)):
        raise NotImplementedError(
            f"lowbit does not know the recurrent layers of {config.model_type}."
        )
    return layers * sizes.elements * STATE_ELEMENT_BYTES


def tensor_parallel_sizes(config: PreTrainedConfig) -> list[int]:
    sizes = [size for name in SPLIT_SIZES if isinstance(size := getattr(config, name, None), int)]
    sizes.append(config.vocab_size + -config.vocab_size % VOCABULARY_PADDING)
    if state := state_sizes(config):
        sizes.append(state.shares)
    kv_heads = {_kv_heads(layer) for layer in _caching_layers(config)}
    return [
        ranks
        for ranks in range(1, config.num_attention_heads + 1)
        if not any(size % ranks for size in sizes)
        and all(max(heads, ranks) % min(heads, ranks) == 0 for heads in kv_heads)
    ]


def _kinds(config: PreTrainedConfig) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers


def _caching_layers(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    owners = config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
    for index, kind in enumerate(_kinds(config)[:owners]):
        if kind not in (*RECURRENT_KINDS, "mlp", "moe"):
            yield config.per_layer_config[index]


def _kv_heads(layer: PreTrainedConfig) -> int:
    if getattr(layer, "multi_query", False) and not getattr(layer, "new_decoder_architecture", 0):
        return 1
    named = (getattr(layer, name, None) for name in ("num_key_value_heads", "num_kv_heads"))
    return next(filter(None, named), layer.num_attention_heads)


def _head_size(layer: PreTrainedConfig) -> int:
    return getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
