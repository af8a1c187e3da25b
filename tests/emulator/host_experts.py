"""Importing this sends the work of experts in host memory past the emulated GPU."""

from tests.emulator.device import on_the_host
from vllm_plugin_lowbit.serving.layers.host_experts import HostMoEMethod

for name in ("_receive", "process_weights_after_loading", "mixture"):
    setattr(HostMoEMethod, name, on_the_host()(getattr(HostMoEMethod, name)))
