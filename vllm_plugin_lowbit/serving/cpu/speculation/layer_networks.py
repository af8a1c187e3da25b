"""Draft layers as modules, from vLLM's classes. They are split among ranks as the model is.

Each takes a hidden state and the embedding of the token that follows it. Of its results, the first
is for the head, and the last stands in for the next hidden state.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.utils import AutoWeightsLoader, PPMissingLayer, WeightsMapper
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_plugin_lowbit.checkpoint.draft_layers import DraftTensors
from vllm_plugin_lowbit.checkpoint.one_layer import changes_for_one_layer, within_layer
from vllm_plugin_lowbit.checkpoint.tensor_names import NOT_NEEDED
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.serving.config import LowbitConfig, lowbit_config
from vllm_plugin_lowbit.serving.cpu.shared_experts import fuse_shared_experts
from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder, remember_name
from vllm_plugin_lowbit.serving.log_lines import OTHER_DTYPE
from vllm_plugin_lowbit.serving.methods import complete_model

PREFIX = "draft_layers"  # Of their names in the forward context.
ROUNDING = {"weights": "int8", "head": "int8"}  # Of whatever is stored as floats.
Results = list[torch.Tensor]


def _linear(config: VllmConfig, name: str, inputs: int, outputs: int) -> ReplicatedLinear:
    settings: dict[str, Any] = {"quant_config": config.quant_config, "prefix": f"{PREFIX}.{name}"}
    return ReplicatedLinear(inputs, outputs, bias=False, return_bias=False, **settings)


class MtpLayer(torch.nn.Module):
    """The served model's own class, with one layer, after a matrix that joins the two inputs."""

    has_own_cache = True
    # As Qwen names them, and as DeepSeek and GLM do.
    OUTSIDE_THE_LAYER = (
        (("fc.", "eh_proj."), "join."),
        (("pre_fc_norm_embedding.", "enorm."), "token_norm."),
        (("pre_fc_norm_hidden.", "hnorm."), "hidden_norm."),
        (("norm.", "shared_head.norm."), "body.model.norm."),
    )

    def __init__(self, config: VllmConfig, served: torch.nn.Module) -> None:
        super().__init__()
        width = config.model_config.hf_config.hidden_size
        body: Any = type(served)(vllm_config=config, prefix=PREFIX)
        body.lm_head = body.model.embed_tokens = PPMissingLayer()
        self.body: torch.nn.Module = body
        self.token_norm: torch.nn.Module = copy.deepcopy(body.model.norm)
        self.hidden_norm: torch.nn.Module = copy.deepcopy(body.model.norm)
        self.join = _linear(config, "eh_proj", 2 * width, width)

    def forward(self, token: torch.Tensor, hidden: torch.Tensor, positions: Any) -> Results:
        joined = self.join(torch.cat([self.token_norm(token), self.hidden_norm(hidden)], dim=-1))
        return [self.body(input_ids=None, positions=positions, inputs_embeds=joined)]

    def load_weights(self, weights: Tensors) -> set[str]:
        renamed = [(self._place(name), tensor) for name, tensor in weights]
        # The model's own loader wants all of its tensors in one call, and in their order.
        renamed.sort(key=lambda pair: pair[0].startswith("body."))
        return AutoWeightsLoader(self).load_weights(renamed)

    def _place(self, stored: str) -> str:
        name = within_layer(stored)
        for spellings, own in self.OUTSIDE_THE_LAYER:
            if name.startswith(spellings):
                return own + name.rpartition(".")[2]
        return f"body.model.layers.0.{name}"


class Assistant(torch.nn.Module):
    """Its layers have only queries, which attend to the served model's last keys of their kind."""

    has_own_cache = False
    NAMES = WeightsMapper(
        orig_to_new_prefix={"model.": ""},
        orig_to_new_stacked={".gate_proj": (".gate_up_proj", 0), ".up_proj": (".gate_up_proj", 1)},
    )

    def __init__(self, config: VllmConfig, served: Any) -> None:
        from vllm.model_executor.models.gemma4_mtp import Gemma4MTPDecoderLayer

        super().__init__()
        own, self._width = config.model_config.hf_config, served.config.hidden_size
        if own.vocab_size != served.config.vocab_size:
            raise ValueError(f"It has {own.vocab_size} tokens, not {served.config.vocab_size}.")
        attentions = (layer.self_attn.attn for layer in served.model.layers)
        kinds = zip(served.config.layer_types, attentions, strict=True)
        owners = {kind: layer for kind, layer in kinds if not layer.kv_sharing_target_layer_name}
        self.layers = torch.nn.ModuleList()
        for number, kind in enumerate(own.layer_types):
            name = f"{PREFIX}.layers.{number}"
            layer = Gemma4MTPDecoderLayer(
                own, config.cache_config, config.quant_config, prefix=name
            )
            _share_keys(layer.self_attn.attn, owners[kind])
            self.layers.append(layer)
        self.embed_tokens = VocabParallelEmbedding(own.vocab_size, own.hidden_size)  # Its head.
        self.norm = type(served.model.norm)(own.hidden_size, eps=own.rms_norm_eps)
        self.pre_projection = _linear(config, "pre_projection", 2 * self._width, own.hidden_size)
        self.post_projection = _linear(config, "post_projection", own.hidden_size, self._width)

    def forward(self, token: torch.Tensor, hidden: torch.Tensor, positions: Any) -> Results:
        hidden = self.pre_projection(torch.cat([token * self._width**0.5, hidden], dim=-1))
        for layer in self.layers:
            hidden, _ = layer(positions, hidden, None)
        hidden = self.norm(hidden)
        return [hidden, self.post_projection(hidden)]

    def load_weights(self, weights: Tensors) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=self.NAMES)


def _share_keys(own: Any, served: Any) -> None:
    found, needed = ((x.num_kv_heads, x.head_size, x.sliding_window) for x in (own, served))
    if found != needed:
        raise ValueError(f"Its key heads, their size and its window are {found}, not {needed}.")
    own.kv_sharing_target_layer_name = served.layer_name


def load_network(stored: DraftTensors, engine: VllmConfig, model: Any) -> MtpLayer | Assistant:
    """`model` is the served one. The new layers enter its forward context, and so get a cache."""
    served = model.get_language_model() if hasattr(model, "get_language_model") else model
    config = _config_for(stored, engine)
    lowbit, dtype = lowbit_config(config), config.model_config.dtype
    with set_current_vllm_config(config), set_default_torch_dtype(dtype):  # type: ignore[arg-type]
        network = (Assistant if stored.assistant else MtpLayer)(config, served)
        complete_model(network, config.model_config, LoadSettings(lowbit.format, lowbit.options))
        with OTHER_DTYPE.dropped():
            loaded = network.load_weights(_named(stored, config))
        for name, parameter in network.named_parameters():
            if not (
                name in loaded or isinstance(parameter, Placeholder) or NOT_NEEDED.search(name)
            ):
                raise CheckpointError(f"It has no tensor for {name}.")
        process_weights_after_loading(network, config.model_config, torch.device("cpu"))
        fuse_shared_experts(network)
    return network.eval()


def _named(stored: DraftTensors, config: VllmConfig) -> Iterator[tuple[str, torch.Tensor]]:
    """A format may choose a layer's scheme by the name that it is stored under."""
    format_, own = lowbit_config(config).format, config.model_config.hf_config
    for name, tensor in format_.standardized(stored.tensors.items(), own):
        if not NOT_NEEDED.search(name):
            remember_name(tensor, name)
            yield name, tensor


def _config_for(stored: DraftTensors, engine: VllmConfig) -> VllmConfig:
    own: PreTrainedConfig = copy.deepcopy(stored.assistant or engine.model_config.hf_text_config)
    if not stored.assistant:
        own.update(changes_for_one_layer(own.to_dict()))
    config, served = copy.copy(engine), lowbit_config(engine)
    config.model_config = copy.copy(engine.model_config)
    config.model_config.hf_config = config.model_config.hf_text_config = own
    config.lora_config = None
    lowbit = LowbitConfig(stored.format or served.format, served.options.updated(ROUNDING))
    lowbit.packed_modules_mapping, lowbit.only_guesses = served.packed_modules_mapping, True
    config.quant_config = lowbit
    return config
