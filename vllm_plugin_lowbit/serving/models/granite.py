"""The experts of Granite 4's hybrids, where they are stored one by one."""

from typing import Any

import torch

OUTER, INNER = ".experts.", ".experts.routed_experts."


def complete_expert_names(model: torch.nn.Module) -> None:
    """vLLM finds the layer that holds them only for the tensors of its own formats."""
    body: Any = getattr(model, "model", None)
    if type(body).__name__ == "GraniteMoeHybridModel":
        rules = [(name.replace(OUTER, INNER), *rest) for name, *rest in body.get_expert_mapping()]
        body.get_expert_mapping = lambda: rules
