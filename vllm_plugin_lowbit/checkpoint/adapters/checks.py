"""Whether an adapter is plain LoRA, is whole, and belongs to a model."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from vllm_plugin_lowbit.checkpoint.adapters.factors import (
    EMBEDDING,
    HEAD,
    PREFIX,
    Factors,
    plain_name,
)
from vllm_plugin_lowbit.checkpoint.adapters.peft_files import CONFIG, AdapterConfig
from vllm_plugin_lowbit.formats.precision import Precision
from vllm_plugin_lowbit.formats.stored import CheckpointError

FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?:(?P<letter>[AB])\.weight|embedding_(?P<table>[AB]))")
# PEFT saves a copy of the embedding or the head beside an adapter on it.
COPY = re.compile(r"(?:^|\.)(embed_tokens|lm_head)\.(?:base_layer\.)?weight$")
# The others change the base model's weights as PEFT loads the adapter.
PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
SAME_MODEL = "Check that it was trained on this model."
NO_EXPERTS = "lowbit takes no adapters on routed experts."
ROWS_AT_A_TIME = 1024


class StoredFactors(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    scale: float
    is_embedding: bool

    def scaled(self) -> Factors:
        a, b = self.a.float(), self.b.float()
        return Factors(b.T, a.T * self.scale) if self.is_embedding else Factors(a, b * self.scale)


class Adapter:
    """Making one checks all that needs no model. Its layers go by their `plain_name`."""

    def __init__(
        self,
        config: AdapterConfig,
        tensors: Mapping[str, torch.Tensor],
        dtype: torch.dtype = torch.float32,
        whole_layers: Collection[str] = (),
        merges: bool = False,
    ) -> None:
        """It will be used in `dtype`, and may replace the `whole_layers`, such as a classifier.

        If it `merges` into the model, it may replace all that its `modules_to_save` names.
        """
        start = config.init_lora_weights
        if isinstance(start, str) and start.lower() not in PLAIN_STARTS:
            raise CheckpointError(
                f'{CONFIG} has "init_lora_weights": {start!r:.100}, which changes the base model '
                "too. Make it plain LoRA with PEFT's path_initial_model_for_weight_conversion."
            )
        self.config, self._dtype = config, dtype
        self.copies: dict[str, tuple[str, torch.Tensor]] = {}  # With their stored names.
        names: dict[tuple[str, str], str] = {}  # By the layer, and the factor's letter.
        self.whole: dict[str, torch.Tensor] = {}
        for name, tensor in tensors.items():
            if merges and _is_saved_whole(name, config):
                self.whole[plain_name(name)] = tensor
                continue
            if copy := COPY.search(name):
                self.copies[HEAD if copy[1] == HEAD else EMBEDDING] = name, tensor
                continue
            place = _place_of(name, tensor, whole_layers)
            if names.setdefault(place, name) != name:
                raise CheckpointError(f"The adapter stores both {names[place]} and {name}.")
        layers = dict.fromkeys(layer for layer, part in names if part in ("A", "B"))
        if not layers:
            raise CheckpointError("The adapter has no lora_A or lora_B tensors. Save it again.")
        self.layers = {layer: self._pair(layer, names, tensors) for layer in layers}

    def _pair(
        self, layer: str, names: Mapping[tuple[str, str], str], tensors: Mapping[str, torch.Tensor]
    ) -> StoredFactors:
        if ".experts." in f"{layer}.":
            raise CheckpointError(
                f"The adapter changes {layer}, but {NO_EXPERTS} Train it without that layer."
            )
        for letter in "AB":
            if (layer, letter) not in names:
                raise CheckpointError(
                    f"The adapter lacks the tensor {layer}.lora_{letter}.weight, though it has "
                    "that layer's other factor. Save it again."
                )
        config, a_name, b_name = self.config, names[layer, "A"], names[layer, "B"]
        a, b, saved_as = tensors[a_name], tensors[b_name], a_name.rpartition(".lora_")[0]
        rank = _setting(config.rank_pattern, saved_as, config.r)
        if a.shape[:1] != (rank,) or b.shape[1:2] != (rank,):
            raise CheckpointError(
                f"lora_A and lora_B of {layer} have shapes {list(a.shape)} and {list(b.shape)}, "
                f"but {CONFIG} gives them a rank of {rank}. Save the adapter again."
            )
        alpha = _setting(config.alpha_pattern, saved_as, config.lora_alpha)
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        for name, factor in ((a_name, a.to(self._dtype)), (b_name, b.to(self._dtype) * scale)):
            if not factor.isfinite().all():
                raise CheckpointError(
                    f"{name} holds NaN, or values too large for {self._dtype}. If its training "
                    "diverged, use an earlier checkpoint."
                )
        return StoredFactors(a, b, scale, is_embedding=not a_name.endswith(".weight"))

    def factors(self) -> dict[str, Factors]:
        return {layer: stored.scaled() for layer, stored in self.layers.items()}

    def check_tying(self, is_tied: bool) -> None:
        ends = self.layers.keys() & {EMBEDDING, HEAD}
        if self.config.ensure_weight_tying and is_tied and len(ends) == 1:
            raise CheckpointError(
                f'{CONFIG} sets "ensure_weight_tying", but only {ends.pop()} has stored factors. '
                "The embedding and the head each need their own."
            )

    def check_copy(
        self,
        layer: str,
        shape: list[int],
        precision: Precision,
        rows_of: Callable[[int, int], torch.Tensor],
        tokens: range,
    ) -> None:
        """It must be what the model has for `tokens`, apart from the errors of rounding."""
        name, copy = self.copies[layer]
        advice = (
            "Only the low-rank factors of an adapter can be used. Merge it into the original model "
            "or, if this matrix was not trained, save it with save_embedding_layers=False."
        )
        if list(copy.shape) != shape:
            raise CheckpointError(
                f"{name} has shape {list(copy.shape)}, but the model's {shape}. {advice}"
            )
        for start in tokens[::ROWS_AT_A_TIME]:
            stop = min(start + ROWS_AT_A_TIME, tokens.stop)
            is_same = precision.are_same(copy[start:stop], rows_of(start, stop))
            if not is_same.all():
                first = start + int(is_same.int().argmin())
                raise CheckpointError(
                    f"{name} differs from the model's, first at token {first}. {advice}"
                )


def check_fit(layer: str, factors: Factors, inputs: int, outputs: Iterable[int]) -> None:
    """A layer that vLLM fuses may take several numbers of outputs."""
    rank, a, b = len(factors.down), list(factors.down.shape), list(factors.up.shape)
    allowed = [[size, rank] for size in sorted(outputs)]
    if a != [rank, inputs] or b not in allowed:
        raise CheckpointError(
            f"The adapter has shapes {a} and {b} for lora_A and lora_B of {layer}, but that layer "
            f"needs {[rank, inputs]} and {' or '.join(map(str, allowed))}. {SAME_MODEL}"
        )


def no_place_for(layer: str, advice: str = "") -> CheckpointError:
    problem = f"The adapter changes {layer}, which matches no layer that takes one."
    return CheckpointError(f"{problem} {SAME_MODEL} {advice}".strip())


def _is_saved_whole(name: str, config: AdapterConfig) -> bool:
    """As in PEFT, a module is named by any end of its name."""
    saved = any(f"{module}." in name for module in config.modules_to_save or ())
    return saved and not FACTOR.fullmatch(name) and ".base_layer." not in name


def _place_of(name: str, tensor: torch.Tensor, whole_layers: Collection[str]) -> tuple[str, str]:
    if not tensor.is_floating_point():
        raise CheckpointError(
            f"{name} holds {tensor.dtype}, not floats. Save the adapter unquantized."
        )
    if factor := FACTOR.fullmatch(name):
        return plain_name(factor["layer"]), factor["letter"] or factor["table"]
    *_, layer, suffix = f".{name}".split(".")
    if layer not in whole_layers or suffix not in ("weight", "bias"):
        raise CheckpointError(
            f"The adapter stores {name}, but only lora_A and lora_B weights can be used. Train it "
            "as plain LoRA, or merge it into the original model."
        )
    return layer, suffix


def _setting(patterns: Mapping[str, float], layer: str, usual: float) -> float:
    """As in PEFT, the first pattern that matches the end of a name counts."""
    name = layer.removeprefix(PREFIX)
    matching = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(matching, usual)
