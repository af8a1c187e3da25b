"""An adapter as what it adds to each matrix, and the checks that it belongs to a model."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from vllm_plugin_lowbit.checkpoint.peft_adapter import CONFIG, COPY, AdapterConfig, AdapterFiles
from vllm_plugin_lowbit.formats.precision import precision_of
from vllm_plugin_lowbit.formats.stored import CheckpointError
from vllm_plugin_lowbit.weight import QuantizedWeight

FACTOR = re.compile(
    r"(?P<layer>.+)\.lora_(?:(?P<of_linear>[AB])\.weight|embedding_(?P<of_table>[AB]))"
)
PREFIX = "base_model.model."
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# The others change the base model's weights as PEFT loads the adapter.
PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
SAME_MODEL = "Check that it was trained on this model."
ROWS_AT_A_TIME = 1024


class Factors(NamedTuple):
    """`up @ down` is added to the matrix. For an embedding too, `up` has a row for each of its."""

    down: torch.Tensor
    up: torch.Tensor

    def check_fit(self, layer: str, shape: tuple[int, ...]) -> None:
        if (own := (len(self.up), self.down.shape[1])) != tuple(shape):
            raise CheckpointError(
                f"The adapter is for a {list(own)} matrix in {layer}, but the model's is "
                f"{list(shape)}. {SAME_MODEL}"
            )


class Adapter:
    """Its layers go by their `plain_name`."""

    def __init__(self, files: AdapterFiles) -> None:
        config = files.config
        start = config.init_lora_weights
        if isinstance(start, str) and start.lower() not in PLAIN_STARTS:
            raise CheckpointError(
                f'{CONFIG} has "init_lora_weights": {start!r:.100}, which changes the base model '
                "too. Make it plain LoRA with PEFT's path_initial_model_for_weight_conversion."
            )
        self.alpha, self._ties = config.lora_alpha, config.ensure_weight_tying
        self.copies: dict[str, torch.Tensor] = {}  # Of the embedding or the head.
        found: dict[str, list[tuple[re.Match, torch.Tensor]]] = {}
        for name, tensor in files.tensors.items():
            if copy := COPY.search(name):
                self.copies[HEAD if copy[1] == HEAD else EMBEDDING] = tensor
            elif (match := FACTOR.fullmatch(name)) and tensor.is_floating_point():
                found.setdefault(plain_name(match["layer"]), []).append((match, tensor.float()))
            else:
                raise CheckpointError(
                    f"The adapter stores {name}, but only the lora_A and lora_B weights of plain "
                    "LoRA can be exported. Train it without that."
                )
        if not found:
            raise CheckpointError("The adapter has no lora_A or lora_B tensors. Save it again.")
        self.factors = {layer: _joined(layer, each, config) for layer, each in found.items()}

    def check_tying(self, is_tied: bool) -> None:
        if self._ties and is_tied and len(ends := self.factors.keys() & {EMBEDDING, HEAD}) == 1:
            raise CheckpointError(
                f'{CONFIG} sets "ensure_weight_tying", but only {ends.pop()} has stored factors. '
                "The embedding and the head each need their own."
            )

    def check_copy(self, layer: str, weight: QuantizedWeight) -> None:
        """The adapter may come from the original model, so rounding errors are allowed for."""
        if (copy := self.copies.get(layer)) is None:
            return
        precision, total = precision_of(weight), weight.out_features
        for start in range(0, total, ROWS_AT_A_TIME):
            own = weight.slice_rows(start, min(start + ROWS_AT_A_TIME, total)).dequantize()
            fits = copy.shape == (total, weight.in_features)
            if not fits or not precision.are_same(copy[start : start + len(own)], own).all():
                raise CheckpointError(
                    f"The adapter stores a whole {layer}, which differs from the model's. Only "
                    "low-rank factors can be exported. If that matrix was not trained, save the "
                    "adapter with save_embedding_layers=False."
                )


def no_place_for(layer: str) -> CheckpointError:
    if ".experts." in f"{layer}.":
        fix = "lowbit exports no adapters on routed experts. Train it without that layer."
        return CheckpointError(f"The adapter changes {layer}. {fix}")
    return CheckpointError(f"The adapter changes {layer}, which the model lacks. {SAME_MODEL}")


def plain_name(layer: str) -> str:
    """The same with or without PEFT's wrapper, a tower beside the text, or Mixtral's old name."""
    name = layer.removeprefix(PREFIX).replace(".block_sparse_moe.", ".mlp.")
    if name.endswith(f"language_model.{HEAD}"):
        return HEAD
    return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name)


def as_peft(factors: Mapping[str, Factors]) -> tuple[AdapterConfig, dict[str, torch.Tensor]]:
    """Zeros fill every layer up to the same rank."""
    rank = max(len(each.down) for each in factors.values())
    tensors: dict[str, torch.Tensor] = {}
    for layer, (down, up) in factors.items():
        down = torch.nn.functional.pad(down, (0, 0, 0, rank - len(down)))
        up = torch.nn.functional.pad(up, (0, rank - up.shape[1]))
        own = {"lora_A.weight": down, "lora_B.weight": up}
        if plain_name(layer) == EMBEDDING:
            own = {"lora_embedding_A": up.T, "lora_embedding_B": down.T}
        tensors |= {f"{PREFIX}{layer}.{key}": each.contiguous() for key, each in own.items()}
    return AdapterConfig(r=rank, lora_alpha=float(rank)), tensors


def _joined(
    layer: str, found: list[tuple[re.Match, torch.Tensor]], config: AdapterConfig
) -> Factors:
    by_letter = {match["of_linear"] or match["of_table"]: tensor for match, tensor in found}
    if (len(found), len(by_letter)) != (2, 2):
        raise CheckpointError(
            f"The adapter needs one lora_A and one lora_B for {layer}. Save it again."
        )
    match, a, b = found[0][0], by_letter["A"], by_letter["B"]
    saved_as = match["layer"].removeprefix(PREFIX)
    if ".experts." in f"{layer}.":
        raise no_place_for(layer)
    rank = _setting(config.rank_pattern, saved_as, config.r)
    if (a.dim(), b.dim()) != (2, 2) or (len(a), b.shape[1]) != (rank, rank):
        raise CheckpointError(
            f"lora_A and lora_B of {layer} have shapes {list(a.shape)} and {list(b.shape)}, but "
            f"{CONFIG} gives them a rank of {rank}. Save the adapter again."
        )
    alpha = _setting(config.alpha_pattern, saved_as, config.lora_alpha)
    scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
    factors = Factors(b.T, a.T * scale) if match["of_table"] else Factors(a, b * scale)
    if not all(each.isfinite().all() for each in factors):
        raise CheckpointError(
            f"The adapter holds NaN or infinity for {layer}. If its training diverged, use an "
            "earlier checkpoint."
        )
    return factors


def _setting(patterns: Mapping[str, float], layer: str, usual: float) -> float:
    """As in PEFT, the first pattern that matches the end of a name counts."""
    matching = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", layer))
    return next(matching, usual)
