"""A draft model's weights, cache and step plan. It runs one sequence at a time."""

import math
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import model_parallel_is_initialized
from vllm.forward_context import set_forward_context
from vllm.ir import set_default_torch_wrap
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.kernels.cpu.memory import allocate
from vllm_plugin_lowbit.serving.cpu.attention.caches import Step, caches_of, owner_of
from vllm_plugin_lowbit.serving.cpu.process import prepare_process
from vllm_plugin_lowbit.serving.cpu.speculation import MOST_ASKED
from vllm_plugin_lowbit.serving.cpu.speculation.draft_head import DraftHead
from vllm_plugin_lowbit.step_plan import CacheGroup, Trial, UnplannableError, make_plan

SLOTS = MOST_ASKED
MOST_TOKENS = 128  # In one pass.
BLOCK = 32
MEMORY_SHARE = 0.125  # Of what is free. A page counts only once it is used.


class DraftNetwork:
    def __init__(
        self, config: VllmConfig, longest: int, vocabulary: int, usual_tokens: Sequence[int]
    ) -> None:
        """All but `config` are the served model's."""
        self._config = config
        self._vocabulary = min(vocabulary, config.model_config.get_vocab_size())
        self._model: Any = _load(config)
        self.head = DraftHead(self._model, vocabulary, usual_tokens)
        self._caches = caches_of(config)
        self.is_recurrent = any(cache.is_recurrent for cache in self._caches.values())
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
        """The last hidden state. The last `drafts` leave no trace in a recurrent state."""
        step = Step(prompt_lengths=np.ones(1, dtype=int), drafts=np.array([drafts]))
        for cache in self._caches.values():
            cache.begin_step(step)
        # The two vocabularies may end differently, and any token will do for a guess.
        inputs, groups = self._step(slot, start, [each % self._vocabulary for each in tokens])
        last = torch.tensor([len(tokens) - 1]) if len(tokens) > 1 else None
        (hidden,) = self._plan.run(inputs, groups, last)
        return hidden[-1:]

    def _make_cache(self, longest: int) -> torch.Tensor:
        """Returns each slot's row of the block table."""
        dtype: Any = self._config.model_config.dtype
        layers, pages = self._config.compilation_config.static_forward_context, {}
        owners = {name: owner_of(name, self._config) for name in self._caches}
        for name in set(owners.values()):
            shapes = self._caches[name].block_shapes(layers[name], BLOCK)
            if self._caches[name].is_recurrent:
                states = [torch.zeros(SLOTS, *shape, dtype=torch.float32) for shape in shapes]
                layers[name].kv_cache = states
            else:
                (pages[name],) = shapes
        block_bytes = sum(map(math.prod, pages.values())) * dtype.itemsize
        affordable = int(host.free_memory() * MEMORY_SHARE) // max(1, SLOTS * block_bytes)
        blocks = SLOTS * max(1, min(math.ceil(longest / BLOCK), affordable))
        for name, page in pages.items():
            memory = allocate(blocks * math.prod(page) * dtype.itemsize)
            layers[name].kv_cache = memory.view(dtype).view(-1, *page)
        for name, owner in owners.items():
            layers[name].kv_cache = layers[owner].kv_cache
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
        batches = {
            name: Sequences(*(states if cache.is_recurrent else keys)[1:4])
            for name, cache in self._caches.items()
        }
        slots = dict.fromkeys(self._caches, keys.slots)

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
