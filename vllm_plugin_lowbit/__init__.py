"""Serves low-bit checkpoints through stock vLLM.

vLLM imports this module in every process, asked for or not, so it imports nothing heavy.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_plugin_lowbit.weight import QuantizedWeight

__version__ = "0.2.0"
__all__ = ["QuantizedWeight", "choose_platform", "register"]


def choose_platform() -> str | None:
    """The `vllm.platform_plugins` entry point: our CPU platform, where no other can run."""
    from vllm_plugin_lowbit.installation import print_last, vllm_version_problem

    if problem := vllm_version_problem():
        print_last(problem)
        return None
    from vllm_plugin_lowbit.serving.cpu.detection import platform_for_this_machine

    return platform_for_this_machine()


def register() -> None:
    """The `vllm.general_plugins` entry point: adds the `lowbit` quantization method."""
    from vllm_plugin_lowbit.installation import may_register

    if may_register():
        from vllm_plugin_lowbit.serving.registration import register_with_vllm

        register_with_vllm()


def __getattr__(name: str) -> Any:
    if name == "QuantizedWeight":
        from vllm_plugin_lowbit.weight import QuantizedWeight

        return QuantizedWeight
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
