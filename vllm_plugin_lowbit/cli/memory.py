"""How much room a device has for a model."""

import torch

from vllm_plugin_lowbit import host


def free_bytes(device: torch.device) -> int:
    return host.free_memory() if device.type == "cpu" else torch.cuda.mem_get_info()[0]
