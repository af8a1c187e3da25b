"""The stored tensors that a model can do without, by their names."""

import re

from transformers import PreTrainedConfig

HEAD = re.compile(r"(?:^|\.)(?:lm_head|embed_out)\.(?P<suffix>\w+)$")  # Spare if it is tied.
OF_THE_CACHE = r"([qkv]|kv|prob)_(scale|zero_point)"
CACHE_SCALE = re.compile(rf"(?P<attention>.+?)(\.[qkv]_proj)?\.(?P<suffix>{OF_THE_CACHE})")
# Harmless where a model does not take them: scales for a KV cache in FP8, and computed tables.
NOT_NEEDED = re.compile(
    rf"\.({OF_THE_CACHE}|inv_freq|position_ids|att(n|ention)\.(masked_)?bias)$"
    r"|\.([qkv]|kv)_fake_quantizer\.qscale_act$"  # As Mistral's own files name those scales.
)


def unneeded_tensors(config: PreTrainedConfig) -> re.Pattern[str]:
    """Those that are dropped before a model sees them: rotary tables, and layers for drafting."""
    tables = r"rotary_(pos_)?emb\.(inv_freq|cos_cached|sin_cached)$"
    return re.compile(f"{tables}|{mtp_tensors(config).pattern}")


def mtp_tensors(config: PreTrainedConfig, only_first: bool = False) -> re.Pattern[str]:
    text = config.get_text_config()
    extras = range(getattr(text, "num_nextn_predict_layers", None) or 0)
    apart = r"\.(?!layers\.[1-9])" if only_first else r"(\.|_layers\.)"
    numbers = [text.num_hidden_layers + extra for extra in (extras[:1] if only_first else extras)]
    patterns = [rf"^(model\.)?mtp{apart}", *(rf"(^|model\.)layers\.{n}\." for n in numbers)]
    return re.compile("|".join(patterns))
