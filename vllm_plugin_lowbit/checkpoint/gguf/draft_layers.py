"""Draft layers in GGUF: an MTP layer after a model's last block, or Gemma 4's assistant."""

import copy
import re

from vllm_plugin_lowbit.checkpoint.gguf.companions import IsOfKind
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.families import gemma4
from vllm_plugin_lowbit.checkpoint.gguf.layout import Layout
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel
from vllm_plugin_lowbit.checkpoint.gguf.model_config import model_config
from vllm_plugin_lowbit.checkpoint.gguf.placement import Placement
from vllm_plugin_lowbit.checkpoint.gguf.places import EMBEDDING, Config, Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.rope import rope_parameters
from vllm_plugin_lowbit.checkpoint.gguf.settings import Size
from vllm_plugin_lowbit.checkpoint.one_layer import changes_for_one_layer
from vllm_plugin_lowbit.formats.base import Tensors

ASSISTANT = "gemma4-assistant"
LAST_NORM = "nextn.shared_head_norm.weight"  # A layer without one takes the model's.
COPIES = re.compile(r"\.nextn\.(embed_tokens|shared_head_head)\.")  # Of the model's own matrices.


def drafting_files(model: GgufModel) -> IsOfKind:
    """A whole model may have MTP later in its name."""
    has_assistant = model.file.architecture == "gemma4"
    has_assistant &= "assistant" not in model.file.path.name.lower()
    pattern = re.compile(r"(^|/)mtp[-._/]" + "|assistant" * has_assistant, re.IGNORECASE)
    return lambda name: bool(pattern.search(name))


def has_mtp_layer(file: Container) -> bool:
    return any(".nextn.eh_proj." in name for name in file.as_stored)


def mtp_layout(architecture: str, family: Family, config: Config) -> Layout:
    """Its tensors get the names that Qwen's checkpoints have."""
    block, width = f"blk.{config['num_hidden_layers']}.", config["hidden_size"]
    layout = Layout(architecture, family, config | changes_for_one_layer(config))

    def moved(places: list[Place]) -> list[Place]:
        return [
            place._replace(
                stored=place.stored.replace("blk.0.", block),
                name=place.name.replace("model.", "mtp.", 1),
            )
            for place in places
            if place.stored.startswith("blk.")
        ]

    layout.alternatives = moved(layout.alternatives)
    layout.places = [
        Place(f"{block}nextn.eh_proj.weight", "mtp.fc.weight", (width, 2 * width)),
        Place(f"{block}nextn.enorm.weight", "mtp.pre_fc_norm_embedding.weight", (width,)),
        Place(f"{block}nextn.hnorm.weight", "mtp.pre_fc_norm_hidden.weight", (width,)),
        Place(block + LAST_NORM, "mtp.norm.weight", (width,)),
        *moved(layout.places),
    ]
    return layout


def mtp_tensors(model: GgufModel, file: Container) -> Tensors:
    """`file` may be the model's own."""
    block, part = f"blk.{model.settings.layers}.", copy.copy(file)
    part.tensors = {block + LAST_NORM: model.file.as_stored["output_norm.weight"]} | {
        name: tensor
        for name, tensor in file.as_stored.items()
        if name.startswith(block) and not COPIES.search(name)
    }
    layout = mtp_layout(model.file.architecture, model.family, model.config(is_replaced=True))
    return Placement(part, model.family, model.settings, layout).tensors()


class AssistantSettings(gemma4.Gemma4Settings):
    embedding_length_out: Size  # The served model's width.

    @property
    def layers(self) -> int:
        return self.blocks  # The file counts them all as layers for drafting.


def read_assistant(file: Container) -> tuple[Config, Tensors]:
    """The config of its layers, and its tensors under transformers' names."""
    settings = AssistantSettings.parse(file, f"{ASSISTANT}.")
    if EMBEDDING not in file.tensors or settings.blocks > len(file.tensors):
        raise file.error("lacks tensors")
    settings.shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    settings.vocabulary, settings.shared_layers = settings.shapes[EMBEDDING][0], settings.blocks
    family = gemma4.FAMILY._replace(spare=lambda _: ["masked_embd_"])
    config = model_config(family, settings, rope_parameters(settings, file, False))
    layout = Layout("gemma4", family, config)
    own, served = settings.hidden, settings.embedding_length_out
    layout.places += [
        Place("nextn.pre_projection.weight", "pre_projection.weight", (own, 2 * served)),
        Place("nextn.post_projection.weight", "post_projection.weight", (served, own)),
    ]
    return config, Placement(file, family, settings, layout).tensors()
