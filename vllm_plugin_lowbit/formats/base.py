"""What a format must provide, and what all formats do alike."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import regex
import torch
from pydantic import AfterValidator, BaseModel, ValidationError

from vllm_plugin_lowbit.formats.stored import FLOAT_DTYPES, CheckpointError, StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight

Config = TypeVar("Config", bound=BaseModel)


class Scheme(ABC):
    """How one matrix is stored."""

    @property
    @abstractmethod
    def required(self) -> tuple[str, ...]:
        """The suffixes of the tensors that the config implies."""

    @property
    def optional(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def read(self, matrix: StoredMatrix) -> QuantizedWeight: ...

    @abstractmethod
    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        """Made-up values in this scheme."""

    def changes_nothing(self, matrix: StoredMatrix, suffix: str) -> bool:
        """Whether an optional tensor says only what `read` assumes without it."""
        return False


class Format(BaseModel, ABC):
    """A checkpoint's quantization config. Keys that change no value are ignored."""

    quant_method: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()  # What vLLM may have put in its place.
    # Every tensor that a matrix can have but `weight`, and which dimension follows the outputs.
    suffixes: ClassVar[Mapping[str, int | None]] = {}
    packs_embeddings: ClassVar[bool] = False  # Even in models that expect no format to.
    keeps_fp32: ClassVar[bool] = False  # Rather than narrowing it to the model's dtype.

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

    def scheme_for(self, layer: str) -> Scheme:
        raise CheckpointError(
            f"{layer}.weight is quantized, but config.json has no quantization_config. "
            "Download the checkpoint's config.json again."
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


def parse_config(model: type[Config], config: Mapping[str, Any], source: str) -> Config:
    try:
        return model.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        found = "is missing" if first["type"] == "missing" else f"is {first['input']!r:.200}"
        reason = first["msg"].removeprefix("Value error, ")
        raise CheckpointError(
            f"{key} in the quantization config of {source} {found}: {reason}."
        ) from None


def is_listed(layer: str, names: list[str] | None) -> bool:
    """Whether any of `names` is a run of whole parts of the layer's name."""
    return any(f".{name}." in f".{layer}." for name in names or ())


def matches(pattern: str, layer: str) -> bool:
    """Whether a config's regular expression matches the start of a layer's name."""
    try:
        return regex.match(pattern, layer, timeout=1) is not None
    except (regex.error, TimeoutError) as error:
        raise CheckpointError(
            f"The quantization config's pattern {pattern!r} cannot be matched: {error}."
        ) from None


def _check_group_size(size: int) -> int:
    if size != -1 and size <= 0:
        raise ValueError("a group size is positive, or -1 for one group a row")
    return size


GroupSize = Annotated[int, AfterValidator(_check_group_size)]
