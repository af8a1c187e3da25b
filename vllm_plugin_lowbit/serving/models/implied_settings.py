"""Settings that transformers has in a family's code, and that vLLM looks for in its config.

A published config.json has them, but one that transformers makes from its config class does not.
"""

from transformers import PreTrainedConfig

BIASED_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
IMPLIED: dict[str, dict] = {
    "deepseek_v3": BIASED_SIGMOID,
    "deepseek_v32": BIASED_SIGMOID,
    "glm_moe_dsa": BIASED_SIGMOID | {"indexer_rope_interleave": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True},
}


def add_implied_settings(text_config: PreTrainedConfig) -> None:
    implied = IMPLIED.get(text_config.model_type, {})
    if text_config.model_type == "minimax_m2":  # A `partial_rotary_factor` comes before it.
        implied = implied | {"rotary_dim": text_config.head_dim}
    if text_config.model_type == "lfm2":
        implied = dict.fromkeys(["block_dim", "conv_dim"], text_config.hidden_size)
    for key, value in implied.items():
        if getattr(text_config, key, None) is None:
            setattr(text_config, key, value)
