"""Clears vLLM's record of the layers that a model leaves to other ranks, as our CPU worker ends.

It goes by the model's `id`, which the next model may get, and no call clears it. Weak keys there
would let this go.
"""

from vllm.model_executor.models.utils import _model_to_pp_missing_layer_names


def forget_missing_layers() -> None:
    _model_to_pp_missing_layer_names.clear()
