"""The export that gives a folder of compressed-tensors."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from vllm_plugin_lowbit.checkpoint.adapters.checks import ROWS_AT_A_TIME, Adapter
from vllm_plugin_lowbit.checkpoint.adapters.factors import Factors, plain_name
from vllm_plugin_lowbit.checkpoint.draft_layers import mtp_files
from vllm_plugin_lowbit.checkpoint.folder import ModelFolder
from vllm_plugin_lowbit.checkpoint.folder_writer import FolderWriter
from vllm_plugin_lowbit.checkpoint.kinds import Contents
from vllm_plugin_lowbit.checkpoint.one_layer import within_layer
from vllm_plugin_lowbit.checkpoint.tensor_names import CACHE_SCALE, NOT_NEEDED, mtp_tensors
from vllm_plugin_lowbit.checkpoint.weight_files import read_tensors
from vllm_plugin_lowbit.formats import Unquantized
from vllm_plugin_lowbit.formats.compressed_writing import ConfigWriter, Encoded, encode
from vllm_plugin_lowbit.formats.merged_rounding import merged_runs
from vllm_plugin_lowbit.formats.rounding import is_ordinary, rounded
from vllm_plugin_lowbit.formats.stored import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.hf.experts import SPELLINGS
from vllm_plugin_lowbit.hf.matching import Expert, Matcher
from vllm_plugin_lowbit.options import Weights
from vllm_plugin_lowbit.tools import logger
from vllm_plugin_lowbit.tools.adapter_fit import check_adapter
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, QuantizedWeight

FUSED_BY_VLLM = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_a", "in_proj_b"),
)


class FolderExport(Matcher):
    """`adapted` is how the matrices that the adapter changes are rounded, and `others` the rest."""

    def __init__(
        self,
        source: ModelFolder,
        contents: Contents,
        others: Weights,
        adapter: Adapter | None,
        adapted: Weights,
        head: Weights,
    ) -> None:
        if adapter:
            check_adapter(contents, adapter)
        stated = contents.config.dtype
        self._dtype = stated if stated in FLOAT_DTYPES else torch.bfloat16
        super().__init__(contents, self._dtype)
        self._check_writable(others, adapted, head)
        self._source, self._others, self._adapted = source, others, adapted
        self._factors = adapter.factors() if adapter else {}
        self._replaced = (
            adapter.whole if adapter else {}
        )  # By now, only those that are no matrices.
        self._head, self._ties_quantized = head, False
        self._config, self._written = ConfigWriter(), Counter[str]()
        self._widened: set[str] = set()
        self._has_stray_experts = False
        self._shapes: dict[str, tuple[int, ...]] = {}  # By a matrix's name within its layer.
        self._divisor = math.gcd(*self._rounded_widths())

    def _rounded_widths(self) -> Iterator[int]:
        for name, layer in self.model.named_modules():
            if isinstance(layer, torch.nn.Linear) and is_ordinary(name):
                yield layer.in_features
            elif hasattr(layer, "has_gate"):
                yield from layer.down_proj.shape[1:]

    def _check_writable(self, *roundings: Weights) -> None:
        layers, family = list(self.model.modules()), self.model.config.model_type
        problems = {
            "its transposed matrices": any(isinstance(each, Conv1D) for each in layers)
            and set(roundings) != {"keep"},
            "experts with biases": any(getattr(each, "has_bias", False) for each in layers),
            "it without its tower": self.lacks_towers,
        }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise ValueError(
                f"{family} cannot be exported as compressed-tensors, since transformers would not "
                f"load {found[0]}. Serve the model as it is, with --enable-lora for an adapter."
            )

    def write(self, path: Path) -> Counter[str]:
        """Returns how many matrices it wrote in each scheme."""
        self._writer = FolderWriter(path, self._source)
        was_tied = bool(self._sources)
        self.run()
        self._add_cache_scales()
        self._add_mtp_layers()
        unties = was_tied and not self.model.all_tied_weights_keys
        self._writer.finish(self._config.config(self._format.cache_scheme), unties)
        if self._widened:
            logger.warning(
                f"compressed-tensors has no {' or '.join(sorted(self._widened))} for these layers, "
                "so they were written in fp32 to keep their values."
            )
        stray = self._has_stray_experts and f"quantized experts of {self.model.config.model_type}"
        tied = self._ties_quantized and "a quantized embedding that is also the head"
        for beyond, other in (
            (
                stray or self._config.beyond_transformers() or tied,
                "transformers 5.25 cannot load it",
            ),
            (tied or self._config.beyond_vllm(), "vLLM will not without lowbit"),
        ):
            if beyond:
                logger.warning(f"This has {beyond}. lowbit serves that, but {other}.")
        return self._written

    def _add_cache_scales(self) -> None:
        """transformers has no place for them, so they are still there once it has had its own."""
        for layer, tensors in self._stored.tensors.items():
            for suffix, scale in tensors.items():
                if found := CACHE_SCALE.fullmatch(self._stored.tensor_name(layer, suffix)):
                    self._writer.add(f"{found['attention']}.{found['suffix']}", scale.clone())

    def _add_mtp_layers(self) -> None:
        """Their values stay as they are. A quantized matrix has its shape in the model's layers."""
        config, by_layer = self.model.config, defaultdict[str, dict[str, torch.Tensor]](dict)
        pattern = mtp_tensors(config)
        for file in mtp_files(self._source, config):
            for name, tensor in read_tensors(file).items():
                if pattern.search(name) and not NOT_NEEDED.search(name):
                    layer, _, suffix = name.rpartition(".")
                    by_layer[layer][suffix] = tensor
        width = config.get_text_config().hidden_size
        shapes = self._shapes | dict.fromkeys(("fc", "eh_proj"), (width, 2 * width))
        for layer, tensors in by_layer.items():
            if any(tensor.dtype not in FLOAT_DTYPES for tensor in tensors.values()):
                stored = {suffix: tensors.pop(suffix) for suffix in tensors.keys() - {"bias"}}
                rows, columns = shapes.get(within_layer(layer), (0, 0))
                self._add_quantized(StoredMatrix(layer, rows, columns, stored))
            elif any(tensor.dim() > 1 for tensor in tensors.values()):
                self._config.add({layer}, None)
            for suffix, tensor in tensors.items():
                self._writer.add(f"{layer}.{suffix}", tensor.clone())

    def _add_quantized(self, matrix: StoredMatrix) -> None:
        try:
            weight = self._format.read(matrix)
        except CheckpointError as error:  # The model itself does not need it.
            logger.warning(f"{matrix.name} is left out, so the export cannot draft. {error}")
            return
        self._config.add({matrix.name}, encoded := self._encoded(weight, "keep"))
        self._add(matrix.name, weight, encoded)

    def take_tensor(self, name: str, layer: Module, suffix: str, values: torch.Tensor) -> None:
        if suffix == "weight" and plain_name(name) in self._factors:  # A router.
            return self.take_weight(name, layer, QuantizedWeight(values))
        if (whole := self._replaced.get(f"{plain_name(name)}.{suffix}")) is not None:
            values = StoredMatrix(name, 0, 0).finite(suffix, whole.to(values.dtype))
        self._writer.add(self._stored.tensor_name(name, suffix), values)

    def take_weight(self, name: str, layer: Module, weight: QuantizedWeight) -> None:
        if name in self._sources.values():
            self._tied_weight = weight
        is_linear = isinstance(layer, torch.nn.Linear)
        factors = self._factors.get(plain_name(name)) or self._if_fused_with_adapted(name, weight)
        rounds_head = self._head != "keep" and self._serves_as_head(name, layer)
        if rounds_head and (factors or weight.codes.dtype in FLOAT_DTYPES):
            rounding = self._head
        elif factors:
            rounding = Unquantized().rounding_of(name, self._adapted) if is_linear else "keep"
        else:
            rounding = self.rounding_of(name, layer, self._others)
        weight = (
            self._merged(name, weight, factors, rounding) if factors else rounded(weight, rounding)
        )
        encoded = self._encoded(weight, rounding) if is_linear or rounds_head else None
        stored_name = self._stored.layer_name(name)
        if is_linear:
            self._config.add({stored_name, name}, encoded)
        elif encoded:
            self._config.add_embedding({stored_name, name}, encoded)
            self._ties_quantized = True
        self._add(
            stored_name, weight.transposed() if isinstance(layer, Conv1D) else weight, encoded
        )

    def _if_fused_with_adapted(self, name: str, weight: QuantizedWeight) -> Factors | None:
        """No change, but the same rounding, since vLLM takes one scheme for all that it fuses."""
        parent, _, own = plain_name(name).rpartition(".")
        others = next((names for names in FUSED_BY_VLLM if own in names), ())
        if any(f"{parent}.{other}" in self._factors for other in others):
            return Factors(torch.zeros(1, weight.in_features), torch.zeros(weight.out_features, 1))
        return None

    def _serves_as_head(self, name: str, layer: Module) -> bool:
        heads = [head for head, source in self._sources.items() if source == name]
        return layer is self.model.get_output_embeddings() or any(
            self._stays_tied(head, name) for head in heads
        )

    def _stays_tied(self, head: str, embedding: str) -> bool:
        return self._factors.keys().isdisjoint({plain_name(head), plain_name(embedding)})

    def take_tied(self, name: str, layer: Module, source: str) -> None:
        if not self._stays_tied(name, source):
            self._untie()
            self.take_weight(name, layer, self._tied_weight)
        else:
            self._config.add({name}, None)

    def take_experts(
        self, name: str, layer: Module, experts: Iterator[Expert], biases: torch.Tensor | None
    ) -> None:
        rounding = self.rounding_of(name, layer, self._others)
        were_stacked = self._stored.has(name, "down_proj")
        if were_stacked and self._format.stores_floats and rounding == "keep":
            return self._add_stacked(name, list(experts))
        self._has_stray_experts = not self._stored.transformers_stacks_experts
        for number, expert in enumerate(experts):
            for role, weight in expert.items():
                stored_name = self._stored.expert_name(name, number, SPELLINGS[role])
                encoded = self._encoded(weight := rounded(weight, rounding), rounding)
                self._config.add({stored_name}, encoded, is_expert=True)
                self._add(stored_name, weight, encoded)
            self._pages.release()

    def _add_stacked(self, name: str, experts: list[Expert]) -> None:
        inward = "gate_up_proj" if "gate" in experts[0] else "up_proj"
        for suffix, roles in ((inward, ("gate", "up")), ("down_proj", ("down",))):
            rows = [each[role].codes for each in experts for role in roles if role in each]
            stacked = torch.cat(rows).unflatten(0, (len(experts), -1))
            self._writer.add(self._stored.tensor_name(name, suffix), stacked)

    def _encoded(self, weight: QuantizedWeight, rounding: Weights) -> Encoded | None:
        return encode(weight, 0 if rounding == "keep" else self._divisor)

    def _add(self, stored_name: str, weight: QuantizedWeight, encoded: Encoded | None) -> None:
        if not encoded and (weight.scales or weight.codes.dtype not in FLOAT_DTYPES):
            self._widened.add(weight.scheme)
            weight = _in_fp32(weight)
        for suffix, tensor in (encoded.tensors if encoded else {"weight": weight.codes}).items():
            self._writer.add(f"{stored_name}.{suffix}", tensor)
        self._written[weight.scheme] += 1
        self._shapes[within_layer(stored_name)] = weight.codes.shape

    def _merged(
        self, name: str, weight: QuantizedWeight, factors: Factors, rounding: Weights
    ) -> QuantizedWeight:
        def round_rows(values: torch.Tensor) -> tuple[QuantizedWeight, torch.Tensor]:
            values = values.to(self._dtype) if rounding == "keep" else values
            exact = QuantizedWeight(StoredMatrix(name, 0, 0).finite("weight", values))
            part = rounded(exact, rounding, is_whole=False)
            return part, part.dequantize()

        return QuantizedWeight.concat(
            list(merged_runs(partial(_rows, weight), *factors, round_rows))
        )


def _rows(weight: QuantizedWeight, start: int, stop: int) -> torch.Tensor:
    return weight.slice_rows(start, min(stop, weight.out_features)).dequantize()


def _in_fp32(weight: QuantizedWeight) -> QuantizedWeight:
    """A few rows at a time, since dequantizing takes several times the memory of its result."""
    starts = range(0, weight.out_features, ROWS_AT_A_TIME)
    return QuantizedWeight(
        torch.cat([_rows(weight, start, start + ROWS_AT_A_TIME) for start in starts])
    )
