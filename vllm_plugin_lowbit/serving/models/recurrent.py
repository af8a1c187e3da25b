"""What the families with recurrent layers need of their configs."""

from transformers import PreTrainedConfig

from vllm_plugin_lowbit.checkpoint.state_sizes import SIZE_MULTIPLE, state_sizes

# vLLM's code for Nemotron-H has these whatever its config says.
FIXED_ACTIVATIONS = {"mamba_hidden_act": "silu", "mlp_hidden_act": "relu2"}


def unsupported_recurrence(config: PreTrainedConfig, ranks: int) -> list[str]:
    """What keeps a model's recurrent layers from running on a CPU, split among so many ranks."""
    if not (sizes := state_sizes(config)):
        return ["recurrent or linear-attention layers of a kind that has no kernel here"]
    if sizes.head_size % SIZE_MULTIPLE or sizes.key_size % SIZE_MULTIPLE:
        return [f"recurrent heads or states whose size is no multiple of {SIZE_MULTIPLE}"]
    if sizes.shares % ranks:
        return [
            f"recurrent layers that cannot be split among {ranks} ranks, but only by a divisor of "
            f"{sizes.shares}. Change --tensor-parallel-size, or use --pipeline-parallel-size"
        ]
    return [
        f"{key} {found!r} in place of {expected!r}"
        for key, expected in FIXED_ACTIVATIONS.items()
        if (found := getattr(config, key, expected)) != expected
    ]
