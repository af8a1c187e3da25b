"""Writes a GGUF file again, with an adapter added to its matrices."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from vllm_plugin_lowbit.checkpoint.adapters.factors import Factors, plain_name
from vllm_plugin_lowbit.checkpoint.gguf.adapter_layout import Share, stored_factors
from vllm_plugin_lowbit.checkpoint.gguf.container import Container, StoredTensor
from vllm_plugin_lowbit.checkpoint.gguf.places import EMBEDDING, HEAD
from vllm_plugin_lowbit.checkpoint.gguf.writing import CopyingWriter, NewTensor, write_gguf
from vllm_plugin_lowbit.checkpoint.mapped_pages import MappedPages
from vllm_plugin_lowbit.formats.gguf.format import KEY_BLOCKS
from vllm_plugin_lowbit.formats.merged_rounding import merged_runs
from vllm_plugin_lowbit.formats.rounding import is_ordinary

Kind = gguf.GGMLQuantizationType
KINDS = {"int8": Kind.Q8_0, "int4": Kind.Q4_0, "keep": Kind.F16}
BLOCK_COLUMNS = 32
LARGEST = torch.finfo(torch.float16).max  # Of a value, or of a block's scale.


def write_merged(
    path: Path,
    file: Container,
    matrices: Mapping[str, list[Share]],
    factors: Mapping[str, Factors],
    kind: Kind,
) -> Counter[str]:
    """Returns how many matrices were written anew in each type."""
    sources = dict(file.as_stored)
    if HEAD not in sources and matrices.keys() & {EMBEDDING, HEAD}:  # They differ from now on.
        sources[HEAD] = sources[EMBEDDING]
    for name in matrices:
        if sources[name].ggml_type == Kind.NVFP4:  # Its factor goes into the new values.
            beside = sources.pop(name.removesuffix("weight") + "scale", None)
            sources[name] = sources[name]._replace(factors=beside and beside.dequantize().view(()))
    pages = MappedPages(each.data for each in sources.values())

    def make(name: str, own_kind: Kind) -> np.ndarray:
        pages.release()
        if name not in matrices:
            return sources[name].data.numpy()

        def round_rows(values: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
            if not values.abs().max() < LARGEST:
                fix = "If the adapter's training diverged, use an earlier checkpoint."
                raise file.error(f"would get values in {name} that are not finite", fix)
            blocks = gguf.quantize(values.numpy(), own_kind)
            return blocks, torch.from_numpy(gguf.dequantize(blocks, own_kind))

        own_factors = _factors_by_head(sources[name], matrices[name], factors)
        heads = sources[name].data.view(len(own_factors), -1, sources[name].data.shape[-1])
        runs = (
            merged_runs(partial(_rows, sources[name], head), *own, round_rows)
            for head, own in zip(heads, own_factors, strict=True)
        )
        return np.concatenate([blocks for run in runs for blocks in run])

    kinds = {name: _kind_for(name, sources[name], matrices[name], kind) for name in matrices}
    tensors, sizes = [], Counter[Kind | None]()
    for name, source in sources.items():
        own_kind: Any = kinds.get(name, source.ggml_type)
        tensors.append(NewTensor(name, own_kind, source.shape, partial(make, name, own_kind)))
        sizes[kinds.get(name)] += torch.Size(source.shape).numel()
    writer = CopyingWriter(path, file)
    if 2 * sizes[kind] > sizes.total():
        writer.kv_data[0].pop(gguf.Keys.General.FILE_TYPE, None)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.name}"])
    write_gguf(writer, tensors)
    return Counter(each.name for each in kinds.values())


def _kind_for(name: str, stored: StoredTensor, shares: list[Share], asked: Kind) -> Kind:
    """As on load, the most sensitive matrices are spared."""
    if name in (EMBEDDING, HEAD):
        asked = Kind.Q8_0 if asked == Kind.Q4_0 else asked
    elif not any(is_ordinary(share.layer) for share in shares):
        return Kind.F32
    return Kind.F16 if stored.shape[-1] % BLOCK_COLUMNS else asked


def _rows(stored: StoredTensor, data: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return stored._replace(
        data=data[start:stop], shape=(stop - start, stored.shape[-1])
    ).dequantize()


def _factors_by_head(
    stored: StoredTensor, shares: list[Share], factors: Mapping[str, Factors]
) -> list[Factors]:
    """Only a half of `kv_b_proj` has a matrix for each head, and that of the keys is turned."""
    if not (half := shares[0].place.half):
        return [stored_factors(shares, factors)]
    down, up = factors[plain_name(shares[0].layer)]
    heads = up.chunk(stored.shape[0])
    if KEY_BLOCKS in half:
        return [Factors(head[: stored.shape[2]].T, down.T) for head in heads]
    return [Factors(down, head[-stored.shape[1] :]) for head in heads]
