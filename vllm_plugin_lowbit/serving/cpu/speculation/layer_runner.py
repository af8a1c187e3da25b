"""The worker's part of draft layers: it keeps the model's hidden states, and guesses from them.

An MTP layer's keys lie in the model's own blocks of the KV cache, so the prefix cache keeps them
too. Those at a position come from that position's hidden state and the token after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.cpu.input_batch import InputBatch

from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.serving.config import lowbit_config
from vllm_plugin_lowbit.serving.cpu.attention.caches import Step, caches_of, owner_of
from vllm_plugin_lowbit.serving.cpu.planning.trial import Runner, fill_trial_blocks
from vllm_plugin_lowbit.serving.cpu.speculation import MOST_DEPTH
from vllm_plugin_lowbit.serving.cpu.speculation.draft_head import DraftHead, Rows, Sampling, look_up
from vllm_plugin_lowbit.serving.cpu.speculation.layer_networks import PREFIX, Assistant, MtpLayer
from vllm_plugin_lowbit.serving.cpu.speculation.verification import draft_counts
from vllm_plugin_lowbit.serving.layers.embedding import heads_and_embeddings
from vllm_plugin_lowbit.step_plan import CacheGroup, Trial, make_plan

MOST_TOKENS = 384  # In one pass.
# Keys are written for so many tokens at once, which is always before their block is shared.
WRITTEN_TOGETHER = 16
SMALL_BYTE = 0x3C  # In every dtype that a cache can have.
ONE_SEQUENCE = Step(prompt_lengths=np.ones(1, dtype=int), drafts=np.zeros(1, dtype=int))


@dataclass
class Progress:
    """One request's."""

    own_rows: Rows
    end: int = 0  # The position after the last hidden state.
    hidden: list[torch.Tensor] = field(default_factory=list)  # From the first without keys.
    # Since the last step: each token that the layers were given, and their results.
    chain: list[tuple[int, list[torch.Tensor]]] = field(default_factory=list)


class LayerRunner:
    def __init__(self, runner: Runner, network: MtpLayer | Assistant) -> None:
        self.network, self._runner = network, runner
        _, embeddings = heads_and_embeddings(runner.model)
        self._width = runner.model_config.get_hidden_size()
        self._embedding = next(x for x in embeddings if x.embedding_dim == self._width)
        owner = runner.model if network.has_own_cache else network
        usual = lowbit_config(runner.vllm_config).usual_tokens
        self.head = DraftHead(owner, runner.vocab_size, usual)
        caches = caches_of(runner.vllm_config)
        self._caches = {name: cache for name, cache in caches.items() if name.startswith(PREFIX)}
        self._requests: dict[str, Progress] = {}

    def make_plan(self) -> None:
        """The KV cache must be unused."""
        groups = enumerate(self._runner.kv_cache_config.kv_cache_groups)
        numbers = {name: number for number, group in groups for name in group.layer_names}
        self._group_of = {
            name: numbers[owner_of(name, self._runner.vllm_config)] for name in self._caches
        }
        self._groups = sorted(set(self._group_of.values()))
        try:
            self._plan = make_plan(self._trial, self.network, MOST_TOKENS)
        finally:
            fill_trial_blocks(self._runner, 0)

    def note_step(
        self, batch: InputBatch, hidden: torch.Tensor, sampled: Sequence[Sequence[int]]
    ) -> None:
        """Call it once the sampled tokens have joined their requests."""
        rows, positions = batch.query_start_loc_np.tolist(), batch.positions.tolist()
        steps = zip(batch.req_ids, rows, rows[1:], draft_counts(batch), sampled, strict=False)
        for name, first, stop, drafts, tokens in steps:
            stop -= int(drafts) + 1 - len(tokens) if tokens else 0
            if (progress := self._requests.get(name)) is None:
                progress = self._requests[name] = Progress(self.head.no_rows())
            progress.end, progress.chain = positions[stop - 1] + 1, []
            if not self.network.has_own_cache:
                progress.hidden = [hidden[stop - 1 : stop].clone()]
                continue
            progress.hidden.append(hidden[first:stop])
            if progress.end // WRITTEN_TOGETHER > positions[first] // WRITTEN_TOGETHER:
                self._catch_up(self._runner.req_states.req_id_to_index[name], progress, False)

    def forget(self, request: str) -> None:
        self._requests.pop(request, None)

    def guess(
        self, request: str, length: int, drafts: Sequence[int], sampling: Sampling
    ) -> tuple[int, float] | None:
        """The token after `drafts`, which follow the request's `length` tokens, and its chance."""
        progress = self._requests.get(request)
        if progress is None or progress.end + 1 != length or len(drafts) >= MOST_DEPTH:
            return None
        index, chain = self._runner.req_states.req_id_to_index[request], progress.chain
        if not self._owns(index, progress.end + len(drafts) * self.network.has_own_cache):
            return None
        if not chain:
            chain.append((-1, self._catch_up(index, progress, True)))
        for depth, token in enumerate(drafts, 1):
            if depth == len(chain) or chain[depth][0] != token:
                # An assistant stays where it is, since it adds no keys.
                end = progress.end + depth * self.network.has_own_cache
                step = self._step(index, torch.tensor([token]), chain[depth - 1][1][-1], end)
                chain[depth:] = [(token, self._plan.run(*step))]
        self.head.follow(progress.own_rows, self._tokens(index)[:length].numpy())
        hidden = chain[len(drafts)][1][0]
        return self.head.choose(hidden, progress.own_rows, sampling, length - 1 + len(drafts))

    def _owns(self, index: int, tokens: int) -> bool:
        """Past its blocks, a request would write into another's."""
        tables = self._runner.block_tables
        sizes = (tables.num_blocks_np[g, index] * tables.block_sizes[g] for g in self._groups)
        return tokens <= min(self._runner.max_model_len - 1, *sizes)

    def _tokens(self, index: int) -> torch.Tensor:
        return self._runner.req_states.all_token_ids[index]

    def _catch_up(self, index: int, progress: Progress, has_results: bool) -> list[torch.Tensor]:
        """Writes the keys that are missing. The last hidden state stays, for a first guess."""
        hidden = torch.cat(progress.hidden)
        progress.hidden, end = [hidden[-1:].clone()], progress.end - len(hidden)
        for rows in hidden.split(MOST_TOKENS):
            end += len(rows)
            step = self._step(index, self._tokens(index)[end - len(rows) + 1 : end + 1], rows, end)
            if has_results and end == progress.end:
                last = torch.tensor([len(rows) - 1]) if len(rows) > 1 else None
                return [result[-1:] for result in self._plan.run(*step, last)]
            self._plan.fill_caches(*step)
        return []

    def _step(
        self, index: int, tokens: torch.Tensor, hidden: torch.Tensor, end: int
    ) -> tuple[list[torch.Tensor], list[CacheGroup]]:
        tables = self._runner.block_tables.block_tables
        return self._inputs([tables[g][index, None] for g in self._groups], tokens, hidden, end)

    def _inputs(
        self, tables: list[torch.Tensor], tokens: torch.Tensor, hidden: torch.Tensor, end: int
    ) -> tuple[list[torch.Tensor], list[CacheGroup]]:
        for cache in self._caches.values():
            cache.begin_step(ONE_SEQUENCE)
        positions, groups = np.arange(end - len(tokens), end), []
        sizes = torch.tensor([0, len(tokens), end], dtype=torch.int32)
        for group, table in zip(self._groups, tables, strict=True):
            size = self._runner.block_tables.block_sizes[group]
            slots = table.numpy()[0, positions // size].astype(np.int64) * size + positions % size
            groups.append(CacheGroup(torch.from_numpy(slots), sizes[:2], sizes[2:], table))
        # A picture's placeholders may lie past the vocabulary.
        embedded = look_up(self._embedding, tokens.long() % self._runner.vocab_size)
        positions += not self.network.has_own_cache  # An assistant asks from the token's place.
        return [embedded, hidden, torch.from_numpy(positions)], groups

    def _trial(self, count: int) -> Trial:
        runner, random = self._runner, torch.Generator().manual_seed(count)
        fill_trial_blocks(runner, SMALL_BYTE)
        tokens = torch.randint(runner.vocab_size, [count], generator=random)
        hidden = torch.randn(count, self._width, generator=random).to(runner.dtype)
        tables = [torch.tensor([[1 + group]], dtype=torch.int32) for group in self._groups]
        inputs, groups = self._inputs(tables, tokens, hidden, count)
        by_layer = {name: groups[self._groups.index(g)] for name, g in self._group_of.items()}
        steps: Any = {name: Sequences(*group[1:4]) for name, group in by_layer.items()}
        slots = {name: group.slots for name, group in by_layer.items()}

        def forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
            with set_forward_context(steps, runner.vllm_config, count, slot_mapping=slots):
                return self.network(*tensors)

        return Trial(forward, inputs, groups)
