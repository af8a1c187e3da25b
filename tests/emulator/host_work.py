"""Importing this sends what a CPU must compute past the emulated GPU.

That is experts in host memory, and latent attention, since the emulated engine has a CPU's.
"""

from tests.emulator.device import on_the_host
from vllm_plugin_lowbit.serving.cpu import shared_experts
from vllm_plugin_lowbit.serving.layers.host_experts import HostMoEMethod
from vllm_plugin_lowbit.serving.layers.latent_heads import LatentHeadsMethod
from vllm_plugin_lowbit.serving.seams import Process, install

install(Process.WORKER)  # First, since it would take the methods below for overrides.
LOADING = ("_receive", "process_weights_after_loading")

for method, names in ((HostMoEMethod, (*LOADING, "mixture")), (LatentHeadsMethod, LOADING)):
    for name in names:
        setattr(method, name, on_the_host()(getattr(method, name)))
shared_experts._is_plain = lambda runner: False  # A GPU's stay vLLM's.
