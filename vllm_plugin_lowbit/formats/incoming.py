"""Reading a matrix whose tensors arrive one at a time, in any order."""

import torch

from vllm_plugin_lowbit.formats.base import Format, Scheme, unused
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight


class IncomingMatrix:
    """Holds tensors only until all that the config implies are there."""

    def __init__(self, format_: Format, matrix: StoredMatrix) -> None:
        self._format, self._matrix = format_, matrix
        self._seen: set[str] = set()
        self._read_as: Scheme | None = None

    def add(
        self, suffix: str, tensor: torch.Tensor, stored_name: str | None = None
    ) -> QuantizedWeight | None:
        """Returns the matrix if this completes it. `stored_name` is the tensor's whole name."""
        matrix = self._matrix
        if stored_name and stored_name.endswith(f".{suffix}"):
            matrix.name = stored_name.removesuffix(f".{suffix}")
        if suffix in self._seen:
            fix = "Remove the weight files that do not belong to this checkpoint."
            raise matrix.error(suffix, "is stored twice", fix)
        self._seen.add(suffix)
        matrix.tensors[suffix] = tensor
        if (scheme := self._read_as) is not None:
            if suffix not in scheme.optional or not scheme.changes_nothing(matrix, suffix):
                raise unused(matrix, suffix, scheme)
            matrix.tensors.clear()
        elif self._format.is_complete(matrix):
            weight = self._format.read(matrix)
            self._read_as = self._format.scheme_of(matrix)
            matrix.tensors.clear()
            return weight
        return None

    def check_complete(self) -> None:
        if self._read_as is None:
            self._format.read(self._matrix)  # It names the tensor that is missing.
