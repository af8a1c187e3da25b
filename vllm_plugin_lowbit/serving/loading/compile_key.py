"""vLLM caches compiled graphs, and ours hold layouts as constants that its key knows nothing of."""

import hashlib

from vllm.config import VllmConfig

from vllm_plugin_lowbit.installation import DISTRIBUTION, version_of

KEY = "lowbit_layouts"


def add_to_compile_key(config: VllmConfig, layouts: object) -> None:
    """The key is taken from the config at the first forward pass, and so after every layer's."""
    if isinstance(extra := config.additional_config, dict):
        described = repr((extra.get(KEY) or version_of(DISTRIBUTION), layouts))
        extra[KEY] = hashlib.sha256(described.encode()).hexdigest()
