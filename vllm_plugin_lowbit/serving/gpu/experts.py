"""A layer's experts on vLLM's kernels: block FP8 on FP8 tensor cores, and integers on Marlin."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.model_executor.layers.quantization.utils import quant_utils

from vllm_plugin_lowbit.kernels.gpu import probes
from vllm_plugin_lowbit.serving.gpu.linear import code_type
from vllm_plugin_lowbit.serving.gpu.plain import BLOCK, Plain
from vllm_plugin_lowbit.serving.gpu.trial import StockLayer, first_that_works

# This rank's experts by their ids, in the order of their places: the gate, up and down of each.
Experts = Mapping[int, Sequence[Plain]]

CHECKED_TOKENS = (1, 13, 257)


class StockExperts(StockLayer):
    tolerance = probes.TOLERANCE

    def __init__(
        self, parts: Experts, moe: FusedMoEConfig, places: Tensor | None, device: torch.device
    ) -> None:
        super().__init__()
        self.parts, self.moe, self.places, self.device = parts, moe, places, device
        gate = next(iter(parts.values()))[0]
        self.bits, self.group = gate.bits, gate.group
        self.has_zeros = any(part.zeros is not None for each in parts.values() for part in each)
        self.description = (
            f"{len(parts)} experts of [{len(gate.codes)}, {gate.columns}] in {moe.in_dtype}, "
            f"{moe.activation}, groups of {gate.group}, {gate.bits} bits, zeros: {self.has_zeros}"
        )

    def stacked(self, tensor_of: Callable[[Plain], Tensor]) -> tuple[Tensor, Tensor]:
        """The gates with the ups, and the downs."""
        stacks: list[Tensor] = []
        for place, expert in enumerate(self.parts.values()):
            gate, up, down = map(tensor_of, expert)
            pair = torch.cat([gate, up]), down
            sizes = ((len(self.parts), *each.shape) for each in pair)
            stacks = stacks or [gate.new_empty(size, device=self.device) for size in sizes]
            for stack, tensor in zip(stacks, pair, strict=True):
                stack[place] = tensor
        return stacks[0], stacks[1]

    def hold(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def routing(self) -> dict[str, Any]:
        counts = {"global_num_experts": self.moe.num_experts, "expert_map": self.places}
        return counts | {"activation": self.moe.activation}

    def check(self) -> None:
        moe, ids = self.moe, list(self.parts)
        known = {
            expert: [(part.weight().dequantize(torch.float64), 0.0) for part in self.parts[expert]]
            for expert in (ids[0], ids[-1])
        }
        for tokens in CHECKED_TOKENS:
            x = probes.expert_inputs(tokens, known, moe.in_dtype)
            routes = probes.routes(tokens, moe.num_experts, moe.experts_per_token, list(known))
            out = self(*(each.to(self.device) for each in (x, *routes)))
            probes.compare_mixture(out, x, routes, known, moe.activation.value, self.tolerance)


class BlockExperts(StockExperts):
    name, tolerance = "vLLM's FP8 experts", probes.FP8_TOLERANCE

    def load(self) -> None:
        (w1, w2), (s1, s2) = self.stacked(lambda p: p.codes), self.stacked(lambda p: p.scales)
        self.hold(w1=w1, w2=w2, w1_scale=s1, w2_scale=s2)
        self.scales = fp8_w8a8_moe_quant_config(s1, s2, block_shape=[BLOCK, BLOCK])

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        w1, w2 = self.get_buffer("w1"), self.get_buffer("w2")
        return fused_experts(x, w1, w2, weights, ids, quant_config=self.scales, **self.routing())


class MarlinExperts(StockExperts):
    name = "vLLM's Marlin experts"

    @property
    def intermediate_size_per_partition(self) -> int:
        """vLLM's repacking asks its layer."""
        return self.moe.intermediate_size_per_partition

    def is_supported(self) -> bool:
        assert self.bits
        self.format = int_wna16.WNA16WeightFormat(self.bits, self.group)
        self.code_type = code_type(self.bits, self.has_zeros)
        scale = quant_utils.kInt4StaticGroupScale
        if self.bits == 8:
            scale = quant_utils.kInt8StaticGroupScale
        key = quant_utils.QuantKey(self.code_type, scale, symmetric=not self.has_zeros)
        # Left to itself, vLLM may choose a kernel that is compiled as it starts, or that routes.
        moe = copy.copy(self.moe)
        moe.moe_backend = "marlin"
        try:
            int_wna16.select_wna16_moe_backend(moe, key, self.format, self.has_zeros, False)
        except ValueError:
            return False
        # vLLM orders the gate's scales as if it had one group a row, whenever `down` has.
        return self.intermediate_size_per_partition > self.group

    def laid_out(self) -> tuple[Tensor, ...]:
        zeros = self.stacked(Plain.zero_words) if self.has_zeros else ()
        return *self.stacked(lambda part: part.codes), *self.stacked(lambda p: p.scales), *zeros

    def load(self) -> None:
        repacked = int_wna16.convert_to_wna16_moe_kernel_format(
            int_wna16.WNA16MoEBackend.MARLIN, self, self.format, *self.laid_out()
        )
        assert repacked
        names = "w1", "w2", "w1_scale", "w2_scale", "w1_zeros", "w2_zeros", "bias1", "bias2"
        self.hold(**dict(zip(names, repacked, strict=True)))

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        given: dict[str, Any] = {"topk_weights": weights, "topk_ids": ids, **self._buffers}
        return fused_marlin_moe(x, quant_type_id=self.code_type.id, **given, **self.routing())


def hand_over_experts(
    parts: Experts, moe: FusedMoEConfig, places: Tensor | None, device: torch.device
) -> StockExperts | None:
    """`places` is vLLM's map from an expert's id to its place on this rank."""
    return first_that_works(candidates(parts, moe, places, device))


def candidates(parts: Experts, *rest: Any) -> Iterator[StockExperts]:
    (bits, _, order), *others = {part.kind for expert in parts.values() for part in expert}
    if others or order is not None:
        return
    if bits is None:
        yield BlockExperts(parts, *rest)
    elif (marlin := MarlinExperts(parts, *rest)).is_supported():
        yield marlin
