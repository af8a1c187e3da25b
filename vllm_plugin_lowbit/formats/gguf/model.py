"""A GGUF file as transformers would have stored it: a config, and tensors under its names."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from vllm_plugin_lowbit.formats.gguf.blocks import FLOAT_TYPES, LOSSLESS
from vllm_plugin_lowbit.formats.gguf.container import Container, StoredTensor
from vllm_plugin_lowbit.formats.gguf.families import FAMILIES
from vllm_plugin_lowbit.formats.gguf.format import BLOCKS, COLUMNS, TYPE
from vllm_plugin_lowbit.formats.gguf.fused import split_fused
from vllm_plugin_lowbit.formats.gguf.places import Place
from vllm_plugin_lowbit.formats.gguf.rope import FACTOR_TENSORS, rope_parameters
from vllm_plugin_lowbit.formats.gguf.settings import UNMAPPED

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
VISION = ("v.", "mm.")  # Ollama keeps these in the same file. Only text is served.
INT8_BYTES = 1 + 2 / 128  # A weight, with its share of a scale.

Parsed = TypeVar("Parsed", bound=BaseModel)


def parse_metadata(
    model: type[Parsed],
    file: Container,
    prefix: str,
    implied: Callable[[dict], dict] = lambda found: {},
) -> Parsed:
    found = {
        key[len(prefix) :]: value for key, value in file.metadata.items() if key.startswith(prefix)
    }
    try:
        return model.model_validate(implied(found) | found)
    except ValidationError as error:
        first = error.errors()[0]
        key = f"{prefix}{first['loc'][0]}"
        if first["type"] == "missing":
            raise file.error(f"has no {key}") from None
        fix = "It is damaged, or uses something that lowbit does not support."
        raise file.error(f"has {key} = {first['input']!r:.100}: {first['msg']}", fix) from None


def _held_bytes(tensor: StoredTensor) -> int:
    count = torch.Size(tensor.shape).numel()
    if tensor.ggml_type.name not in LOSSLESS:
        return int(count * INT8_BYTES)
    return min(tensor.data.nbytes, 2 * count)  # F32 may become the model's dtype.


class GgufModel:
    """Opening one checks every tensor's name and shape, so a model is never built on bad sizes."""

    def __init__(self, path: Path) -> None:
        self.file = Container(path)
        architecture = str(self.file.metadata.get("general.architecture"))
        kind = (architecture, bool(self.file.metadata.get(f"{architecture}.expert_count")))
        if kind not in FAMILIES:
            known = ", ".join(dict.fromkeys(name for name, _ in FAMILIES))
            what = f"the architecture {architecture!r:.100}{' with experts' * kind[1]}"
            raise self.file.error(f"has {what}", f"From GGUF, lowbit reads: {known}.")
        self.architecture, self.family = architecture, FAMILIES[kind]
        self.settings = parse_metadata(
            self.family.settings, self.file, f"{architecture}.", self.family.implied_keys
        )
        self.is_tied = HEAD not in self.file.tensors
        self.size = sum(tensor.data.nbytes for tensor in self.file.tensors.values())
        self._check_counts()
        self.settings.vocabulary = self.vocabulary_size
        self.settings.tensor_names = frozenset(self.file.tensors)
        self._places = self._place_tensors()

    @property
    def vocabulary_size(self) -> int:
        return self.file.tensors[EMBEDDING].shape[0]

    @property
    def held_bytes(self) -> int:
        """What the weights take once they are converted. It errs on the low side."""
        return sum(_held_bytes(self.file.tensors[name]) for name in self._places)

    def config(self) -> dict[str, Any]:
        for name, harmless in UNMAPPED.items():
            key = f"{self.architecture}.{name}"
            if (value := self.file.metadata.get(key)) not in (None, *harmless):
                fix = "Name the original model with --hf-config-path."
                raise self.file.error(f"has {key} = {value!r:.100}, which lowbit cannot map", fix)
        settings = self.settings
        common = {
            "model_type": self.family.model_type,
            "architectures": [self.family.architecture],
            "dtype": "bfloat16",
            "vocab_size": self.vocabulary_size,
            "hidden_size": settings.hidden,
            "intermediate_size": settings.inner or settings.expert_inner,
            "num_hidden_layers": settings.layers,
            "num_attention_heads": settings.heads,
            "num_key_value_heads": settings.kv_heads,
            "head_dim": settings.head_size,
            "max_position_embeddings": settings.context,
            "rms_norm_eps": settings.epsilon,
            "rope_parameters": rope_parameters(settings, self.file),
            "tie_word_embeddings": self.is_tied,
            "attention_bias": "blk.0.attn_output.bias" in self.file.tensors,
            "pad_token_id": None,
        }
        return common | self.family.config(settings, common)

    def lossy_note(self) -> str | None:
        lossy = [t for t in self.file.tensors.values() if t.ggml_type.name not in LOSSLESS]
        if not lossy:
            return None
        types = ", ".join(
            f"{count} x {name}" for name, count in Counter(t.ggml_type.name for t in lossy).items()
        )
        stored = sum(tensor.data.numel() for tensor in lossy)
        rounded = sum(torch.Size(tensor.shape).numel() for tensor in lossy) * INT8_BYTES
        return (
            f"{types} will be rounded to int8, at {rounded / 1e6:.1f} MB in place of "
            f"{stored / 1e6:.1f} MB, int8's speed, and an added error of under 1% a matrix."
        )

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A quantized matrix comes as the tensors that the `Gguf` format reads."""
        for stored_name, place in self._places.items():
            stored = self._in_transformers_order(stored_name)
            if stored_name.endswith("_exps.bias"):
                for expert, bias in enumerate(self._as_floats(stored_name, stored)):
                    yield place.name.format(expert), bias
                continue
            if len(stored.shape) == 1 or "ffn_gate_inp" in stored_name or place.restore:
                yield place.name, self._as_floats(stored_name, stored)
                continue
            columns = place.columns(self.settings) if place.columns else None
            for expert, data in enumerate(stored.data.view(-1, *stored.data.shape[-2:])):
                layer = place.name.format(expert).removesuffix(".weight")
                if dtype := FLOAT_TYPES.get(stored.ggml_type.name):
                    values = data.view(dtype)
                    yield f"{layer}.weight", values if columns is None else values[:, columns]
                    continue
                if columns is not None and (columns.diff() != 1).any():
                    yield f"{layer}.{COLUMNS}", columns.argsort()
                yield f"{layer}.{TYPE}", torch.tensor([stored.ggml_type.value], device="cpu")
                yield f"{layer}.{BLOCKS}", data

    def _as_floats(self, name: str, stored: StoredTensor) -> torch.Tensor:
        values = stored.dequantize()
        if restore := self._places[name].restore:
            values = restore(values)
        elif name.endswith("norm.weight"):
            values -= self.family.norm_offset
        if not values.isfinite().all():
            raise self.file.error(f"holds values that are not finite in {name}")
        return values

    def _in_transformers_order(self, name: str) -> StoredTensor:
        stored = self.file.tensors[name]
        if order := self._places[name].rows:
            moved = stored.data.view(stored.shape[0], -1)[order(self.settings)]
            return stored._replace(data=moved.view(stored.data.shape))
        if not self.family.pairs_rotated_rows or name.split(".")[-2] not in ("attn_q", "attn_k"):
            return stored
        rows = stored.data.view(
            -1, self.settings.head_size // 2, 2, stored.data.numel() // stored.shape[0]
        )
        return stored._replace(data=rows.transpose(1, 2).reshape(stored.data.shape))

    def _check_counts(self) -> None:
        s = self.settings
        problems = {
            f"{s.heads} heads over {s.kv_heads} key heads": s.heads % s.kv_heads,
            f"heads of size {s.head_size}": s.head_size % 2 or not s.head_size,
            f"{s.chosen_experts} of {s.experts} experts chosen": s.experts
            and not 0 < s.chosen_experts <= s.experts,
            f"{s.linear_values} values in {s.linear_value_heads} heads over {s.linear_key_heads}": (
                s.linear_values % s.linear_value_heads or s.linear_value_heads % s.linear_key_heads
            ),
            f"{s.drafting_blocks} of {s.blocks} blocks for drafting": s.layers < 1,
            f"no {EMBEDDING}": EMBEDDING not in self.file.tensors,
        }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise self.file.error(f"has {found[0]}")
        if "blk.0.ffn_gate.0.weight" in self.file.tensors:
            fix = "Use a file that was converted since April 2024."
            raise self.file.error("stores each expert on its own, a layout that is obsolete", fix)

    def _place_tensors(self) -> dict[str, Place]:
        """With transformers' whole name for each of the file's, in the order of the model."""
        places: dict[str, Place] = {}
        settings, family = self.settings, self.family

        def add(stored_name: str, place: Place, dimensions: int | None = None) -> None:
            if stored_name not in self.file.tensors:
                raise self.file.error(f"has no {stored_name}")
            found, shape = self.file.tensors[stored_name].shape, place.shape(settings)[:dimensions]
            if found not in (shape, (1, *shape) if place.restore else shape):
                raise self.file.error(
                    f"has {stored_name} as {list(found)}, but its metadata needs {list(shape)}"
                )
            places[stored_name] = place

        table = (self.vocabulary_size, settings.hidden)
        add(EMBEDDING, Place("model.embed_tokens.weight", lambda _: table))
        skipped = set(FACTOR_TENSORS)

        def add_all(stored_prefix: str, prefix: str, parts: Mapping[str, Place]) -> None:
            shapes = {part: place.shape(settings) for part, place in parts.items()}
            split_fused(self.file.tensors, stored_prefix, shapes)
            for part, place in parts.items():
                stored_name, name = stored_prefix + part, prefix + place.name
                if not place.is_needed:
                    skipped.add(stored_name + place.endings[0])
                    continue
                add(stored_name + place.endings[0], place._replace(name=name + place.endings[1]))
                if place.may_have_bias and f"{stored_name}.bias" in self.file.tensors:
                    add(f"{stored_name}.bias", place._replace(name=f"{name}.bias"), dimensions=-1)

        add_all("", "model.", family.outside_layers(settings))
        for layer in range(settings.layers):
            parts = family.layer(settings, layer) if callable(family.layer) else family.layer
            add_all(f"blk.{layer}.", f"model.layers.{layer}.", parts)
        add("output_norm.weight", Place("model.norm.weight", lambda _: table[1:]))
        if not self.is_tied:
            add(HEAD, Place("lm_head.weight", lambda _: table))
        others = self.file.tensors.keys() - places.keys() - skipped
        unneeded = (
            *VISION,
            *(f"blk.{block}." for block in range(settings.layers, settings.blocks)),
        )
        if unused := sorted(name for name in others if not name.startswith(unneeded)):
            fix = f"It is damaged, or a kind of {self.architecture} that lowbit does not support."
            raise self.file.error(f"has {unused[0]!r:.100}, which would be left unused", fix)
        return places
