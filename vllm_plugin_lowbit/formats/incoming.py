"""Reading a matrix whose tensors arrive one at a time, in any order."""

from collections.abc import Callable

import torch

from vllm_plugin_lowbit.formats.base import Format, Scheme, unused
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight


class IncomingMatrix:
    """Calls `deliver` as soon as the tensors that the config implies are there, and drops them."""

    def __init__(
        self, format_: Format, matrix: StoredMatrix, deliver: Callable[[QuantizedWeight], None]
    ) -> None:
        self._format = format_
        self._matrix = matrix
        self._deliver = deliver
        self._seen: set[str] = set()
        self._read_as: Scheme | None = None

    def add(self, suffix: str, tensor: torch.Tensor, stored_name: str | None = None) -> None:
        """`stored_name` is the tensor's whole name in the checkpoint, where that is known."""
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
            self.finish()

    def finish(self) -> None:
        """Reads the matrix unless that has happened, and so names any tensor that is missing."""
        if self._read_as is None:
            weight = self._format.read(self._matrix)
            self._read_as = self._format.scheme_of(self._matrix)
            self._matrix.tensors.clear()
            self._deliver(weight)
