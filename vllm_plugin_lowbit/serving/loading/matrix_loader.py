"""The way of every matrix from a checkpoint to a kernel: receive, round, cut, pack."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Generic

import torch
from vllm.config import VllmConfig, get_current_vllm_config

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import Format, StoredMatrix
from vllm_plugin_lowbit.formats.base import Floats
from vllm_plugin_lowbit.formats.incoming import IncomingMatrix
from vllm_plugin_lowbit.formats.rounding import is_ordinary, rounded
from vllm_plugin_lowbit.options import Options, Weights
from vllm_plugin_lowbit.serving.loading.cuts import Cut, Part
from vllm_plugin_lowbit.serving.loading.placeholder import stored_name
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, QuantizedWeight


@dataclass(frozen=True)
class LoadSettings:
    """What is the same for every layer of a model."""

    format: Format
    options: Options
    engine: VllmConfig = field(default_factory=get_current_vllm_config)

    @property
    def device(self) -> torch.device:
        return torch.device(self.engine.device_config.device_type)

    @property
    def is_dummy(self) -> bool:
        return self.engine.load_config.load_format == "dummy"


class MatrixLoader(Generic[Part]):
    """Loads one layer. It packs a matrix as its last tensor arrives, so few are ever unpacked."""

    def __init__(self, settings: LoadSettings, cut: Cut[Part], dtype: torch.dtype) -> None:
        self.schemes: Counter[str] = Counter()
        self._settings, self._format = settings, settings.format
        self._cut, self.dtype = cut, dtype
        self._incoming: dict[tuple[Part, ...], IncomingMatrix] = {}
        self._missing = dict.fromkeys(cut.parts)
        self._packed: dict[Part, kernels.PackedWeight] = {}

    @property
    def is_complete(self) -> bool:
        return not self._missing

    def receive(self, parts: tuple[Part, ...], suffix: str, tensor: torch.Tensor) -> None:
        """Takes one whole tensor of the stored matrix that holds `parts`."""
        if stored := self._incoming_for(parts).add(suffix, tensor, stored_name(tensor)):
            self._load(parts, stored)

    def _load(self, parts: tuple[Part, ...], stored: QuantizedWeight) -> None:
        # Rounding comes before cutting, so that the groups are the same on any number of ranks.
        whole = rounded(stored, self._rounding_of(stored))
        for part, share in self._cut.shares(parts, whole).items():
            narrowed = self._format.narrowed(share, self.dtype)
            self._packed[part] = kernels.pack(narrowed, self._settings.device)
            self.schemes[narrowed.scheme] += 1
        for part in parts:
            self._missing.pop(part, None)

    def _rounding_of(self, stored: QuantizedWeight) -> Weights:
        options = self._settings.options
        if not self._cut.is_vocabulary:
            return self._format.rounding_of(self._cut.layer, options.weights)
        return options.head if self._cut.is_head and stored.codes.dtype in FLOAT_DTYPES else "keep"

    def finish(self) -> None:
        """Names a tensor that is missing. Under `--load-format dummy`, makes the matrices up."""
        for incoming in self._incoming.values():
            incoming.check_complete()
        for part in list(self._missing):
            if self._settings.is_dummy:
                self._load((part,), self._made_up(self._cut.stored((part,))))
            else:
                self._incoming_for((part,)).check_complete()

    def take(self) -> dict[Part, kernels.PackedWeight]:
        """Hands over this rank's parts, in the cut's order, and keeps none."""
        return {part: self._packed.pop(part) for part in self._cut.parts if part in self._packed}

    def _incoming_for(self, parts: tuple[Part, ...]) -> IncomingMatrix:
        if parts not in self._incoming:
            self._incoming[parts] = IncomingMatrix(self._format, self._cut.stored(parts))
        return self._incoming[parts]

    def _made_up(self, matrix: StoredMatrix) -> QuantizedWeight:
        is_quantized = not self._cut.is_vocabulary and is_ordinary(matrix.name)
        if is_quantized and not self._format.lists_as_skipped(matrix.name):
            return self._format.scheme_for(matrix.name).dummy(matrix.rows, matrix.columns)
        return Floats().dummy(matrix.rows, matrix.columns)
