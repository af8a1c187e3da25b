"""Gives each of a file's tensors its name and order in the model, and refuses one with none."""

import re
from collections.abc import Sequence
from itertools import groupby

import gguf
import torch

from vllm_plugin_lowbit.checkpoint.gguf import ollama
from vllm_plugin_lowbit.checkpoint.gguf.container import Container, StoredTensor
from vllm_plugin_lowbit.checkpoint.gguf.layout import Layout
from vllm_plugin_lowbit.checkpoint.gguf.places import HEAD, Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.rope import FACTOR_TENSORS
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings
from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.formats.gguf.blocks import FLOAT_TYPES
from vllm_plugin_lowbit.formats.gguf.format import BLOCKS, COLUMNS, FACTOR, TYPE

# For kernels that round activations to 4 bits, and for an FP8 cache. Neither changes a weight.
NOT_OF_WEIGHTS = (".input_scale", ".k_scale", ".v_scale")
# Matrices that llama.cpp's converter may store as one, because they read the same input.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
# Parts that a model takes only as floats, though they may have several dimensions.
NEVER_PACKED = re.compile(r"norm|conv(1d)?$|^(ffn_gate_inp|position_embd|token_types|cls)")


class Placement:
    """It edits the file's list: fused tensors are split, and a bias left out becomes zeros."""

    def __init__(self, file: Container, family: Family, settings: Settings, layout: Layout) -> None:
        self._file, self._family = file, family
        self._skipped = {*FACTOR_TENSORS, *(n for n in file.tensors if n.endswith(NOT_OF_WEIGHTS))}
        ollama.rename_tensors(file)
        self._join_factors()
        self._split_fused({place.stored: place.shape for place in layout.places})
        replaced = {each.name for each in layout.alternatives if each.stored in file.tensors}
        self.places: list[Place] = []  # In the model's order.
        for usual in layout.places:
            if usual.name in replaced:
                self.places += [each for each in layout.alternatives if each.name == usual.name]
            elif usual.stored != HEAD or HEAD in file.tensors:
                self.places.append(usual)
        for place in self.places:
            self._check_shape(place)
        drafting = (f"blk.{block}." for block in range(settings.layers, settings.blocks))
        projections = (f"{name}.weight" for name in family.projections)
        self._check_all_placed(*ollama.NOT_SERVED, *drafting, *projections, *family.spare(settings))

    def _join_factors(self) -> None:
        """An NVFP4 matrix has the second level of its scales in a tensor beside it."""
        tensors = self._file.tensors
        for name, matrix in list(tensors.items()):
            beside = name.removesuffix("weight") + "scale"
            if matrix.ggml_type.name != "NVFP4" or beside not in tensors:
                continue
            factors, stack = tensors[beside].dequantize(), torch.Size(matrix.shape[:-2])
            if factors.numel() != stack.numel() or not factors.isfinite().all():
                raise self._file.error(f"needs {stack.numel()} finite factors in {beside!r:.100}")
            tensors[name] = matrix._replace(factors=factors.view(stack))
            # Gemma 4's router has factors of its own under the same name, and they are in these.
            tensors[beside] = _as_stored(torch.ones(factors.shape, device="cpu"))
            self._skipped.add(beside)

    def _split_fused(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Puts views of the parts that `shapes` lists in place of a whole that fits them."""
        tensors = self._file.tensors
        for whole, fused in list(tensors.items()):
            names = parts_in(whole)
            if not names or whole in shapes or tensors.keys() & names or set(names) - shapes.keys():
                continue
            dimension = -1 if whole.endswith(".bias") else -2
            rows = [shapes[name][dimension] for name in names]
            if len(fused.shape) < -dimension or fused.shape[dimension] != sum(rows):
                continue
            del tensors[whole]
            unit = fused.data.shape[dimension] // sum(rows)  # A bias is counted in bytes.
            pieces = fused.data.split([count * unit for count in rows], dimension)
            for name, count, data in zip(names, rows, pieces, strict=True):
                shape = list(fused.shape)
                shape[dimension] = count
                tensors[name] = fused._replace(data=data, shape=tuple(shape))

    def _check_shape(self, place: Place) -> None:
        tensors = self._file.tensors
        is_bias = place.name.endswith(".bias")
        if is_bias and place.stored not in tensors:  # Its weight comes first, and is checked.
            tensors[place.stored] = _as_stored(torch.zeros(place.shape, device="cpu"))
        if place.stored not in tensors:
            raise self._file.error(f"has no {place.stored}")
        found, needed = tensors[place.stored].shape, place.shape
        # The converter adds and drops dimensions of 1, and folds the norm of a state by its groups.
        fits = [size for size in found if size > 1] == [size for size in needed if size > 1]
        if place.part == "ssm_norm":
            fits = (torch.Size(found).numel(),) == needed
        if found != needed and (is_matrix(place) or not fits):
            raise self._file.error(
                f"has {place.stored} as {list(found)}, but its metadata needs {list(needed)}"
            )

    def _check_all_placed(self, *unneeded: str) -> None:
        others = self._file.tensors.keys() - {each.stored for each in self.places} - self._skipped
        if unused := sorted(name for name in others if not name.startswith(unneeded)):
            fix = "It is a variant of its family that lowbit does not support."
            raise self._file.error(f"has {unused[0]!r:.100}, which would be left unused", fix)

    def tensors(self) -> Tensors:
        """A quantized matrix comes as the tensors that the `Gguf` format reads."""
        for _, pieces in groupby(self.places, lambda place: (place.name, place.half)):
            places = list(pieces)
            place, stored = places[0], _joined([self._reordered(each) for each in places])
            if place.half:
                yield from self._half(place, stored)
            elif is_matrix(place):
                yield from _matrices(place, stored)
            elif "{}" in place.name:
                for expert, bias in enumerate(self._as_floats(place, stored)):
                    yield place.name.format(expert), bias
            else:
                yield place.name, self._as_floats(place, stored)

    def _half(self, place: Place, stored: StoredTensor) -> Tensors:
        if stored.factors is not None:
            raise self._file.error(f"has factors for the heads of {place.stored}")
        assert place.half
        blocks, type_ = (place.name.removesuffix("weight") + end for end in place.half)
        yield type_, _type_of(stored)
        yield blocks, stored.data.flatten(0, 1) if BLOCKS in place.half else stored.data

    def _as_floats(self, place: Place, stored: StoredTensor) -> torch.Tensor:
        values = stored.dequantize().view(place.shape)
        if place.part == "ssm_a":
            values = values.neg().log()
        elif place.stored.endswith("norm.weight") and place.part != "ssm_norm":
            values -= self._family.norm_offset
        if not values.isfinite().all():
            raise self._file.error(f"holds values that are not finite in {place.stored}")
        return values

    def _reordered(self, place: Place) -> StoredTensor:
        stored = self._file.tensors[place.stored]
        if not place.rows:
            return stored
        moved = stored.data.view(stored.shape[0], -1).index_select(0, place.rows())
        data = moved.view(-1, *stored.data.shape[1:])
        return stored._replace(data=data, shape=(len(moved), *stored.shape[1:]))


def is_matrix(place: Place) -> bool:
    """Whether it may stay packed."""
    is_weight = len(place.shape) > 1 and place.name.endswith(".weight")
    return is_weight and not NEVER_PACKED.search(place.part)


def parts_in(stored_name: str) -> list[str]:
    """The names of the tensors that one of this name may hold together."""
    front, _, ending = stored_name.rpartition(".")
    layer, _, whole = front.rpartition(".")
    return [f"{layer}.{part}.{ending}" for part in FUSED.get(whole, ())]


def _matrices(place: Place, stored: StoredTensor) -> Tensors:
    columns = place.columns() if place.columns else None
    for expert, data in enumerate(stored.data.view(-1, *stored.data.shape[-2:])):
        layer = place.name.format(expert).removesuffix(".weight")
        if dtype := FLOAT_TYPES.get(stored.ggml_type.name):
            values = data.view(dtype)
            yield f"{layer}.weight", values if columns is None else values[:, columns]
            continue
        if columns is not None and (columns.diff() != 1).any():
            yield f"{layer}.{COLUMNS}", columns.argsort()
        if stored.factors is not None:
            yield f"{layer}.{FACTOR}", stored.factors.flatten()[expert : expert + 1].clone()
        yield f"{layer}.{TYPE}", _type_of(stored)
        yield f"{layer}.{BLOCKS}", data


def _joined(pieces: Sequence[StoredTensor]) -> StoredTensor:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if any(each.ggml_type != first.ggml_type or each.factors is not None for each in pieces):
        return _as_stored(torch.cat([each.dequantize() for each in pieces]))
    shape = (len(pieces) * first.shape[0], *first.shape[1:])
    return first._replace(data=torch.cat([each.data for each in pieces]), shape=shape)


def _type_of(stored: StoredTensor) -> torch.Tensor:
    return torch.tensor([stored.ggml_type.value], device="cpu")


def _as_stored(values: torch.Tensor) -> StoredTensor:
    data = values.float().view(torch.uint8)
    return StoredTensor(gguf.GGMLQuantizationType.F32, tuple(values.shape), data)
