"""The runner's part: drafts go into a step, and the sampler keeps those that it would pick."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.states import CPURequestState

from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.serving.cpu.attention.caches import Cache

Sample = Callable[[torch.Tensor, InputBatch], SamplerOutput]
Keep = Callable[[torch.Tensor, torch.Tensor], None]  # Adds a token to each of some requests.


def add_drafts(
    batch: InputBatch, drafts: Mapping[str, Sequence[int]], states: CPURequestState
) -> None:
    """vLLM has left room for them. Each gets logits, as does the token before them."""
    ids, rows = batch.input_ids.numpy(), list[int]()
    for place, name in enumerate(batch.req_ids):
        own, end = drafts.get(name, ()), int(batch.query_start_loc_np[place + 1])
        if own:
            last = states.last_sampled_tokens.numpy()[batch.idx_mapping_np[place], 0]
            ids[end - len(own) - 1 : end] = last, *own
        rows += range(end - len(own) - 1, end)
        batch.cu_num_logits_np[place + 1] = len(rows)  # It shares its memory with the tensor.
    batch.logits_indices = torch.from_numpy(np.array(rows))


def draft_counts(batch: InputBatch) -> np.ndarray:
    return np.diff(batch.cu_num_logits_np) - 1


def sample_while_right(
    logits: torch.Tensor, batch: InputBatch, sample: Sample, keep: Keep
) -> SamplerOutput:
    """Samples one position at a time, of the requests whose drafts have all been right.

    A right draft joins its request before the next position is sampled, so penalties and every
    other setting see what they would in a step of its own. The caller keeps each last token.
    """
    starts, counts = batch.cu_num_logits_np[:-1], draft_counts(batch)
    inputs = batch.input_ids.numpy()[batch.logits_indices.numpy()]
    tokens = np.zeros((batch.num_reqs, counts.max() + 1), dtype=np.int64)
    sampled = np.zeros(batch.num_reqs, dtype=np.int32)
    places, rounds = np.arange(batch.num_reqs), []
    for position in range(tokens.shape[1]):
        rows = starts[places] + position
        own = logits[rows[0], None] if len(rows) == 1 else logits[rows]
        rounds.append((places, rows, output := sample(own, _one_row_each(batch, places, rows))))
        picked = tokens[places, position] = output.sampled_token_ids.numpy()[:, 0]
        sampled[places] += output.num_sampled.numpy()  # 0 in the middle of a prompt.
        is_right = (position < counts[places]) & (picked == inputs[(rows + 1) % len(inputs)])
        if not len(places := places[is_right]):
            break
        keep(torch.from_numpy(batch.idx_mapping_np[places]), torch.from_numpy(picked[is_right]))
    rejected = np.where(sampled > 0, counts + 1 - sampled, 0).astype(np.int32)
    nans = rounds[0][2].num_nans
    for places, _, output in rounds[1:]:
        if nans is not None and output.num_nans is not None:
            nans[places] += output.num_nans
    logprobs = _joined([(rows, each.logprobs_tensors) for _, rows, each in rounds], batch)
    ids, kept, lost = map(torch.from_numpy, (tokens, sampled, rejected))
    return SamplerOutput(ids, logprobs, nans, kept, lost)


def _one_row_each(batch: InputBatch, places: np.ndarray, rows: np.ndarray) -> InputBatch:
    """What the sampler would be given in a step that ends at these rows of the logits."""
    slots, tokens = batch.idx_mapping_np[places], batch.logits_indices.numpy()[rows]
    mapping, starts = torch.from_numpy(slots), np.arange(len(places) + 1, dtype=np.int32)
    lengths = torch.from_numpy(batch.positions.numpy()[tokens].astype(np.int32) + 1)
    return replace(
        batch,
        num_reqs=len(places),
        idx_mapping=mapping,
        idx_mapping_np=slots,
        expanded_idx_mapping=mapping,
        expanded_local_pos=batch.expanded_local_pos[: len(places)],
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        logits_indices=torch.from_numpy(tokens),
        cu_num_logits=torch.from_numpy(starts),
        cu_num_logits_np=starts,
    )


def _joined(
    rounds: Sequence[tuple[np.ndarray, LogprobsTensors | None]], batch: InputBatch
) -> LogprobsTensors | None:
    """A row for each of the logits. The first round has every request, and so is the widest."""
    if (first := rounds[0][1]) is None:
        return None
    starts = batch.cu_num_logits_np.tolist()
    ids, logprobs, ranks = (part.new_zeros(starts[-1], *part.shape[1:]) for part in first[:3])
    logprobs.fill_(-torch.inf)
    for rows, own in rounds:
        if own is not None:
            width = own.logprobs.shape[1]
            ids[rows, :width], logprobs[rows, :width], ranks[rows] = own[:3]
    return LogprobsTensors(ids, logprobs, ranks, starts)


def keep_right_drafts(
    caches: Mapping[str, Cache],
    batch: InputBatch,
    rejected: np.ndarray,
    steps: Mapping[str, Sequences],
) -> None:
    """`steps` has what each layer was given for this batch."""
    counts = draft_counts(batch)
    right, firsts = counts - rejected, np.cumsum(counts) - counts
    if not (right.any() and any(cache.is_recurrent for cache in caches.values())):
        return
    rows = torch.from_numpy(np.concatenate(list(map(np.arange, firsts, firsts + right))))
    starts = torch.from_numpy(np.cumsum([0, *right], dtype=np.int32))
    lengths = batch.seq_lens - torch.from_numpy(rejected)
    for name, cache in caches.items():
        if cache.is_recurrent:
            cache.keep_drafts(rows, Sequences(starts, lengths, steps[name].block_table))
