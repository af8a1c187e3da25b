"""A GGUF file as a checkpoint: the config, the tokenizer and the tensors that it stands for."""

import copy
import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerFast

from vllm_plugin_lowbit.checkpoint.gguf import originals, sampling, unread, vocabulary
from vllm_plugin_lowbit.checkpoint.gguf.container import Container, StoredTensor
from vllm_plugin_lowbit.checkpoint.gguf.families import FAMILIES
from vllm_plugin_lowbit.checkpoint.gguf.layout import Layout
from vllm_plugin_lowbit.checkpoint.gguf.model_config import BIAS_SWITCHES, model_config
from vllm_plugin_lowbit.checkpoint.gguf.placement import Placement
from vllm_plugin_lowbit.checkpoint.gguf.places import EMBEDDING, HEAD
from vllm_plugin_lowbit.checkpoint.gguf.projections import read_projections, write_projections
from vllm_plugin_lowbit.checkpoint.gguf.rope import ambiguous_field, rope_parameters
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings
from vllm_plugin_lowbit.checkpoint.gguf.tokenizer import build_tokenizer
from vllm_plugin_lowbit.checkpoint.kinds import Contents, LoneFile, Store
from vllm_plugin_lowbit.checkpoint.model_config import SUPPRESSED
from vllm_plugin_lowbit.checkpoint.text_files import GENERATION
from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.formats.gguf.format import Gguf
from vllm_plugin_lowbit.installation import version_of

MOST_NAMED_KEYS = 50
POOLINGS = {-1: None, 0: None, 1: "MEAN", 2: "CLS", 3: "LAST"}  # By `pooling_type`.
RANKING = 4


def _held_bytes(tensor: StoredTensor) -> int:
    count = torch.Size(tensor.shape).numel()
    return min(tensor.data.nbytes, 2 * count)  # F32 may become the model's dtype.


class GgufModel(LoneFile):
    """Opening one checks every key, and every tensor's name and shape."""

    def __init__(self, path: Path) -> None:
        self.file = Container(path)
        unread.check_kind_of_file(self.file)
        architecture = self.file.architecture
        kind = (architecture, bool(self.file.metadata.get(f"{architecture}.expert_count")))
        if kind not in FAMILIES:
            known = ", ".join(sorted({name for name, _ in FAMILIES}))
            what = f"the architecture {architecture!r:.100}{' with experts' * kind[1]}"
            fix = f"{originals.prospects(self.file)} From GGUF, lowbit reads: {known}."
            raise self.file.error(f"has {what}", fix)
        self._prefix, self.family = f"{architecture}.", FAMILIES[kind]
        self._check_counts()
        self.settings = self._read_settings()
        self.is_tied = HEAD not in self.file.tensors
        self.stored_bytes = sum(tensor.data.nbytes for tensor in self.file.tensors.values())
        self.settings.vocabulary = self.file.tensors[EMBEDDING].shape[0]
        self.settings.shapes = {name: tensor.shape for name, tensor in self.file.tensors.items()}
        if obstacle := self.settings.obstacle():
            raise self.file.error(obstacle, "Use the model's safetensors checkpoint.")
        rope = rope_parameters(self.settings, self.file, self.family.rotates_part)
        self._config = model_config(self.family, self.settings, rope)
        self.placement = Placement(self.file, self.family, self.settings, self._layout())
        placed = {place.stored for place in self.placement.places}
        self.held_bytes = sum(_held_bytes(self.file.tensors[name]) for name in placed)
        self.pooling = self._read_pooling()
        self.pools = self.family.is_encoder or self.pooling is not None
        self._ambiguous = ambiguous_field(self.settings)
        # Last, since all the above read settings.
        self.unknown_keys = unread.check_unread(self.file, self.settings)

    def read(self) -> Contents:
        config = AutoConfig.for_model(**self.config() | self.token_ids)
        generation = GenerationConfig(**self.token_ids | sampling.sampling_defaults(self.file))
        return Contents(config, generation, Gguf(), dict(self.tensors()), self.warning())

    def files(self) -> list[Path]:
        return self.file.files

    def tensors(self) -> Tensors:
        return self.placement.tensors()

    def tokenizer(self) -> PreTrainedTokenizerFast:
        tokenizer = build_tokenizer(self.file, self.settings)
        tokenizer.name_or_path = str(self.files()[0].absolute())
        return tokenizer

    def end_tokens(self) -> int | list[int] | None:
        return self.token_ids.get("eos_token_id")

    def overrides(self) -> dict[str, Any]:
        suppressed = self.token_ids.get("suppress_tokens")
        return {
            "quantization_config": {"quant_method": Gguf.quant_method},
            "tie_word_embeddings": self._config["tie_word_embeddings"],
            **{key: self._config[key] for key in BIAS_SWITCHES if key in self._config},
        } | ({SUPPRESSED: suppressed} if suppressed else {})

    def config_files(self, named_config: str | None, pools: bool) -> dict[str, dict[str, Any]]:
        config = self.config(pools=pools, is_replaced=bool(named_config))
        ids = {key: value for key, value in self.token_ids.items() if key != "suppress_tokens"}
        generation = ids | sampling.sampling_defaults(self.file)
        return {"config.json": config | ids, GENERATION: generation}

    def config_folder(self, named_config: str | None, pools: bool, store: Store) -> str:
        files = self.config_files(named_config, pools)
        matrices = read_projections(self.file, self.family.projections, self.settings.hidden)

        def write(folder: Path) -> None:
            for name, content in files.items():
                (folder / name).write_text(json.dumps(content))
            write_projections(folder, matrices)

        digests = [hashlib.sha256(matrix.numpy().data).hexdigest() for matrix in matrices]
        return store((files, digests), write)

    def tokenizer_sources(self) -> object:
        """It is written again when its keys change, or the code that builds it."""
        sources = sorted(Path(__file__).parent.rglob("*.py"))
        code = [source.read_bytes() for source in sources], version_of("transformers")
        prefixes = ("tokenizer.", self._prefix)
        keys = {key: each for key, each in self.file.metadata.items() if key.startswith(prefixes)}
        return code, keys, self.settings.vocabulary

    def tokenizer_folder(self, named_config: str | None, store: Store) -> str:
        return store(self.tokenizer_sources(), self.save_tokenizer)

    def save_tokenizer(self, folder: Path) -> None:
        self.tokenizer().save_pretrained(folder)
        # Loaders want a model type beside it. Some would swap in their own class, but not this one.
        (folder / "config.json").write_text('{"model_type": "llama"}')

    @cached_property
    def token_ids(self) -> dict[str, Any]:
        return vocabulary.token_ids(self.file, self.settings)

    def config(self, *, pools: bool = False, is_replaced: bool = False) -> dict[str, Any]:
        """`pools` if it will give embeddings, and `is_replaced` if the user has named a config."""
        if self.pools and not pools:
            cause = self._stated("pooling") if self.pooling else "no causal mask"
            problem = f"has {cause}, so it gives embeddings or scores and not text"
            raise self.file.error(problem, "Only vLLM runs it, under --runner pooling or auto.")
        if self._ambiguous and not is_replaced:
            fix = "Name the original model with --hf-config-path."
            raise self.file.error(
                f"has {self._stated(self._ambiguous)}, which lowbit cannot map", fix
            )
        return copy.deepcopy(self._config)

    def _stated(self, field: str) -> str:
        keys = {self._prefix + key for key in self.settings.keys_of(field)}
        return f"{min(keys & self.file.metadata.keys())} = {getattr(self.settings, field):g}"

    def _read_pooling(self) -> str | None:
        if self.settings.pooling == RANKING and self.settings.labels:
            return None
        if self.settings.pooling not in POOLINGS:
            fix = "From a GGUF, only BERT's kin rank texts. Use the model's safetensors checkpoint."
            raise self.file.error(f"has {self._stated('pooling')}", fix)
        return POOLINGS[self.settings.pooling]

    def _read_settings(self) -> Settings:
        return self.family.settings.parse(self.file, self._prefix, self.family.assumes)

    def _layout(self) -> Layout:
        try:
            return Layout(self.file.architecture, self.family, self._config)
        except Exception as error:  # Each family checks its config in its own way.
            problem = f"describes a model that transformers cannot build ({error!s:.300})"
            raise self.file.error(problem) from None

    def warning(self) -> str | None:
        """What loading loses: keys that it does not apply, and a template that it lacks."""
        unknown = ", ".join(f"{key!r:.100}" for key in self.unknown_keys[:MOST_NAMED_KEYS])
        notes = [
            unknown
            and f"{self.file.path.name} has keys that lowbit does not apply, so its answers may "
            f"differ from llama.cpp's: {unknown}.",
            vocabulary.template_note(self.file),
            self._pooling_note(),
        ]
        return " ".join(filter(None, notes)) or None

    def _pooling_note(self) -> str | None:
        if not self.pools or self.pooling or self.settings.labels:
            return None
        return (
            f"{self.file.path.name} does not say how to pool its tokens, so vLLM chooses. To "
            "choose yourself, give --pooler-config."
        )

    def _check_counts(self) -> None:
        # On a copy of its own, since to check a key is not to use it.
        s = self._read_settings()
        problems = {
            f"{s.heads} heads over {s.kv_heads} key heads": s.heads % s.kv_heads,
            f"heads of size {s.head_size}": s.head_size % 2 or not s.head_size,
            f"{s.chosen_experts} of {s.experts} experts chosen": s.experts
            and not 0 < s.chosen_experts <= s.experts,
            f"{s.linear_values} values in {s.linear_value_heads} heads over {s.linear_key_heads}": (
                s.linear_values % s.linear_value_heads or s.linear_value_heads % s.linear_key_heads
            ),
            f"{s.drafting_blocks} of {s.blocks} blocks for drafting": s.layers < 1,
            f"a pattern of windows or of RoPE that is not for {s.layers} layers": any(
                isinstance(pattern, list) and len(pattern) not in (s.layers, s.blocks)
                for pattern in (s.window_pattern, s.rope_pattern)
            ),
            f"{s.blocks} blocks, but only {len(self.file.tensors)} tensors": (
                s.blocks > len(self.file.tensors)
            ),
            f"no {EMBEDDING}": EMBEDDING not in self.file.tensors,
        }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise self.file.error(f"has {found[0]}")
        if "blk.0.ffn_gate.0.weight" in self.file.tensors:
            fix = "Use a file that was converted since April 2024."
            raise self.file.error("stores each expert on its own, a layout that is obsolete", fix)
