"""A cheap copy of a model's head, for guessing: four bits, and only the likelier tokens' rows.

The whole head would be most of a draft's cost. A token that is left out is merely never guessed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.cpu.gumbel import gumbel_sample

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.checkpoint.draft_layers import common_tokens
from vllm_plugin_lowbit.formats.rounding import rounded
from vllm_plugin_lowbit.kernels.dense import fused_linear
from vllm_plugin_lowbit.kernels.packed import join
from vllm_plugin_lowbit.serving.layers.embedding import heads_and_embeddings
from vllm_plugin_lowbit.weight import QuantizedWeight

ROUNDING = "int4"
MOST_OWN_TOKENS = 8192
ROWS_IN_A_BLOCK, ROWS_IN_A_PASS = 64, 2048


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    seed: int

    @classmethod
    def of(cls, params: SamplingParams | None) -> "Sampling":
        assert params is not None
        return cls(params.temperature, params.top_k, params.top_p, params.seed or 0)


def look_up(table: VocabParallelEmbedding, ids: torch.Tensor) -> torch.Tensor:
    """Also in a head, and without any adapter. All ranks must call it together."""
    return VocabParallelEmbedding.forward(table, ids)


class Rows:
    """Some of a head's rows. They are packed a block at a time, and the rest wait as floats."""

    def __init__(self, table: VocabParallelEmbedding) -> None:
        self.ids = torch.empty(0, dtype=torch.int64)
        self.tokens_seen = 0  # Of the request whose own these are.
        self._table, self._packed = table, list[kernels.PackedWeight]()
        self._waiting = torch.empty(0, table.embedding_dim, dtype=torch.float32)

    def add(self, ids: torch.Tensor) -> None:
        self.ids, parts = torch.cat([self.ids, ids]), []
        for some in ids.split(ROWS_IN_A_PASS):
            rows = torch.cat([self._waiting, look_up(self._table, some)])
            count = len(rows) - len(rows) % ROWS_IN_A_BLOCK
            if count:
                parts.append(kernels.pack(rounded(QuantizedWeight(rows[:count]), ROUNDING)))
            self._waiting = rows[count:].clone()
        if parts:
            self._packed = join(self._packed + parts)

    def logits(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        packed = [fused_linear(hidden, self._packed, None, "auto")] if self._packed else []
        return [*packed, hidden @ self._waiting.T] if len(self._waiting) else packed


class DraftHead:
    def __init__(self, model: torch.nn.Module, vocabulary: int, usual: Sequence[int]) -> None:
        """Tokenizers give the lowest ids to the commonest tokens. `usual` has the exceptions."""
        heads, embeddings = heads_and_embeddings(model)
        self._table = (heads or embeddings)[0]
        self._vocabulary = min(vocabulary, self._table.org_vocab_size)
        processors = (layer for layer in model.modules() if isinstance(layer, LogitsProcessor))
        self._processor: Any = next(processors, None)
        self._is_common = np.zeros(self._vocabulary, dtype=bool)
        self._is_common[: common_tokens(self._vocabulary, self._table.embedding_dim)] = True
        self._is_common[[token for token in usual if token < self._vocabulary]] = True
        self._common = self.no_rows()
        self._common.add(torch.from_numpy(np.flatnonzero(self._is_common)))

    def no_rows(self) -> Rows:
        return Rows(self._table)

    def follow(self, own: Rows, tokens: Sequence[int] | np.ndarray) -> None:
        """`own` gains the rare ones among a request's tokens."""
        new, own.tokens_seen = np.asarray(tokens[own.tokens_seen :], dtype=np.int64), len(tokens)
        new = new[new < self._vocabulary]
        if len(rare := new[~self._is_common[new]]):
            rare = np.setdiff1d(rare, own.ids.numpy())[: MOST_OWN_TOKENS - len(own.ids)]
        if len(rare):
            own.add(torch.from_numpy(rare))

    def logits(self, hidden: torch.Tensor, own: Rows) -> torch.Tensor:
        """Of the common tokens and then of `own`, for one hidden state."""
        hidden = hidden.float()
        logits = torch.cat([*self._common.logits(hidden), *own.logits(hidden)], dim=1)
        if cap := getattr(self._processor, "soft_cap", None):
            logits = (logits / cap).tanh_().mul_(cap)
        return logits.mul_(getattr(self._processor, "scale", 1))

    def choose(
        self, hidden: torch.Tensor, own: Rows, sampling: Sampling, position: int
    ) -> tuple[int, float]:
        """A token and its probability.

        It draws the noise that the served model's sampler will, so the two often pick alike.
        """
        logits = self.logits(hidden, own)
        ids = torch.cat([self._common.ids, own.ids]) if len(own.ids) else self._common.ids
        if not sampling.temperature:
            place = logits.numpy().argmax()
            return int(ids[place]), float(logits.softmax(1)[0, place].nan_to_num())
        logits /= sampling.temperature
        most = min(sampling.top_k, len(ids)) if sampling.top_k > 0 else len(ids)
        top = torch.tensor([most], dtype=torch.int32), torch.tensor([sampling.top_p]).float()
        torch.ops.lowbit.keep_top_.default(logits, *top)
        by_id = logits.new_full((1, self._vocabulary), -torch.inf).index_copy_(1, ids, logits)
        draw = (
            torch.tensor([x]) for x in (0, float(sampling.temperature), sampling.seed, position)
        )
        row, temperature, seed, place_in_text = draw
        token = int(gumbel_sample(by_id, row, temperature, seed, place_in_text, False, False))
        return token, float((by_id[0, token] - logits.logsumexp(1)).exp().nan_to_num(0, 0))
