"""The tensors that a checkpoint holds for one matrix, and the checks that every reader needs."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from vllm_plugin_lowbit.threads import in_parallel
from vllm_plugin_lowbit.weight import FLOAT_DTYPES

PIECE = 1 << 21  # Of the values that one thread looks through.
CHECK_FILES = "Check that config.json and all the weight files belong to the same checkpoint."


class CheckpointError(ValueError):
    """A checkpoint is damaged, or uses something that is not supported."""


@dataclass
class StoredMatrix:
    """`name` is the layer's name in the checkpoint; `tensors` is keyed by what follows it."""

    name: str
    rows: int
    columns: int
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    will_be_cut: bool = False  # Its codes may then be `StoredCodes`.

    def error(self, suffix: str, problem: str, fix: str = CHECK_FILES) -> CheckpointError:
        return CheckpointError(f"{self.name}.{suffix} {problem}. {fix}")

    def get(
        self, suffix: str, shape: Sequence[int], dtypes: Collection[torch.dtype], scheme: str = ""
    ) -> torch.Tensor:
        """The tensor, if it is as expected. `scheme` says why, as in "in groups of 64"."""
        tensor = self.tensors[suffix]
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise self.error(suffix, f"is {tensor.dtype}, but should be {expected}")
        if tensor.shape != tuple(shape):
            weight = f"a [{self.rows}, {self.columns}] weight {scheme}".strip()
            raise self.error(
                suffix, f"has shape {list(tensor.shape)}, but {weight} needs {list(shape)}"
            )
        return tensor

    def scales(
        self,
        suffix: str,
        shape: Sequence[int],
        scheme: str = "",
        dtypes: Collection[torch.dtype] = FLOAT_DTYPES,
    ) -> torch.Tensor:
        """Finite scales. A plain byte is a power of two, as its biased exponent."""
        values = self.get(suffix, shape, dtypes, scheme)
        is_exponent = values.dtype == torch.uint8
        return self.finite(suffix, values.view(torch.float8_e8m0fnu) if is_exponent else values)

    def bias(self) -> torch.Tensor:
        if "bias" not in self.tensors:
            raise self.error("bias", "is missing from the checkpoint")
        return self.finite("bias", self.get("bias", [self.rows], FLOAT_DTYPES))

    def scalar(self, suffix: str) -> float:
        """A positive scale for the whole layer."""
        stored = self.tensors[suffix]
        value = float(self.scales(suffix, stored.shape if stored.numel() == 1 else [1]))
        if value <= 0:
            raise self.error(suffix, f"is {value}, but should be positive")
        return value

    def finite(self, suffix: str, values: torch.Tensor) -> torch.Tensor:
        pieces = [values] if values.numel() <= PIECE else values.chunk(values.numel() // PIECE)
        if not all(in_parallel(_is_finite, pieces)):
            fix = "Quantize the model again, or use another checkpoint."
            raise self.error(suffix, "holds values that are not finite", fix)
        return values


def _is_finite(values: torch.Tensor) -> bool:
    widened = values if values.dtype in FLOAT_DTYPES else values.float()
    return all(math.isfinite(extreme.item()) for extreme in widened.aminmax())
