"""Frozen, packed experts in the place of one of transformers' experts modules."""

from collections.abc import Mapping
from typing import Any

import torch

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.hf.layers import PackedModule
from vllm_plugin_lowbit.kernels.dense import Activations
from vllm_plugin_lowbit.kernels.nonlinearities import (
    FUNCTIONS,
    NONLINEARITIES,
    Nonlinearity,
    activate,
)

# Each projection's names in checkpoints.
SPELLINGS = {"gate": ("gate_proj", "w1"), "up": ("up_proj", "w3"), "down": ("down_proj", "w2")}


class PackedExpertsLayer(PackedModule):
    biases: torch.Tensor | None

    def __init__(
        self,
        original: Any,
        stacks: Mapping[str, kernels.PackedExperts],
        activations: Activations,
        biases: torch.Tensor | None,
    ) -> None:
        super().__init__()
        self.num_experts = len(original.down_proj)
        self.nonlinearity, self.activations = _nonlinearity_of(original), activations
        self._layouts = {role: stack.layouts for role, stack in stacks.items()}
        self.register_buffer("biases", biases, persistent=False)
        for role, stack in stacks.items():
            self.hold(f"{role}_data", stack.data)
            self.hold(f"{role}_table", stack.table)
            kernels.self_check(stack, original.down_proj.dtype, activations=activations)

    @property
    def stacks(self) -> dict[str, kernels.PackedExperts]:
        return {
            role: kernels.PackedExperts(self.held(f"{role}_data"), self.held(f"{role}_table"), each)
            for role, each in self._layouts.items()
        }

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        stacks = self.stacks
        return kernels.moe(
            hidden_states,
            stacks.get("gate"),
            stacks["up"],
            stacks["down"],
            top_k_weights,
            top_k_index,
            nonlinearity=self.nonlinearity,
            activations=self.activations,
            biases=self.biases,
        )

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, {self.nonlinearity}"


def can_pack(original: Any) -> bool:
    try:
        shapes_of(original)
        _nonlinearity_of(original)
    except NotImplementedError:
        return False
    return True


def shapes_of(original: Any) -> dict[str, tuple[int, int]]:
    """Of each projection of one expert."""
    is_gpt_oss = type(original).__name__ == "GptOssExperts"  # formats/gpt_oss.py knows its layout.
    is_unusual = original.has_bias or original.is_transposed or not original.is_concatenated
    if original.has_post_expert_norm or (is_unusual and not is_gpt_oss):
        raise _unsupported(original)
    hidden, inner = original.down_proj.shape[1:][:: -1 if original.is_transposed else 1]
    gate = {"gate": (inner, hidden)} if original.has_gate else {}
    return gate | {"up": (inner, hidden), "down": (hidden, inner)}


def _nonlinearity_of(original: Any) -> Nonlinearity:
    """Found by trial, which also shows up a clamp or any other change to the gating."""
    gate = torch.linspace(-40, 40, 641)[None]
    up = gate.flip(1) + 1

    if original.has_gate:
        joined = torch.stack([gate, up], 1 if original.is_concatenated else 2).flatten(1)
        theirs, names, inputs = original._apply_gate(joined), NONLINEARITIES, [up, gate]
    else:
        theirs, names, inputs = original.act_fn(gate), tuple(FUNCTIONS), [gate]
    for name in names:
        if torch.allclose(theirs, activate(name, *inputs), atol=1e-5):
            return name
    raise _unsupported(original)


def _unsupported(original: Any) -> NotImplementedError:
    return NotImplementedError(
        f"lowbit cannot pack {type(original).__name__}. Beside gpt-oss's, it runs experts that "
        f"have no bias, clamp or norm, and one of the activations {', '.join(FUNCTIONS)}."
    )
