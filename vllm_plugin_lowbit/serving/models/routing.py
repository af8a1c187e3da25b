"""Routers that choose experts by a softmax and a correction, as ERNIE 4.5's do."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter


def apply_corrections(model: torch.nn.Module) -> None:
    """On a CPU, vLLM adds a correction to a softmax only if the experts are in groups."""
    for layer in model.modules():
        router: Any = getattr(layer, "router", None)
        if not isinstance(router, CPURouter) or router.e_score_correction_bias is None:
            continue
        is_plain = not router.use_grouped_topk and router.custom_routing_function is None
        if is_plain and router.scoring_func == "softmax":
            router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1
