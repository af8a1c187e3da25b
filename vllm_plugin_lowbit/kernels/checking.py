"""Trying a weight's kernels before they serve."""

import torch

from vllm_plugin_lowbit.kernels import backends
from vllm_plugin_lowbit.kernels.dense import Activations, may_quantize
from vllm_plugin_lowbit.kernels.operators import PackedExperts
from vllm_plugin_lowbit.kernels.packed import PackedWeight


def self_check(
    weight: PackedWeight | PackedExperts, dtype: torch.dtype, *, activations: Activations = "auto"
) -> set[str]:
    """Returns the names of the kernels that will multiply `weight` and inputs of `dtype`.

    On a GPU, each is first compared with the dequantized product, once for each layout. One that
    fails is logged and never used for that layout again. If none is left, this raises.
    """
    backend = backends.backend_for(weight.data.device)
    with torch.device("cpu"):
        if isinstance(weight, PackedExperts):
            return backend.check_experts(weight, dtype, may_quantize(activations))
        return backend.check_dense(weight, dtype, may_quantize(activations))
