"""A draft model's weights, cache and step plan. It runs one sequence at a time."""

import math
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import model_parallel_is_initialized
from vllm.forward_context import set_forward_context
from vllm.ir import set_default_torch_wrap
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.serving.cpu.process import prepare_process
from vllm_plugin_lowbit.serving.cpu.speculation.verification import recurrent_layers
from vllm_plugin_lowbit.step_plan import CacheGroup, Trial, UnplannableError, make_plan

SLOTS = 4  # With more requests than this, a step is too full for drafts to pay.
MOST_TOKENS = 128  # In one pass.
BLOCK = 32
MEMORY_SHARE = 0.125  # Of what is free. A page counts only once it is used.


class DraftNetwork:
    def __init__(self, config: VllmConfig, longest: int, vocabulary: int) -> None:
        """`longest` and `vocabulary` are the served model's."""
        self._config = config
        self._vocabulary = min(vocabulary, config.model_config.get_vocab_size())
        self._model: Any = _load(config)
        self._recurrent = recurrent_layers(self._model)
        self.is_recurrent = bool(self._recurrent)
        layers = config.compilation_config.static_forward_context
        self._attention = {name: each for name, each in layers.items() if type(each) is Attention}
        self._tables = self._make_cache(min(longest, config.model_config.max_model_len))
        self.context = self._tables.shape[1] * BLOCK
        self.context = min(self.context, config.model_config.max_model_len)
        try:
            self._plan = make_plan(self._trial, self._model, MOST_TOKENS)
        except UnplannableError as reason:
            raise ValueError(
                f"The draft model has no step plan, because {reason}. It would be too slow to "
                "help. Choose another, or leave the option 'draft' out."
            ) from None

    def run(self, slot: int, start: int, tokens: Sequence[int], drafts: int) -> torch.Tensor:
        """The next token's logits. The last `drafts` leave no trace in a recurrent state."""
        for layer in self._recurrent:
            layer.drafts[0] = drafts
        # The two vocabularies may end differently, and any token will do for a guess.
        inputs, groups = self._step(slot, start, [each % self._vocabulary for each in tokens])
        last = torch.tensor([len(tokens) - 1]) if len(tokens) > 1 else None
        (hidden,) = self._plan.run(inputs, groups, last)
        return self._model.compute_logits(hidden[-1:])[:, : self._vocabulary]

    def _make_cache(self, longest: int) -> torch.Tensor:
        """Returns each slot's row of the block table."""
        dtype: Any = self._config.model_config.dtype
        pages = {
            name: (layer.num_kv_heads, BLOCK, layer.head_size + layer.head_size_v)
            for name, layer in self._attention.items()
            if not layer.kv_sharing_target_layer_name
        }
        block_bytes = sum(map(math.prod, pages.values())) * dtype.itemsize
        affordable = int(host.free_memory() * MEMORY_SHARE) // max(1, SLOTS * block_bytes)
        blocks = SLOTS * max(1, min(math.ceil(longest / BLOCK), affordable))
        caches = {
            name: allocate(blocks * math.prod(page) * dtype.itemsize).view(dtype).view(-1, *page)
            for name, page in pages.items()
        }
        for name, layer in self._attention.items():
            layer.kv_cache = caches[layer.kv_sharing_target_layer_name or name]
        for recurrent in self._recurrent:
            shapes = recurrent.get_state_shape()
            recurrent.kv_cache = [torch.zeros(SLOTS, *each, dtype=torch.float32) for each in shapes]
        return torch.arange(blocks, dtype=torch.int32).view(SLOTS, -1)

    def _step(
        self, slot: int, start: int, tokens: Sequence[int]
    ) -> tuple[list[torch.Tensor], list[CacheGroup]]:
        positions = torch.arange(start, start + len(tokens))
        sizes = torch.tensor([0, len(tokens), start + len(tokens), slot], dtype=torch.int32)
        places = positions + slot * self._tables.shape[1] * BLOCK
        keys = CacheGroup(places, sizes[:2], sizes[2:3], self._tables[slot, None])
        states = keys._replace(block_table=sizes[None, 3:])
        return [torch.tensor(tokens), positions], [keys, states]

    def _trial(self, count: int) -> Trial:
        ids = torch.randint(
            self._vocabulary, [count], generator=torch.Generator().manual_seed(count)
        )
        inputs, (keys, states) = self._step(0, 0, ids.tolist())
        batches = dict.fromkeys(self._attention, Sequences(*keys[1:4]))
        batches |= {layer.prefix: Sequences(*states[1:4]) for layer in self._recurrent}
        slots = dict.fromkeys(self._attention, keys.slots)

        def forward(ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
            with set_forward_context(batches, self._config, count, slot_mapping=slots):
                return self._model(input_ids=ids, positions=positions, intermediate_tensors=None)

        return Trial(forward, inputs, [keys, states])


def _load(config: VllmConfig) -> torch.nn.Module:
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        prepare_process(config)
        if not model_parallel_is_initialized():  # The served model's ranks are other processes.
            config.kernel_config.ir_op_priority.set_default()
            set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
            init_worker_distributed_environment(config, 0, f"file://{folder}/ranks", 0, "gloo")
        return get_model(vllm_config=config)
