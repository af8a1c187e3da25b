"""The way of every matrix from a checkpoint to a kernel: receive, round, cut, pack."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.platforms import current_platform

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import Format, StoredMatrix, Unquantized
from vllm_plugin_lowbit.formats.base import Floats
from vllm_plugin_lowbit.formats.incoming import IncomingMatrix
from vllm_plugin_lowbit.formats.rounding import is_in_tower, is_ordinary, rounded
from vllm_plugin_lowbit.kernels.packed import join, prepare
from vllm_plugin_lowbit.options import Options, Weights
from vllm_plugin_lowbit.serving.gpu.plain import Plain
from vllm_plugin_lowbit.serving.loading.cuts import Cut, Part
from vllm_plugin_lowbit.serving.loading.placeholder import stored_name
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, QuantizedWeight, unpacked

Packed = kernels.PackedWeight | kernels.PackedExperts
Assembled = TypeVar("Assembled", kernels.PackedWeight, kernels.PackedExperts)


@dataclass(frozen=True)
class LoadSettings:
    """What is the same for every layer of a model."""

    format: Format
    options: Options
    engine: VllmConfig = field(default_factory=get_current_vllm_config)
    on_host: bool = False  # Though the engine has a GPU.
    rounds_all: bool = False  # Also the floats of a quantized checkpoint.

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.on_host else self.engine.device_config.device_type)

    @property
    def is_gpu(self) -> bool:
        return current_platform.is_cuda() and not self.on_host

    @property
    def is_dummy(self) -> bool:
        return self.engine.load_config.load_format == "dummy"


class MatrixLoader(Generic[Part]):
    """Loads one layer. It packs a matrix as its last tensor arrives, so few are ever unpacked."""

    def __init__(
        self,
        settings: LoadSettings,
        cut: Cut[Part],
        dtype: torch.dtype,
        for_vllm: Callable[[QuantizedWeight], Plain | None] | None = None,
    ) -> None:
        """`for_vllm` lays out what one of vLLM's kernels might take. That waits on the host."""
        may_hand_over = (
            settings.is_gpu and settings.options.kernels == "auto" and dtype.itemsize == 2
        )
        self._for_vllm = for_vllm if may_hand_over else None
        self.schemes: Counter[str] = Counter()
        self.has_rounded = False
        self.settings, self._format = settings, settings.format
        self.cut, self.dtype = cut, dtype
        self._incoming: dict[tuple[Part, ...], IncomingMatrix] = {}
        self._missing = dict.fromkeys(cut.parts)
        self._packed: dict[Part, kernels.PackedWeight | Plain] = {}
        self._restored: list | None = None
        self.keep: Callable[[list], list] = list  # A `weight_cache` puts its own copies in place.

    def restore(self, packed: list[Packed]) -> None:
        """With what an earlier start made of the same tensors, which it will then pass over."""
        self._restored, self._missing = packed, {}

    @property
    def is_complete(self) -> bool:
        return not self._missing

    @property
    def is_untouched(self) -> bool:
        return not self._incoming and self._restored is None

    def receive(self, parts: tuple[Part, ...], suffix: str, tensor: torch.Tensor) -> None:
        """Takes one whole tensor of the stored matrix that holds `parts`."""
        if self._restored is not None:
            return
        # Some of vLLM's loaders read straight to the GPU, but matrices are read on the host.
        if stored := self._incoming_for(parts).add(suffix, tensor.cpu(), stored_name(tensor)):
            self._load(parts, stored)

    def _load(self, parts: tuple[Part, ...], stored: QuantizedWeight) -> None:
        if not self._missing.keys() >= set(parts):
            raise self.cut.stored(parts).error("weight", "is stored both fused and on its own")
        # Rounding comes before cutting, so that the groups are the same on any number of ranks.
        whole = rounded(stored, self._rounding_of(stored))
        self.has_rounded |= whole is not stored
        for part, share in self.cut.shares(parts, whole).items():
            own = unpacked(share) if self._for_vllm else share
            narrowed = self._format.narrowed(own, self.dtype)
            plain = self._for_vllm(narrowed) if self._for_vllm else None
            self._packed[part] = plain or prepare(narrowed, self.settings.device)
            self.schemes[narrowed.scheme] += 1
        for part in parts:
            del self._missing[part]

    def _rounding_of(self, stored: QuantizedWeight) -> Weights:
        options = self.settings.options
        if self.settings.is_gpu and is_in_tower(self.cut.layer):
            return "keep"  # For so many patches, a GPU would only turn them back into floats.
        is_float = stored.codes.dtype in FLOAT_DTYPES
        if self.cut.is_vocabulary:
            return options.head if self.cut.is_head and is_float else "keep"
        rules = Unquantized() if self.settings.rounds_all and is_float else self._format
        return rules.rounding_of(self.cut.layer, options.weights)

    def finish(self) -> None:
        """Names a tensor that is missing. Under `--load-format dummy`, makes the matrices up."""
        for incoming in self._incoming.values():
            incoming.check_complete()
        for part in list(self._missing):
            if self.settings.is_dummy:
                self.make_up((part,))
            else:
                self._incoming_for((part,)).check_complete()

    def make_up(self, parts: tuple[Part, ...]) -> None:
        """The stored matrix that holds `parts`, unless that is loaded."""
        if self._missing.keys() >= set(parts):
            self._load(parts, self._made_up(self.cut.stored(parts)))

    def plain_parts(self) -> dict[Part, Plain]:
        """All of this rank's parts if vLLM's kernels might take them, or else none."""
        parts = {part: self._packed[part] for part in self.cut.parts if part in self._packed}
        plain = {part: held for part, held in parts.items() if isinstance(held, Plain)}
        return plain if len(plain) == len(parts) else {}

    def _take(
        self, assemble: Callable[[dict[Part, kernels.PackedWeight]], list[Assembled]]
    ) -> list[Assembled]:
        """`assemble` joins or stacks this rank's parts, in the cut's order. It keeps none."""
        if self._restored is not None:
            restored, self._restored = self._restored, []
            return restored
        held = ((part, self._packed.pop(part)) for part in self.cut.parts if part in self._packed)
        device = self.settings.device
        parts = {
            part: kernels.pack(each.weight(), device) if isinstance(each, Plain) else each
            for part, each in held
        }
        return self.keep(assemble(parts)) if parts else []

    def take_joined(self) -> list[kernels.PackedWeight]:
        return self._take(lambda parts: join(list(parts.values())))

    def take_stacked(self, stacks: Sequence[Sequence[Part]]) -> list[kernels.PackedExperts]:
        """A listed part may be another rank's."""
        return self._take(
            lambda parts: [kernels.stack([parts.pop(part, None) for part in row]) for row in stacks]
        )

    def forget(self) -> None:
        self._packed.clear()

    def _incoming_for(self, parts: tuple[Part, ...]) -> IncomingMatrix:
        if parts not in self._incoming:
            matrix = replace(self.cut.stored(parts), will_be_cut=True)
            self._incoming[parts] = IncomingMatrix(self._format, matrix)
        return self._incoming[parts]

    def _made_up(self, matrix: StoredMatrix) -> QuantizedWeight:
        is_quantized = not self.cut.is_vocabulary and is_ordinary(matrix.name)
        if is_quantized and not self._format.lists_as_skipped(matrix.name):
            return self._format.scheme_for(matrix.name).dummy(matrix.rows, matrix.columns)
        return Floats().dummy(matrix.rows, matrix.columns)
