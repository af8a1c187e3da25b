"""A GGUF file as transformers would have stored it: a config, and tensors under its names."""

import copy
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from vllm_plugin_lowbit.checkpoint.gguf import sampling, unread, vocabulary
from vllm_plugin_lowbit.checkpoint.gguf.container import Container, StoredTensor
from vllm_plugin_lowbit.checkpoint.gguf.families import FAMILIES
from vllm_plugin_lowbit.checkpoint.gguf.placement import EMBEDDING, HEAD, Placement
from vllm_plugin_lowbit.checkpoint.gguf.rope import ambiguous_field, rope_parameters
from vllm_plugin_lowbit.formats.gguf.blocks import FLOAT_TYPES, LOSSLESS
from vllm_plugin_lowbit.formats.gguf.format import BLOCKS, COLUMNS, TYPE

INT8_BYTES = 1 + 2 / 128  # A weight, with its share of a scale.
MOST_NAMED_KEYS = 50
POOLINGS = {-1: None, 0: None, 1: "MEAN", 2: "CLS", 3: "LAST"}  # By `pooling_type`.


def _held_bytes(tensor: StoredTensor) -> int:
    count = torch.Size(tensor.shape).numel()
    if tensor.ggml_type.name not in LOSSLESS:
        return int(count * INT8_BYTES)
    return min(tensor.data.nbytes, 2 * count)  # F32 may become the model's dtype.


class GgufModel:
    """Opening one checks every key, and every tensor's name and shape."""

    def __init__(self, path: Path) -> None:
        self.file = Container(path)
        unread.check_kind_of_file(self.file)
        architecture = str(self.file.metadata.get("general.architecture"))
        kind = (architecture, bool(self.file.metadata.get(f"{architecture}.expert_count")))
        if kind not in FAMILIES:
            known = ", ".join(dict.fromkeys(name for name, _ in FAMILIES))
            what = f"the architecture {architecture!r:.100}{' with experts' * kind[1]}"
            raise self.file.error(f"has {what}", f"From GGUF, lowbit reads: {known}.")
        self.architecture, self.family = architecture, FAMILIES[kind]
        self._check_counts()
        self.settings = self.family.settings.parse(self.file, f"{architecture}.")
        self.is_tied = HEAD not in self.file.tensors
        self.size = sum(tensor.data.nbytes for tensor in self.file.tensors.values())
        self.settings.vocabulary = self.vocabulary_size
        self.settings.tensor_names = frozenset(self.file.tensors)
        placement = Placement(self.file, self.family, self.settings)
        self._places, self.bias_switches = placement.places, placement.switches
        self._config = self._make_config()
        self.pooling = self._read_pooling()
        self._ambiguous = ambiguous_field(self.settings)
        self.unknown_keys = self._check_unread_keys()

    @property
    def vocabulary_size(self) -> int:
        return self.file.tensors[EMBEDDING].shape[0]

    @property
    def held_bytes(self) -> int:
        """What the weights take once they are converted. It errs on the low side."""
        return sum(_held_bytes(self.file.tensors[name]) for name in self._places)

    def config(self, *, pools: bool = False, is_replaced: bool = False) -> dict[str, Any]:
        """`pools` if it will give embeddings, and `is_replaced` if the user has named a config."""
        if self.pooling and not pools:
            raise self.file.error(
                f"has {self._stated('pooling')}, so it gives embeddings and not text",
                "Serve it with --runner pooling.",
            )
        if self._ambiguous and not is_replaced:
            fix = "Name the original model with --hf-config-path."
            raise self.file.error(
                f"has {self._stated(self._ambiguous)}, which lowbit cannot map", fix
            )
        return copy.deepcopy(self._config)

    def _stated(self, field: str) -> str:
        keys = {f"{self.architecture}.{key}" for key in self.settings.keys_of(field)}
        return f"{min(keys & self.file.metadata.keys())} = {getattr(self.settings, field):g}"

    def _read_pooling(self) -> str | None:
        if self.settings.pooling not in POOLINGS:
            fix = "lowbit cannot rank texts from a GGUF. Use the model's safetensors checkpoint."
            raise self.file.error(f"has {self._stated('pooling')}", fix)
        return POOLINGS[self.settings.pooling]

    def _check_unread_keys(self) -> list[str]:
        """It comes after all else that reads the settings."""
        prefix = f"{self.architecture}."
        read = {prefix + key for key in self.settings.keys_read()}
        read |= vocabulary.keys_read(self.file) | sampling.keys_read(self.file)
        return unread.check_unread(self.file, prefix, self.settings, read)

    def _make_config(self) -> dict[str, Any]:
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
            "rope_parameters": rope_parameters(settings, self.file, self.family.rotates_part),
            "tie_word_embeddings": self.is_tied,
            **self.bias_switches,
            "pad_token_id": None,
        }
        return common | self.family.config(settings, common)

    def warning(self) -> str | None:
        """What loading loses: precision, and keys that it does not apply."""
        unknown = ", ".join(f"{key!r:.100}" for key in self.unknown_keys[:MOST_NAMED_KEYS])
        notes = [
            self._rounding_note(),
            unknown
            and f"{self.file.path.name} has keys that lowbit does not apply, so its answers may "
            f"differ from llama.cpp's: {unknown}.",
            vocabulary.template_note(self.file),
        ]
        return " ".join(filter(None, notes)) or None

    def _rounding_note(self) -> str | None:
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
        # On a copy of its own, since to check a key is not to use it.
        s = self.family.settings.parse(self.file, f"{self.architecture}.")
        problems = {
            f"{s.heads} heads over {s.kv_heads} key heads": s.heads % s.kv_heads,
            f"heads of size {s.head_size}": s.head_size % 2 or not s.head_size,
            f"{s.chosen_experts} of {s.experts} experts chosen": s.experts
            and not 0 < s.chosen_experts <= s.experts,
            f"{s.linear_values} values in {s.linear_value_heads} heads over {s.linear_key_heads}": (
                s.linear_values % s.linear_value_heads or s.linear_value_heads % s.linear_key_heads
            ),
            f"{s.drafting_blocks} of {s.blocks} blocks for drafting": s.layers < 1,
            f"a pattern of windows that is not for {s.layers} layers": (
                isinstance(s.window_pattern, list) and len(s.window_pattern) != s.layers
            ),
            f"no {EMBEDDING}": EMBEDDING not in self.file.tensors,
        }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise self.file.error(f"has {found[0]}")
        if "blk.0.ffn_gate.0.weight" in self.file.tensors:
            fix = "Use a file that was converted since April 2024."
            raise self.file.error("stores each expert on its own, a layout that is obsolete", fix)
