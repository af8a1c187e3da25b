"""What all layers share that keep a state for each sequence, in place of a KV cache.

A state cannot be rolled back, so drafts leave it alone. Their inputs are saved instead, and the
right ones are taken in after the step.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.model_states.mamba_hybrid import MambaHybridModelState

from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.kernels.recurrence import Recurrence
from vllm_plugin_lowbit.serving.cpu.attention.caches import MOST_IN_A_STEP, Cache, Step
from vllm_plugin_lowbit.serving.cpu.attention.paged import SequencesBuilder


class StatesBuilder(SequencesBuilder):
    def describe(self, batch: CommonAttentionMetadata) -> Sequences:
        """A sequence's state is in the block of its last token: the runner has copied it there."""
        lengths = batch.seq_lens.numpy()  # Each group of layers asks, and torch is slower to start.
        last = np.maximum(lengths - 1, 0) // self.kv_cache_spec.block_size
        blocks = batch.block_table_tensor.numpy()[np.arange(len(last)), last, None]
        return Sequences(batch.query_start_loc, batch.seq_lens, torch.from_numpy(blocks))


class HybridState(MambaHybridModelState):
    def __init__(self, built: MambaHybridModelState) -> None:
        """Takes over the state of the one that vLLM's runner has set up."""
        vars(self).update(vars(built))

    def preprocess_state(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> None:
        """It moves states to new blocks, and is slow to find that none has to move."""
        if self.prefix_caching and (size := self.cache_config.mamba_block_size):
            blocks = (input_batch.seq_lens.numpy() - 1) // size
            if np.array_equal(blocks, self._mamba_state_idx.numpy()[input_batch.idx_mapping_np]):
                return
        super().preprocess_state(input_batch, *args, **kwargs)


class StatesBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> Any:
        return StatesBuilder


class RecurrentLayer(MambaBase, Cache):
    """It goes before vLLM's layer among a subclass's bases."""

    is_recurrent = True
    prefix: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sequences = get_current_vllm_config().scheduler_config.max_num_seqs
        self._drafts = torch.zeros(sequences, dtype=torch.int32)

    @abstractmethod
    def recurrences(self) -> Sequence[Recurrence]:
        """One for each tensor of `kv_cache`. It is called once, when the weights are loaded."""

    def recur(self, inputs: torch.Tensor, gates: torch.Tensor | None = None) -> torch.Tensor:
        """Runs them in turn, each on the result of the one before."""
        batches: Any = get_forward_context().attn_metadata
        if batches is None:  # A profiling run, which has no states.
            last, _ = self._stages[-1]
            return inputs.new_zeros(len(inputs), last.heads * last.columns)
        x = inputs
        for (recurrence, saved), states in zip(self._stages, self.kv_cache, strict=True):
            own_gates = gates if recurrence.gate_size else None
            x = recurrence.run(x, own_gates, batches[self.prefix], states, self._drafts, saved)
        return x.to(inputs.dtype)

    @cached_property
    def _stages(self) -> list[tuple[Recurrence, torch.Tensor]]:
        """Each with room for the inputs and gates of a step's drafts."""
        return [
            (rule, rule.weights.new_empty(MOST_IN_A_STEP, rule.input_size + rule.gate_size))
            for rule in self.recurrences()
        ]

    def block_shapes(self, layer: Any, tokens: int) -> list[tuple[int, ...]]:
        return list(self.get_state_shape())

    def begin_step(self, step: Step) -> None:
        self._drafts.numpy()[: len(step.drafts)] = step.drafts

    def keep_drafts(self, rows: torch.Tensor, sequences: Sequences) -> None:
        for (recurrence, saved), states in zip(self._stages, self.kv_cache, strict=True):
            inputs, gates = saved[rows].tensor_split([recurrence.input_size], 1)
            recurrence.run(inputs, gates if recurrence.gate_size else None, sequences, states)

    def get_attn_backend(self) -> Any:
        return StatesBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """Our kernels save a state only where a step ends, so the scheduler must end one there."""
