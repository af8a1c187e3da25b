"""A GGUF and its `mmproj` as one checkpoint."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import TokenType
from transformers import PreTrainedTokenizerFast

from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.gguf.vision.gemma3 import Gemma3Tower
from vllm_plugin_lowbit.checkpoint.gguf.vision.gemma4 import Gemma4Tower
from vllm_plugin_lowbit.checkpoint.gguf.vision.qwen import Qwen2Tower, Qwen3Tower, Qwen25Tower
from vllm_plugin_lowbit.checkpoint.gguf.vision.tower import Tower, TowerKeys
from vllm_plugin_lowbit.checkpoint.gguf.vocabulary import Markers
from vllm_plugin_lowbit.checkpoint.kinds import Store
from vllm_plugin_lowbit.formats.base import Tensors

# Those that a model may have, by its `general.architecture`.
TOWERS: dict[str, tuple[type[Tower], ...]] = {
    "gemma3": (Gemma3Tower,),
    "gemma4": (Gemma4Tower,),
    "qwen2vl": (Qwen2Tower, Qwen25Tower),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), (Qwen3Tower,)),
}


def _open_tower(mmproj: Path, text_file: Container) -> Tower:
    if text_file.architecture not in TOWERS:
        fix = f"lowbit reads an mmproj only for: {', '.join(TOWERS)}."
        raise text_file.error(f"has the architecture {text_file.architecture!r}", fix)
    file = Container(mmproj)
    keys = TowerKeys.parse(file, "clip.")
    by_kind = {tower.kind: tower for tower in TOWERS[text_file.architecture]}
    if keys.kind not in by_kind:
        fix = f"This model needs the projector {' or '.join(map(repr, by_kind))}."
        raise file.error(f"has the projector {keys.kind!r:.100}", fix)
    return by_kind[keys.kind](file, keys, text_file)


class GgufWithTower(GgufModel):
    def __init__(self, text: GgufModel, mmproj: Path) -> None:
        vars(self).update(vars(text))  # Opening it again would parse its vocabulary again.
        self._tower = tower = _open_tower(mmproj, self.file)
        if tower.keys.outputs != self.settings.hidden:
            problem = f"is for a model that is {tower.keys.outputs} wide"
            raise tower.file.error(
                problem, f"{self.file.path.name} is {self.settings.hidden} wide."
            )
        self._markers = self._find_markers()
        size = sum(tensor.data.nbytes for tensor in tower.stored.values())
        self.stored_bytes += size
        self.held_bytes += size

    def _find_markers(self) -> dict[str, str]:
        known = Markers.parse(self.file, "tokenizer.")
        usable = zip(known.tokens[: self.settings.vocabulary], known.types, strict=False)
        tokens = {token for token, kind in usable if kind != TokenType.UNUSED}
        markers = self._tower.markers_in(tokens)
        if missing := [token for token in markers.values() if token not in tokens]:
            raise self.file.error(f"has no token {missing[0]}, which an image needs")
        return markers

    def tensors(self) -> Tensors:
        for name, tensor in super().tensors():
            is_head = name.startswith("lm_head.")
            yield name if is_head else name.replace("model.", "model.language_model.", 1), tensor
        yield from self._tower.tensors()

    @cached_property
    def _marked(self) -> tuple[PreTrainedTokenizerFast, dict[str, int]]:
        tokenizer = super().tokenizer()
        vocabulary, markers = tokenizer.get_vocab(), self._markers
        backend, template = tokenizer.backend_tokenizer, tokenizer.chat_template
        marked = PreTrainedTokenizerFast(
            tokenizer_object=backend,
            chat_template=template,
            extra_special_tokens=markers,
            model_max_length=tokenizer.model_max_length,
            clean_up_tokenization_spaces=False,
            **tokenizer.special_tokens_map,
        )
        return marked, {name: vocabulary[token] for name, token in markers.items()}

    def tokenizer(self) -> PreTrainedTokenizerFast:
        return self._marked[0]

    def tokenizer_sources(self) -> object:
        return super().tokenizer_sources(), self._tower.file.metadata, list(self._tower.stored)

    def config_folder(self, named_config: str | None, pools: bool, store: Store) -> str:
        """It also holds the processor, which prepares an image."""
        files = self.config_files(named_config, pools)

        def write(folder: Path) -> None:
            self._tower.processor(self.tokenizer()).save_pretrained(folder)
            text = files["config.json"]
            shared = {key: text[key] for key in ("dtype", "tie_word_embeddings", "eos_token_id")}
            whole = self._tower.config(text, self._marked[1]) | shared
            for name, content in (files | {"config.json": whole}).items():
                (folder / name).write_text(json.dumps(content))

        shapes: Any = [tensor.shape for tensor in self._tower.stored.values()]
        return store((files, self.tokenizer_sources(), shapes), write)
