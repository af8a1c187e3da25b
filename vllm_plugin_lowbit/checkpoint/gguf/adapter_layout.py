"""Which of a model's layers each of a GGUF's matrices holds, and in what order.

A GGUF adapter has the names and the order of the matrices that it changes. It has none of the
model's metadata, so the settings may also come from a config.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import torch
from transformers import PreTrainedConfig

from vllm_plugin_lowbit.checkpoint.adapters import factors as plain
from vllm_plugin_lowbit.checkpoint.adapters.checks import SAME_MODEL, check_fit
from vllm_plugin_lowbit.checkpoint.adapters.factors import Factors
from vllm_plugin_lowbit.checkpoint.gguf import ollama
from vllm_plugin_lowbit.checkpoint.gguf.families import FAMILIES
from vllm_plugin_lowbit.checkpoint.gguf.placement import EMBEDDING, FUSED, HEAD, row_order
from vllm_plugin_lowbit.checkpoint.gguf.places import Family, Place
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings
from vllm_plugin_lowbit.formats.stored import CheckpointError

MATRIX = re.compile(r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<part>.+)\.weight")
# By model type, where that is not a family's own, or not enough to tell the architecture.
ARCHITECTURES = {
    "mistral": "llama",
    "ministral3": "mistral3",
    "deepseek_v2": "deepseek2",
    "qwen2_vl_text": "qwen2vl",
    "qwen2_5_vl_text": "qwen2vl",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_vl_moe_text": "qwen3vlmoe",
    "qwen3_5_moe_text": "qwen35moe",
}
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class Share(NamedTuple):
    """Where a stored matrix has each of a layer's rows and columns. None means in their order."""

    place: Place
    rows: torch.Tensor | None = None
    columns: torch.Tensor | None = None

    @property
    def layer(self) -> str:
        return self.place.name


class AdapterLayout(NamedTuple):
    architecture: str
    family: Family
    settings: Settings

    @classmethod
    def of_config(cls, config: PreTrainedConfig, architecture: str | None = None) -> Self:
        """`architecture` is an adapter's, which must then suit the model."""
        text = config.get_text_config()
        experts = next(filter(None, (getattr(text, key, 0) for key in EXPERT_COUNTS)), 0)
        families = {
            name: each for (name, sparse), each in FAMILIES.items() if sparse == bool(experts)
        }
        known = (name for name, each in families.items() if each.model_type == text.model_type)
        own = ARCHITECTURES.get(text.model_type) or next(known, None)
        if own not in families or families[own].is_encoder:
            raise CheckpointError(
                f"lowbit does not know how GGUF lays out a {text.model_type} model, so its "
                "adapters must be in PEFT's format."
            )
        family = families.get(architecture or own)
        if family is None or _kin(family) != _kin(families[own]):
            raise CheckpointError(
                f"The adapter is for the architecture {architecture!r:.100}, but the model's is "
                f"{own!r}. {SAME_MODEL}"
            )
        return cls(architecture or own, family, family.settings.of_config(text, experts))

    def names(self) -> Iterator[str]:
        """Those of a file in which no matrices are fused."""
        yield from (EMBEDDING, HEAD)
        for layer in (None, *range(self.settings.layers)):
            prefix = "" if layer is None else f"blk.{layer}."
            yield from (f"{prefix}{part}.weight" for part in self._places(layer))

    def shares(self, stored_name: str) -> list[Share]:
        """Empty for what takes no adapter, such as a norm or routed experts."""
        if stored_name in (EMBEDDING, HEAD):
            layer = plain.HEAD if stored_name == HEAD else plain.EMBEDDING
            table = self.settings.vocabulary, self.settings.hidden
            return [Share(Place(layer, lambda _: table))]
        match = MATRIX.fullmatch(ollama.usual_name(self.architecture, stored_name))
        if not match or int(match["layer"] or 0) >= self.settings.layers:
            return []
        part, places = match["part"], self._places(int(match["layer"]) if match["layer"] else None)
        if part in places:
            return [self._share(part, places[part])]
        if part in FUSED and places.keys() >= set(FUSED[part]):
            return list(self._stacked({each: places[each] for each in FUSED[part]}))
        return [
            Share(place, place.taken_from[1](self.settings))
            for place in places.values()
            if place.taken_from and place.taken_from[0] == part
        ]

    def _places(self, layer: int | None) -> dict[str, Place]:
        """The matrices of a layer, or those outside all layers, under their whole names."""
        s, family = self.settings, self.family
        if layer is None:
            prefix, places = family.root(s).others, family.outside_layers(s)
        else:
            prefix = f"{family.root(s).layers}{layer}."
            places = family.layer(s, layer) if callable(family.layer) else family.layer
        return {
            part: place._replace(name=prefix + place.name)
            for part, place in places.items()
            if place.is_needed and place.endings == (".weight", ".weight")
            if not re.search(r"norm|conv|_exps", part)
        }

    def _share(self, part: str, place: Place) -> Share:
        columns = place.columns(self.settings) if place.columns else None
        return Share(place, row_order(self.family, self.settings, part, place), columns)

    def _stacked(self, places: Mapping[str, Place]) -> Iterator[Share]:
        start = 0
        for part, place in places.items():
            share, count = self._share(part, place), place.shape(self.settings)[0]
            yield share._replace(
                rows=start + (torch.arange(count) if share.rows is None else share.rows)
            )
            start += count


def stored_factors(shares: list[Share], factors: Mapping[str, Factors]) -> Factors:
    """For a matrix that holds several layers, their ranks add up."""
    downs, ups = [], []
    for share in shares:
        if own := factors.get(plain.plain_name(share.layer)):
            down, up = own
            if share.rows is not None:
                up = up.new_zeros(_height(shares), up.shape[1]).index_copy_(0, share.rows, up)
            downs.append(down if share.columns is None else down[:, share.columns.argsort()])
            ups.append(up)
    return Factors(torch.cat(downs), torch.cat(ups, 1))


def layer_factors(name: str, shares: list[Share], stored: Factors) -> Iterator[tuple[str, Factors]]:
    """Undoes `stored_factors`."""
    for share in shares:
        down, up = stored
        height = len(up) if share.rows is None else _height(shares)
        check_fit(name, stored, len(down.T if share.columns is None else share.columns), [height])
        up = up if share.rows is None else up[share.rows]
        down = down if share.columns is None else down[:, share.columns]
        used = up.any(0) if len(shares) > 1 else slice(None)
        if len(down[used]) or not stored.up.any():
            yield share.layer, Factors(down[used], up[:, used])


def _height(shares: list[Share]) -> int:
    return sum(len(share.rows) for share in shares if share.rows is not None)


def _kin(family: Family) -> str:
    """Mistral's files are Llama's in all but name."""
    return "llama" if family.model_type == "mistral" else family.model_type
