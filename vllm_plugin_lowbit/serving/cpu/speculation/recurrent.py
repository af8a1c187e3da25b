"""Drafts in a model with a recurrent state, which cannot be rolled back as a KV cache can.

So drafts leave the state alone. Each layer saves their inputs, to take in the right ones later.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.cpu.input_batch import InputBatch

from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.serving.cpu.speculation.verification import draft_counts


def recurrent_layers(model: torch.nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, "take_in_drafts")]


def announce_drafts(layers: Sequence[Any], batch: InputBatch) -> None:
    counts = draft_counts(batch)
    for layer in layers:
        layer.drafts.numpy()[: len(counts)] = counts


def take_in_right_drafts(
    layers: Sequence[Any], batch: InputBatch, rejected: np.ndarray, steps: Mapping[str, Sequences]
) -> None:
    """`steps` has what each layer was given for this batch."""
    counts = draft_counts(batch)
    right, firsts = counts - rejected, np.cumsum(counts) - counts
    if not right.any():
        return
    rows = torch.from_numpy(np.concatenate(list(map(np.arange, firsts, firsts + right))))
    starts = torch.from_numpy(np.cumsum([0, *right], dtype=np.int32))
    lengths = batch.seq_lens - torch.from_numpy(rejected)
    for layer in layers:
        layer.take_in_drafts(rows, Sequences(starts, lengths, steps[layer.prefix].block_table))
