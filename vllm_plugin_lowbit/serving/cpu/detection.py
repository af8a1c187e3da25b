"""Whether this machine is ours to take. This runs before vLLM has a platform."""

from collections.abc import Callable

from vllm.platforms import builtin_platform_plugins
from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

from vllm_plugin_lowbit.installation import NAME

PLATFORM = "vllm_plugin_lowbit.serving.cpu.platform.LowbitCpuPlatform"


def platform_for_this_machine() -> str | None:
    plugins = builtin_platform_plugins | load_plugins_by_group(PLATFORM_PLUGINS_GROUP)
    is_taken = any(_claims(plugin) for name, plugin in plugins.items() if name != NAME)
    return None if is_taken else PLATFORM


def _claims(plugin: Callable[[], str | None]) -> bool:
    try:
        return plugin() is not None
    except Exception:  # vLLM also takes any failure for "not this platform".
        return False
