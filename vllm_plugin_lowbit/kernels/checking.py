"""Trying a weight's kernels before they serve."""

import torch

from vllm_plugin_lowbit.kernels import backends
from vllm_plugin_lowbit.kernels.dense import Activations, may_quantize
from vllm_plugin_lowbit.kernels.experts import PackedExperts
from vllm_plugin_lowbit.kernels.packed import PackedWeight


def self_check(
    weight: PackedWeight | PackedExperts, dtype: torch.dtype, *, activations: Activations = "auto"
) -> set[str]:
    """Returns the names of the kernels that will multiply `weight` and inputs of `dtype`.

    On a GPU, each is first compared with the dequantized product, once for each layout. One that
    fails is logged and never used for that layout again. If none is left, this raises.
    """
    backend = backends.backend_for(weight.data.device)
    check = backend.check_experts if isinstance(weight, PackedExperts) else backend.check_dense
    with torch.device("cpu"):
        return check(*weight, dtype, may_quantize(activations))
