"""What a format must provide, and what all formats do alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import torch
from pydantic import ValidationError

from vllm_plugin_lowbit.formats.rounding import is_in_tower, is_ordinary
from vllm_plugin_lowbit.formats.settings import ROTATIONS, RefusedKeyError, Settings
from vllm_plugin_lowbit.formats.stored import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.options import Weights
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, QuantizedWeight

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

HfConfig: TypeAlias = "PreTrainedConfig"
Tensors = Iterable[tuple[str, torch.Tensor]]  # By name.
KEYS_NAMED = 10


class Scheme(ABC):
    """How one matrix is stored."""

    optional: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def required(self) -> tuple[str, ...]:
        """The suffixes of the tensors that the config implies."""

    @abstractmethod
    def read(self, matrix: StoredMatrix) -> QuantizedWeight: ...

    @abstractmethod
    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        """Made-up values in this scheme."""

    def changes_nothing(self, matrix: StoredMatrix, suffix: str) -> bool:
        """Whether an optional tensor says only what `read` assumes without it."""
        return False


class Format(Settings, ABC):
    """A checkpoint's quantization config."""

    harmless = "quant_method"
    refused: ClassVar = ROTATIONS

    quant_method: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()  # What vLLM may have put in its place.
    # Every tensor that a matrix can have but `weight`, and which dimension follows the outputs.
    suffixes: ClassVar[Mapping[str, int | None]] = {}
    packs_embeddings: ClassVar[bool] = False  # Even in models that expect no format to.
    may_lack_towers: ClassVar[bool] = False  # Though the config describes a model with them.
    keeps_fp32: ClassVar[bool] = False  # Rather than narrowing it to the model's dtype.

    @classmethod
    def parse(cls, config: Mapping[str, Any], source: str) -> Self:
        try:
            return cls.model_validate(cls.flattened(config))
        except ValidationError as error:
            first = error.errors()[0]
        place, value = first["loc"], first["input"]
        if isinstance(refusal := first.get("ctx", {}).get("error"), RefusedKeyError):
            place, value = (*place, refusal.key), refusal.value
        key = ".".join(map(str, place))
        found = "is missing" if first["type"] == "missing" else f"is {value!r:.200}"
        reason = first["msg"].removeprefix("Value error, ")
        if not key:
            raise CheckpointError(f"In the quantization config of {source}, {reason}.")
        raise CheckpointError(f"{key} in the quantization config of {source} {found}: {reason}.")

    @classmethod
    def flattened(cls, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """The config with its keys where the fields expect them."""
        return config

    @property
    def note(self) -> str | None:
        """The warning that whoever loads the checkpoint gives once."""
        if not (keys := list(self.unknown_keys())):
            return None
        named = ", ".join(f"{key!r:.200}" for key in keys[:KEYS_NAMED])
        more = f" and {len(keys) - KEYS_NAMED} more" if len(keys) > KEYS_NAMED else ""
        return (
            f"lowbit does not read {named}{more} in the {self.quant_method} quantization config. "
            "If that changes what the weights mean, the model's answers will be wrong: compare "
            "some with those of the tool that wrote the checkpoint."
        )

    @property
    def has_fp8_cache_scales(self) -> bool:
        """Whether any scales that are stored for the KV cache are meant for FP8."""
        return True

    @property
    def cache_scheme(self) -> dict[str, Any] | None:
        """How the config asks to have the KV cache rounded, in compressed-tensors' words."""
        return None

    @property
    def asks_for_fp8_cache(self) -> bool:
        """Where vLLM does not see that in the config itself."""
        return False

    @property
    def stores_floats(self) -> bool:
        """Whether no weight of the checkpoint is quantized."""
        return False

    def standardized(self, tensors: Tensors, model_config: HfConfig) -> Tensors:
        """The stored tensors under transformers' names, each matrix's as `layer.suffix`.

        Doing it twice changes nothing.
        """
        return tensors

    @abstractmethod
    def scheme_for(self, layer: str) -> Scheme:
        """The scheme of a layer that is stored quantized."""

    @abstractmethod
    def lists_as_skipped(self, layer: str) -> bool:
        """Skip lists are spelled too many ways to trust: ask only where there are no tensors."""

    def scheme_of(self, matrix: StoredMatrix) -> Scheme:
        """The stored tensors, not the config, say whether a layer is quantized."""
        weight = matrix.tensors.get("weight")
        if not matrix.tensors or (weight is not None and weight.dtype in FLOAT_DTYPES):
            return Floats()
        return self.scheme_for(matrix.name)

    def rounding_of(self, layer: str, asked: Weights) -> Weights:
        """What the `weights` option does to a linear layer or an expert. It spares embeddings."""
        if self.stores_floats and asked != "keep" and is_in_tower(layer):
            return "int8"
        return asked if self.stores_floats and is_ordinary(layer) else "keep"

    def narrowed(self, weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedWeight:
        """As vLLM narrows any parameter."""
        is_wide = weight.codes.dtype == torch.float32 and not self.keeps_fp32
        return QuantizedWeight(weight.codes.to(dtype)) if is_wide else weight

    def is_complete(self, matrix: StoredMatrix) -> bool:
        return all(suffix in matrix.tensors for suffix in self.scheme_of(matrix).required)

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        scheme = self.scheme_of(matrix)
        for suffix in scheme.required:
            if suffix not in matrix.tensors:
                raise matrix.error(suffix, "is missing from the checkpoint")
        for suffix in matrix.tensors:
            if suffix not in scheme.required + scheme.optional:
                raise unused(matrix, suffix, scheme)
        return scheme.read(matrix)


class Floats(Scheme):
    """A layer that is not quantized."""

    required = ("weight",)

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        weight = matrix.get("weight", (matrix.rows, matrix.columns), FLOAT_DTYPES)
        return QuantizedWeight(matrix.finite("weight", weight))

    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        return QuantizedWeight(sliding(noise(rows + columns).bfloat16() / columns**0.5, rows))


class Unquantized(Format):
    """A checkpoint with no quantization config."""

    quant_method = "none"
    stores_floats: ClassVar = True

    def scheme_for(self, layer: str) -> Scheme:
        raise CheckpointError(
            f"{layer}.weight is quantized, but config.json has no quantization_config. "
            "Use the config.json that the quantizer wrote."
        )

    def lists_as_skipped(self, layer: str) -> bool:
        return True


def unused(matrix: StoredMatrix, suffix: str, scheme: Scheme) -> CheckpointError:
    stored_as = ", ".join(scheme.required)
    return matrix.error(suffix, f"would be left unused, since the layer is stored as {stored_as}")


def noise(count: int) -> torch.Tensor:
    return torch.randn(count, dtype=torch.float32, generator=torch.Generator().manual_seed(count))


def sliding(values: torch.Tensor, rows: int) -> torch.Tensor:
    """A matrix that costs no memory, whose every row starts one value later than the last."""
    return values.as_strided((rows, len(values) - rows), (1, 1))
