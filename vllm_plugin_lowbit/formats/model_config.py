"""What a model's config.json says, under any of its spellings."""

from typing import Any

# transformers' own key, then that of older compressed-tensors exports, then MLX's.
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


def take_quantization_settings(config: Any) -> dict[str, Any] | None:
    """Removes every copy of them from a transformers config, and returns the one that counts."""
    found = [
        vars(owner).pop(key)
        for key in QUANTIZATION_KEYS
        for owner in (config, config.get_text_config())
        if isinstance(vars(owner).get(key), dict)
    ]
    return next(filter(None, found), None)
