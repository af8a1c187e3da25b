"""The sizes of a model's recurrent layers, which each family's config spells in its own way."""

from typing import NamedTuple

from transformers import PreTrainedConfig

SIZE_MULTIPLE = 16  # For the CPU kernels: of a head's sizes, and of a convolution's channels.
GATED_DELTA = (
    "linear_conv_kernel_dim",
    "linear_num_value_heads",
    "linear_value_head_dim",
    "linear_num_key_heads",
    "linear_key_head_dim",
)
# The keys that hold the fields of `StateSizes`, by the type of model.
KEYS = {
    "qwen3_next": GATED_DELTA,
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": GATED_DELTA,
    "granitemoehybrid": (
        "mamba_d_conv",
        "mamba_n_heads",
        "mamba_d_head",
        "mamba_n_groups",
        "mamba_d_state",
    ),
    "nemotron_h": (
        "conv_kernel",
        "mamba_num_heads",
        "mamba_head_dim",
        "n_groups",
        "ssm_state_size",
    ),
}
SHORT_CONVOLUTIONS = ("lfm2", "lfm2_moe")


class StateSizes(NamedTuple):
    """A convolution, and then a matrix for each head. The heads of a group share their keys."""

    taps: int
    heads: int
    head_size: int
    groups: int = 0
    key_size: int = 0

    @property
    def elements(self) -> int:
        """In one layer, for one sequence."""
        values = self.heads * self.head_size
        return (self.taps - 1) * (2 * self.groups * self.key_size + values) + values * self.key_size

    @property
    def shares(self) -> int:
        """Tensor parallel can split the layer among any number of ranks that divides this."""
        return self.groups or self.head_size // SIZE_MULTIPLE


def state_sizes(config: PreTrainedConfig) -> StateSizes | None:
    """None for a family whose recurrent layers lowbit has no kernel for, or that has none."""
    kinds = getattr(config, "layer_types", None) or ()
    if config.model_type in SHORT_CONVOLUTIONS and "conv" in kinds:
        return StateSizes(config.conv_L_cache, 1, config.hidden_size)
    if config.model_type in KEYS and "linear_attention" in kinds:
        return StateSizes(*(getattr(config, key) for key in KEYS[config.model_type]))
    return None
