"""On a CPU, runs a layer's shared expert in the same pass as its routed ones.

vLLM runs it first, as two more products that every thread must wait for.
"""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.cpu.packing import halves
from vllm_plugin_lowbit.kernels.experts import SharedExpert
from vllm_plugin_lowbit.serving.layers.experts import LowbitMoEMethod
from vllm_plugin_lowbit.serving.models.traits import PLAIN_SHARED_EXPERTS


class Nothing(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(x)


def fuse_shared_experts(model: torch.nn.Module) -> None:
    """Call it once the model has its weights, and the layers for any adapters."""
    for runner in model.modules():
        if isinstance(runner, MoERunner) and _is_plain(runner):
            _fuse(runner)


def _is_plain(runner: Any) -> bool:
    mlp: Any = getattr(runner.shared_experts, "_layer", None)
    if type(mlp).__name__ not in PLAIN_SHARED_EXPERTS or not isinstance(
        runner.routed_experts.quant_method, LowbitMoEMethod
    ):
        return False
    layers = mlp.gate_up_proj, mlp.down_proj
    return (
        runner.routed_input_transform is runner.routed_output_transform is None
        and runner.moe_config.activation.value == "silu"
        and runner.moe_config.dp_size == 1
        and not any(hasattr(layer, "base_layer") or layer.bias is not None for layer in layers)
        # A rank's share of an act-order weight reads inputs from every rank.
        and layers[1].quant_method.weights[0].in_features == layers[1].input_size_per_partition
    )


def _fuse(runner: Any) -> None:
    mlp, method = runner.shared_experts._layer, runner.routed_experts.quant_method
    inner, down = (layer.quant_method for layer in (mlp.gate_up_proj, mlp.down_proj))
    if len(inner.weights) == 1:
        inner.weights = [kernels.PackedWeight(*half) for half in halves(inner.weights[0])]
    gate, up = inner.weights
    # vLLM may scale the routed experts' sum afterwards.
    method.shared = SharedExpert(gate, up, down.weights[0], 1 / runner.routed_scaling_factor)
    runner.shared_experts._layer = Nothing()
