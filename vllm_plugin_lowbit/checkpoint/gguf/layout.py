"""The tensors that a file must have for a config.

transformers builds the model without memory, which gives every name and shape. The `gguf` package,
from which llama.cpp's converter takes its names too, says what a file calls each.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import gguf
import torch
import transformers

from vllm_plugin_lowbit.checkpoint.gguf.model_config import config_class
from vllm_plugin_lowbit.checkpoint.gguf.places import Config, Family, Place, Shapes, part_of
from vllm_plugin_lowbit.formats.gguf.format import BLOCKS, KEY_BLOCKS, KEY_TYPE, TYPE

LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
EXPERTS = re.compile(r".*\.experts\.(?P<role>\w+)_proj(?P<bias>_bias)?")
# Tensors that are no layer's weight or bias, by the end of their names. The converter names each.
LONE_TENSORS = {
    ".A_log": "ssm_a",
    ".D": "ssm_d",
    ".dt_bias": "ssm_dt.bias",
    ".e_score_correction_bias": "exp_probs_b.bias",
    ".expert_bias": "exp_probs_b.bias",
    ".sinks": "attn_sinks.weight",
    ".layer_scalar": "layer_output_scale.weight",
    ".router.scale": "ffn_gate_inp.scale",
    ".router.per_expert_scale": "ffn_down_exps.scale",
}
ANY_HEAD = {"lm_head": ("output",)}  # `gguf` has no name for one that is usually tied.
# No tensor depends on these, and transformers checks them more strictly than vLLM does.
NOT_OF_SHAPES = ("rope_parameters", "rope_scaling", "quantization_config", "model_type")


class Layout:
    def __init__(self, architecture: str, family: Family, config: Config) -> None:
        self._family, self._names = family, _name_map(family.named_as or architecture)
        given = {key: value for key, value in config.items() if key not in NOT_OF_SHAPES}
        with _only_errors_logged():
            self._config = config_class(config["model_type"])(**given)
            shapes = family.shapes(config) if family.shapes else _shapes_in(self._config)
        self.places = [place for name in shapes for place in self._places_of(name, shapes)]
        # A file may have these in the place of those above that have the same `name`.
        self.alternatives = [each for place in self.places for each in self._others_for(place)]

    def _places_of(self, module_name: str, shapes: Shapes) -> Iterator[Place]:
        number = LAYER.search(module_name)
        prefix = f"blk.{number[0]}." if number else ""
        if experts := EXPERTS.fullmatch(module_name):
            yield from self._experts(prefix, experts, shapes)
            return
        name, (rows, *rest) = self._renamed(module_name), shapes[module_name]
        stored_names = self._stored_names(name)
        for index, stored in enumerate(stored_names):
            shape, part = (rows // len(stored_names), *rest), part_of(stored)
            place = Place(prefix + stored, name, shape, piece=(index, len(stored_names)))
            if order := self._family.rows.get(part):
                place = place._replace(rows=partial(order, self._config, shape[0]))
            if order := self._family.columns.get(part):
                place = place._replace(columns=partial(order, self._config, shape[-1]))
            yield place

    def _renamed(self, name: str) -> str:
        for old, new in self._family.renames.items():
            name = name.replace(old, new)
        return name

    def _stored_names(self, name: str) -> list[str]:
        """Without their layer's prefix."""
        if lone := [stored for end, stored in LONE_TENSORS.items() if name.endswith(end)]:
            return lone
        layer, _, ending = LAYER.sub("0", name).rpartition(".")
        for end, parts in {**ANY_HEAD, **self._family.parts}.items():
            if layer.endswith(end):
                return [f"{part}.{ending}" for part in parts]
        # `gguf` knows a name only under the prefix that its published checkpoints have.
        bare = layer.partition(".")[2]
        for spelling in (f"model.{layer}", layer, bare, f"backbone.{bare}"):
            if found := self._names.get_name(spelling):
                return [f"{found.removeprefix('blk.0.')}.{ending}"]
        raise LookupError(f"GGUF has no name for {name}")

    def _experts(self, prefix: str, found: re.Match[str], shapes: Shapes) -> Iterator[Place]:
        """transformers holds gate and up as one, and in some families each matrix is turned."""
        parent = found[0][: found.start("role")]
        count, outer, inner = shapes[f"{parent}down_proj"]
        if shapes.get(f"{parent}gate_up_proj", (outer,))[-1] != outer:
            outer, inner = inner, outer
        for role in found["role"].split("_"):
            shape = (count, outer, inner) if role == "down" else (count, inner, outer)
            ending = "bias" if found["bias"] else "weight"
            name = self._renamed(f"{parent}{{}}.{role}_proj.{ending}")
            yield Place(
                f"{prefix}ffn_{role}_exps.{ending}", name, shape[:2] if found["bias"] else shape
            )

    def _others_for(self, place: Place) -> Iterator[Place]:
        def named(part: str) -> Place:
            return place._replace(stored=place.stored.replace(place.part, part))

        config, taken_from = self._config, self._family.taken_from
        if place.part == "attn_kv_b":
            heads, latent = config.num_attention_heads, place.shape[1]
            keys, values = (
                (heads, latent, config.qk_nope_head_dim),
                (heads, config.v_head_dim, latent),
            )
            yield named("attn_k_b")._replace(shape=keys, half=(KEY_BLOCKS, KEY_TYPE))
            yield named("attn_v_b")._replace(shape=values, half=(BLOCKS, TYPE))
        if place.part in taken_from:
            source, order = taken_from[place.part]
            parts = [part for part, (whole, _) in taken_from.items() if whole == source]
            together = {named(part).stored for part in parts}
            rows = sum(each.shape[0] for each in self.places if each.stored in together)
            shape = (rows, place.shape[1])
            yield named(source)._replace(shape=shape, rows=partial(order, config, rows))


@functools.cache
def _name_map(architecture: str) -> gguf.TensorNameMap:
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(known[architecture], 1)


def _shapes_in(config: Any) -> Shapes:
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    tensors = model.state_dict(keep_vars=True).items()
    # A bare BERT has a pooler, which nothing uses.
    return {name: tuple(each.shape) for name, each in tensors if not name.startswith("pooler.")}


@contextlib.contextmanager
def _only_errors_logged() -> Iterator[None]:
    """Some models advise on faster kernels as they are built, but this one never runs."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
