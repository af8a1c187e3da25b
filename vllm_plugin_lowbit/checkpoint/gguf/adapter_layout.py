"""Which of a model's layers each of a GGUF's matrices holds, and in what order.

A GGUF adapter has the names and the order of the matrices that it changes. It has none of the
model's metadata, so the layout may also come from a config.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import torch
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from vllm_plugin_lowbit.checkpoint.adapters import factors as plain
from vllm_plugin_lowbit.checkpoint.adapters.checks import SAME_MODEL, check_fit
from vllm_plugin_lowbit.checkpoint.adapters.factors import Factors
from vllm_plugin_lowbit.checkpoint.gguf import ollama
from vllm_plugin_lowbit.checkpoint.gguf.families import FAMILIES
from vllm_plugin_lowbit.checkpoint.gguf.layout import Layout
from vllm_plugin_lowbit.checkpoint.gguf.placement import is_matrix, parts_in
from vllm_plugin_lowbit.checkpoint.gguf.places import EMBEDDING, HEAD, Family, Place
from vllm_plugin_lowbit.formats.stored import CheckpointError

# By model type, where that is not a family's own, or not enough to tell the architecture.
ARCHITECTURES = {
    "mistral": "llama",
    "ministral3": "mistral3",
    "olmo3": "olmo2",
    "granitemoeshared": "granitemoe",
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
        return self.place.name.removesuffix(".weight")


class AdapterLayout:
    def __init__(self, architecture: str, places: Iterable[Place], others: Iterable[Place]) -> None:
        """An adapter may also change the `others`, but none is written for them."""
        self.architecture = architecture
        usual = list(filter(_takes_an_adapter, places))
        self.names = [place.stored for place in usual]
        self._places: dict[str, list[Place]] = defaultdict(list)
        for place in (*usual, *filter(_takes_an_adapter, others)):
            self._places[place.stored].append(place)

    @classmethod
    def of_places(cls, architecture: str, places: list[Place]) -> Self:
        """A head that is tied has no place in a file, but may take an adapter."""
        tables = [place for place in places if place.stored == EMBEDDING]
        is_tied = all(place.stored != HEAD for place in places)
        head = tables[0]._replace(stored=HEAD, name=f"{plain.HEAD}.weight")
        return cls(architecture, places, [head] if is_tied else [])

    @classmethod
    def of_config(cls, config: PreTrainedConfig, architecture: str | None = None) -> Self:
        """`architecture` is an adapter's, which must then suit the model."""
        text = config.get_text_config()
        experts = any(getattr(text, key, 0) for key in EXPERT_COUNTS)
        if text.model_type == "nemotron_h":  # It counts experts even if no layer has any.
            experts = "moe" in text.layers_block_type
        families = {name: each for (name, sparse), each in FAMILIES.items() if sparse == experts}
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
        classes = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # The text of a model with a tower has none.
        kind = text.model_type if text.model_type in classes else family.model_type
        settings = text.to_dict() | {"model_type": kind, "architectures": [classes[kind]]}
        layout = Layout(architecture or own, family, settings)
        whole = (place for place in layout.alternatives if not place.half)
        return cls(architecture or own, layout.places, whole)

    def shares(self, stored_name: str) -> list[Share]:
        """Empty for what takes no adapter, such as a norm or routed experts."""
        name = ollama.usual_name(self.architecture, stored_name)
        if name in self._places:
            return list(map(_share_of, self._places[name]))
        parts = parts_in(name)
        if not self._places.keys() >= set(parts):
            return []
        return list(_stacked(self._places[part][0] for part in parts))


def _takes_an_adapter(place: Place) -> bool:
    is_router = place.part.startswith("ffn_gate_inp") and place.name.endswith(".weight")
    return is_router or (is_matrix(place) and "{}" not in place.name)


def _share_of(place: Place) -> Share:
    return Share(place, *(order() if order else None for order in (place.rows, place.columns)))


def _stacked(places: Iterable[Place]) -> Iterator[Share]:
    start = 0
    for place in places:
        share, count = _share_of(place), place.shape[0]
        yield share._replace(
            rows=start + (torch.arange(count) if share.rows is None else share.rows)
        )
        start += count


def stored_factors(shares: list[Share], factors: Mapping[str, Factors]) -> Factors:
    """For a matrix that holds several layers, their ranks add up."""
    downs, ups = [], []
    for share in shares:
        if own := factors.get(plain.plain_name(share.layer)):
            index, count = share.place.piece
            down, up = own.down, own.up.chunk(count)[index]
            if share.rows is not None:
                up = up.new_zeros(_height(shares), up.shape[1]).index_copy_(0, share.rows, up)
            downs.append(down if share.columns is None else down[:, share.columns.argsort()])
            ups.append(up)
    return Factors(torch.cat(downs), torch.cat(ups, 1))


def layer_factors(
    name: str, shares: list[Share], stored: Factors
) -> Iterator[tuple[Share, Factors]]:
    """Undoes `stored_factors`."""
    for share in shares:
        down, up = stored
        height = len(up) if share.rows is None else _height(shares)
        check_fit(name, stored, len(down.T if share.columns is None else share.columns), [height])
        up = up if share.rows is None else up[share.rows]
        down = down if share.columns is None else down[:, share.columns]
        used = up.any(0) if len(shares) > 1 else slice(None)
        if len(down[used]) or not stored.up.any():
            index, count = share.place.piece
            around = (0, 0, index * len(up), (count - 1 - index) * len(up))
            yield share, Factors(down[used], torch.nn.functional.pad(up[:, used], around))


def _height(shares: list[Share]) -> int:
    return sum(len(share.rows) for share in shares if share.rows is not None)


def _kin(family: Family) -> str:
    """Mistral's files are Llama's in all but name."""
    return "llama" if family.model_type == "mistral" else family.model_type
