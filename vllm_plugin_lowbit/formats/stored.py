"""The tensors that a checkpoint holds for one matrix, and the checks that every reader needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
DOWNLOAD_AGAIN = "Check the quantization config, or download the checkpoint again."


class CheckpointError(ValueError):
    """A checkpoint is damaged, or uses something that is not supported."""


@dataclass
class StoredMatrix:
    """`name` is the layer's name in the checkpoint; `tensors` is keyed by what follows it."""

    name: str
    rows: int
    columns: int
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)

    def error(self, suffix: str, problem: str, fix: str = DOWNLOAD_AGAIN) -> CheckpointError:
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
        return self.finite(suffix, self.get(suffix, shape, dtypes, scheme))

    def finite(self, suffix: str, values: torch.Tensor) -> torch.Tensor:
        widened = values if values.dtype in FLOAT_DTYPES else values.float()
        if not all(extreme.isfinite() for extreme in widened.aminmax()):
            fix = "Download the checkpoint again, or quantize the model again."
            raise self.error(suffix, "holds values that are not finite", fix)
        return values
