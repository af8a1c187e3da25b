"""Gives each of a file's tensors its name and order in the model, and refuses one with none."""

from collections.abc import Mapping
from functools import partial

import gguf
import torch

from vllm_plugin_lowbit.checkpoint.gguf import ollama
from vllm_plugin_lowbit.checkpoint.gguf.container import Container, StoredTensor
from vllm_plugin_lowbit.checkpoint.gguf.places import Biases, Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.rope import FACTOR_TENSORS
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings
from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.formats.gguf.blocks import FLOAT_TYPES
from vllm_plugin_lowbit.formats.gguf.format import BLOCKS, COLUMNS, FACTOR, TYPE

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# For kernels that round activations to 4 bits, and for an FP8 cache. Neither changes a weight.
NOT_OF_WEIGHTS = (".input_scale", ".k_scale", ".v_scale")
# Matrices that llama.cpp's converter may store as one, because they read the same input.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


class Placement:
    """It edits the file's list: fused tensors are split, and a bias left out becomes zeros."""

    def __init__(self, file: Container, family: Family, settings: Settings) -> None:
        self._file, self._family, self._settings = file, family, settings
        self.places: dict[str, Place] = {}  # With transformers' whole names, in the model's order.
        self._skipped = {*FACTOR_TENSORS, *(n for n in file.tensors if n.endswith(NOT_OF_WEIGHTS))}
        ollama.rename_tensors(file)
        self._join_factors()
        chosen = _biases_in(file, family)
        self._biased = {part for each in chosen for part in each.parts}
        self._only_zero = {part for each in chosen for part in each.only_zero}
        # The config's keys for biases.
        self.switches = {each.switch: each in chosen for each in family.biases if each.switch}

        table, root = (settings.vocabulary, settings.hidden), family.root(settings)
        self._add(EMBEDDING, Place(f"{root.embedding}.weight", lambda _: table))
        self._add_all("", root.others, family.outside_layers(settings))
        for layer in range(settings.layers):
            parts = family.layer(settings, layer) if callable(family.layer) else family.layer
            self._add_all(f"blk.{layer}.", f"{root.layers}{layer}.", parts)
        if root.last_norm:
            self._add("output_norm.weight", Place(f"{root.last_norm}.weight", lambda _: table[1:]))
        if HEAD in file.tensors:
            self._add(HEAD, Place("lm_head.weight", lambda _: table))
        self._check_all_placed()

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
            tensors[beside] = _filled(factors.shape, 1)
            self._skipped.add(beside)

    def _add_all(self, stored_prefix: str, prefix: str, parts: Mapping[str, Place]) -> None:
        tensors = self._file.tensors
        shapes = {part: place.shape(self._settings) for part, place in parts.items()}
        self._split_fused(stored_prefix, shapes)
        self._take_rows(stored_prefix, parts)
        for part, place in parts.items():
            stored_name, name = stored_prefix + part, prefix + place.name
            if not place.is_needed:
                self._skipped |= {stored_name + place.endings[0], f"{stored_name}.bias"}
                continue
            self._add(stored_name + place.endings[0], place._replace(name=name + place.endings[1]))
            if part not in self._biased:
                continue
            # A lone row may be stored as a vector, like a norm's weight.
            size = shapes[part][:-1] or ((1,) if place.restore else shapes[part])
            bias = tensors.setdefault(f"{stored_name}.bias", _filled(size, 0))
            if part not in self._only_zero or not bias.data.any():
                own = place._replace(name=f"{name}.bias", shape=partial(_fixed, size), restore=None)
                self._add(f"{stored_name}.bias", own)

    def _split_fused(self, prefix: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Puts views of the parts that `shapes` lists in place of a whole that fits them."""
        tensors = self._file.tensors
        for whole, parts in FUSED.items():
            if whole in shapes or not shapes.keys() >= set(parts):
                continue
            rows = [shapes[part][-2] for part in parts]
            for ending, dimension in ((".weight", -2), (".bias", -1)):
                fused = tensors.get(prefix + whole + ending)
                names = [prefix + part + ending for part in parts]
                if not fused or len(fused.shape) < -dimension or tensors.keys() & names:
                    continue
                if fused.shape[dimension] != sum(rows):
                    continue
                del tensors[prefix + whole + ending]
                unit = fused.data.shape[dimension] // sum(rows)  # A bias is counted in bytes.
                pieces = fused.data.split([count * unit for count in rows], dimension)
                for name, count, data in zip(names, rows, pieces, strict=True):
                    shape = list(fused.shape)
                    shape[dimension] = count
                    tensors[name] = fused._replace(data=data, shape=tuple(shape))

    def _take_rows(self, prefix: str, parts: Mapping[str, Place]) -> None:
        tensors = self._file.tensors
        sources = {part: place.taken_from for part, place in parts.items() if place.taken_from}
        for part, (source, order) in sources.items():
            rows, name = order(self._settings), f"{prefix}{source}.weight"
            whole = tensors.get(name)
            if whole and len(whole.shape) == 2 and whole.shape[0] == len(rows) * len(sources):
                shape = len(rows), whole.shape[1]
                tensors[f"{prefix}{part}.weight"] = whole._replace(
                    data=whole.data[rows], shape=shape
                )
                self._skipped.add(name)

    def _add(self, stored_name: str, place: Place) -> None:
        if stored_name not in self._file.tensors:
            raise self._file.error(f"has no {stored_name}")
        found = self._file.tensors[stored_name].shape
        shape = place.shape(self._settings)
        if found not in (shape, (1, *shape) if place.restore else shape):
            raise self._file.error(
                f"has {stored_name} as {list(found)}, but its metadata needs {list(shape)}"
            )
        self.places[stored_name] = place

    def _check_all_placed(self) -> None:
        drafting = range(self._settings.layers, self._settings.blocks)
        unneeded = (*ollama.NOT_SERVED, *(f"blk.{block}." for block in drafting))
        others = self._file.tensors.keys() - self.places.keys() - self._skipped
        if unused := sorted(name for name in others if not name.startswith(unneeded)):
            fix = "It is a variant of its family that lowbit does not support."
            raise self._file.error(f"has {unused[0]!r:.100}, which would be left unused", fix)

    def tensors(self) -> Tensors:
        """A quantized matrix comes as the tensors that the `Gguf` format reads."""
        for stored_name, place in self.places.items():
            stored = self._in_transformers_order(stored_name)
            kind = torch.tensor([stored.ggml_type.value], device="cpu")
            if place.half:
                if stored.factors is not None:
                    raise self._file.error(f"has factors for the heads of {stored_name}")
                blocks, type_ = (f"{place.name.removesuffix('weight')}{end}" for end in place.half)
                yield type_, kind
                yield blocks, stored.data.flatten(0, 1) if BLOCKS in place.half else stored.data
                continue
            if stored_name.endswith("_exps.bias"):
                for expert, bias in enumerate(self._as_floats(stored_name, stored)):
                    yield place.name.format(expert), bias
                continue
            if len(stored.shape) == 1 or "ffn_gate_inp" in stored_name or place.restore:
                yield place.name, self._as_floats(stored_name, stored)
                continue
            columns = place.columns(self._settings) if place.columns else None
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
                yield f"{layer}.{TYPE}", kind.clone()
                yield f"{layer}.{BLOCKS}", data

    def _as_floats(self, name: str, stored: StoredTensor) -> torch.Tensor:
        values = stored.dequantize()
        if restore := self.places[name].restore:
            values = restore(values)
        elif name.endswith("norm.weight"):
            values -= self._family.norm_offset
        if not values.isfinite().all():
            raise self._file.error(f"holds values that are not finite in {name}")
        return values

    def _in_transformers_order(self, name: str) -> StoredTensor:
        stored = self._file.tensors[name]
        order = row_order(self._family, self._settings, name.split(".")[-2], self.places[name])
        if order is None:
            return stored
        moved = stored.data.view(stored.shape[0], -1).index_select(0, order)
        return stored._replace(data=moved.view(stored.data.shape))


def row_order(family: Family, settings: Settings, part: str, place: Place) -> torch.Tensor | None:
    """Where a file has each of a layer's rows, unless it has them in their order."""
    if place.rows:
        return place.rows(settings)
    if family.pairs_rotated_rows and part in ("attn_q", "attn_k"):
        rows = torch.arange(place.shape(settings)[0], device="cpu")
        return rows.view(-1, settings.head_size // 2, 2).mT.flatten()
    return None


def _biases_in(file: Container, family: Family) -> list[Biases]:
    """Those that every layer gets: the family always has them, or the file stores one of them."""
    stored = {
        part
        for name in file.tensors
        if name.startswith("blk.") and name.endswith(".bias")
        for part in FUSED.get(name.split(".")[-2], name.split(".")[-2:-1])
    }
    return [each for each in family.biases if not each.switch or stored & set(each.parts)]


def _fixed(shape: tuple[int, ...], settings: Settings) -> tuple[int, ...]:
    return shape


def _filled(shape: tuple[int, ...], value: float) -> StoredTensor:
    data = torch.full(shape, value, dtype=torch.float32, device="cpu").view(torch.uint8)
    return StoredTensor(gguf.GGMLQuantizationType.F32, shape, data)
