"""A GGUF and its `mmproj` as one checkpoint."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf import TokenType
from transformers import PreTrainedTokenizerFast

from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.gguf.vision.gemma3 import Gemma3Tower
from vllm_plugin_lowbit.checkpoint.gguf.vision.gemma4 import Gemma4Tower
from vllm_plugin_lowbit.checkpoint.gguf.vision.qwen35 import Qwen35Tower
from vllm_plugin_lowbit.checkpoint.gguf.vision.tower import Tower
from vllm_plugin_lowbit.checkpoint.gguf.vocabulary import Markers
from vllm_plugin_lowbit.checkpoint.kinds import Store
from vllm_plugin_lowbit.formats.base import Tensors

# By the model's `general.architecture`.
TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "qwen35": Qwen35Tower,
    "qwen35moe": Qwen35Tower,
}


class GgufWithTower(GgufModel):
    def __init__(self, text: GgufModel, mmproj: Path) -> None:
        vars(self).update(vars(text))  # Opening it again would parse its vocabulary again.
        if self.file.architecture not in TOWERS:
            fix = f"lowbit reads an mmproj only for: {', '.join(TOWERS)}."
            raise self.file.error(f"has the architecture {self.file.architecture!r}", fix)
        self._tower = tower = TOWERS[self.file.architecture](mmproj)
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
