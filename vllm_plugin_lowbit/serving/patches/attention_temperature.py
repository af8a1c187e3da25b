"""Makes Ministral 3's attention look its temperature up, where vLLM's code computes it.

The step plan would leave the formula's `floor` to PyTorch. This can go when vLLM keeps a table.
"""

from functools import partial
from typing import Any

import torch


def tabulate_temperature(model: torch.nn.Module, positions: int) -> None:
    layers: list[Any] = [each for each in model.modules() if vars(each).get("do_llama_4_scaling")]
    if layers:
        table = layers[0]._get_llama_4_attn_scale(torch.arange(positions, dtype=torch.float32))
        for layer in layers:
            layer.temperatures = table
            layer._get_llama_4_attn_scale = partial(torch.index_select, table, 0)
