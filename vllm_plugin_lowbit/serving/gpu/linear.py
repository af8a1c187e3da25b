"""A linear layer's integers on Machete or Marlin."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import (
    MacheteLinearKernel,
    MarlinLinearKernel,
    MPLinearLayerConfig,
    choose_mp_linear_kernel,
)
from vllm.model_executor.parameter import GroupQuantScaleParameter, PackedvLLMParameter
from vllm.scalar_type import ScalarType, scalar_types

from vllm_plugin_lowbit.formats.fields import WORD_BITS
from vllm_plugin_lowbit.kernels.gpu import probes
from vllm_plugin_lowbit.kernels.gpu.device import gpu_of
from vllm_plugin_lowbit.serving.gpu.plain import Plain
from vllm_plugin_lowbit.serving.gpu.trial import StockLayer, first_that_works

KERNELS = {MacheteLinearKernel: "vLLM's Machete", MarlinLinearKernel: "vLLM's Marlin"}
BEFORE_MACHETE = 89
CHECKED_ROWS = 32


class StockLinear(StockLayer):
    def __init__(
        self, parts: Sequence[Plain], kernel: Any, config: MPLinearLayerConfig, device: torch.device
    ) -> None:
        super().__init__()
        self.parts, self.device, self.name = parts, device, KERNELS[kernel]
        self.kernel = kernel(config, "codes", "scales", "zeros")
        order = parts[0].permutation
        self.order = None if order is None else order.to(device)
        self.in_features = parts[0].permuted_inputs or parts[0].columns
        self.description = f"{config}, {self.in_features} inputs, gathered: {order is not None}"

    def load(self) -> None:
        self.lay_out()
        self.kernel.process_weights_after_loading(self)

    def lay_out(self) -> None:
        def joined(tensors: Iterator[Tensor]) -> dict[str, Any]:
            data = torch.cat(list(tensors)).contiguous().to(self.device)
            return {"data": data, "output_dim": 0, "input_dim": 1, "weight_loader": None}

        config, parts = self.kernel.config, self.parts
        packed = {"packed_factor": WORD_BITS // config.weight_type.size_bits}
        self.codes = PackedvLLMParameter(packed_dim=1, **packed, **joined(p.codes for p in parts))
        self.scales = GroupQuantScaleParameter(**joined(part.scales for part in parts))
        if config.zero_points:
            zeros = joined(part.zero_words() for part in parts)
            self.zeros = PackedvLLMParameter(packed_dim=0, **packed, **zeros)

    def forward(self, x: Tensor) -> Tensor:
        """The columns are sorted by group, so gathering the inputs is all that act-order needs."""
        x = x.contiguous() if self.order is None else x.index_select(-1, self.order)
        return self.kernel.apply_weights(self, x)

    def check(self) -> None:
        first = self.parts[0].weight(slice(CHECKED_ROWS)).dequantize(torch.float64)
        last = self.parts[-1].weight(slice(-CHECKED_ROWS, None)).dequantize(torch.float64)
        rows = torch.arange(sum(len(part.codes) for part in self.parts))
        for tokens in probes.DENSE_TOKENS:
            x = probes.inputs((tokens, self.in_features), self.kernel.config.act_type)
            out = self(x.to(self.device))
            probes.compare_rows(out, x, rows[: len(first)], first)
            probes.compare_rows(out, x, rows[-len(last) :], last)


def hand_over_linear(parts: Sequence[Plain], device: torch.device) -> list[StockLinear]:
    """One for each run of parts that can share a call, or none at all."""
    runs = (list(run) for _, run in itertools.groupby(parts, lambda part: part.kind))
    found = [first_that_works(candidates(run, device)) for run in runs]
    return [each for each in found if each] if all(found) else []


def code_type(bits: int, has_zeros: bool) -> ScalarType:
    if has_zeros:
        return scalar_types.uint4
    return scalar_types.uint4b8 if bits == 4 else scalar_types.uint8b128


def candidates(parts: Sequence[Plain], device: torch.device) -> Iterator[StockLinear]:
    """What vLLM would choose, and what it would choose without Machete."""
    first, has_zeros = parts[0], any(part.zeros is not None for part in parts)
    assert first.bits
    shape = first.columns, sum(len(part.codes) for part in parts)
    codes, dtype = code_type(first.bits, has_zeros), first.scales.dtype
    config = MPLinearLayerConfig(shape, shape, codes, dtype, first.group, has_zeros)
    own, kernels = gpu_of(device).capability, []
    # Machete rounds the product of a scale and a zero point, which changes the weights.
    for capability in [own] * (not has_zeros) + [min(own, BEFORE_MACHETE)]:
        with contextlib.suppress(ValueError):  # None fits.
            kernels.append(choose_mp_linear_kernel(config, capability))
    for kernel in dict.fromkeys(kernels):
        if kernel in KERNELS:
            yield StockLinear(parts, kernel, config, device)
