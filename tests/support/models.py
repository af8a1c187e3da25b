"""Tiny random checkpoints of any architecture, with the logits that transformers gives them."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import writers

SIZES = {
    "vocab_size": 200,  # vLLM pads it.
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DEEPSEEK = {
    "head_dim": None,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 192,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
DEEPSEEK_V32 = {  # The sizes of its attention are fixed by vLLM's kernels.
    **{key: value for key, value in DEEPSEEK.items() if value is not None},
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "dtype": "bfloat16",
    "hidden_size": 1024,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_shared_experts": 1,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
    "quantization_config": writers.fp8_config(scale_fmt="ue8m0"),
}


def as_awq(name, weight):
    rounded = writers.rounded(weight)
    return rounded.values, writers.awq(rounded)


def as_act_order_gptq(name, weight):
    rounded = writers.rounded(weight, shuffled=True)
    return rounded.values, writers.gptq(rounded)


def as_compressed(name, weight):
    rounded = writers.rounded(weight)
    return rounded.values, writers.compressed(rounded, symmetric=False)


AWQ = (writers.awq_config(), as_awq)
GPTQ = (writers.gptq_config(desc_act=True), as_act_order_gptq)
COMPRESSED = (writers.compressed_config(writers.config_group(symmetric=False)), as_compressed)
BLOCK_FP8 = (writers.fp8_config(), lambda name, weight: writers.fp8(weight))


def is_projection(name):
    return not any(
        word in name for word in ("embed", "lm_head", "wte", "wpe")
    ) and not name.endswith((".gate", "_gate", "_a", "_b", "_ba", ".router", ".router.proj"))


def sized(**settings):
    """A setting of None is left out."""
    return {key: value for key, value in (SIZES | settings).items() if value is not None}


def randomize(model):
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 10
        else:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
    is_gemma_4, is_qwen = (model.config.model_type.startswith(x) for x in ("gemma4", "qwen3_5"))
    is_lfm2 = model.config.model_type.startswith("lfm2")
    for name, tensor in model.state_dict().items():
        # As in a trained model, a layer must add less than it finds. Otherwise these two are so
        # chaotic that transformers in bf16 is further from its own fp32 than the limit allows.
        if is_qwen and name.endswith("embed_tokens.weight"):
            tensor.normal_(std=2)
        elif is_gemma_4 and ".post_" in name:
            tensor *= 0.3
        elif is_lfm2 and name.endswith(("out_proj.weight", "w2.weight", "down_proj")):
            tensor *= 0.1  # Likewise: its convolution multiplies three inputs, and so their errors.
        elif name.endswith("A_log"):  # As drawn, most heads would forget everything at once.
            tensor.uniform_(-5, -1)
        elif name.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.05)
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.7, 1.3)
        elif name.endswith("q_norm.weight") and is_gemma_4:  # Its attention has no other scale.
            tensor *= len(tensor) ** -0.5
    return model


def logits_of(folder, tokens, attention="eager"):
    from transformers import AutoModelForCausalLM

    dense = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation=attention
    )
    with torch.no_grad():
        return dense(tokens[None]).logits[0]


def write_model(
    folder, family="llama", format_=None, quantizes=is_projection, length=24, **settings
):
    """Saves a checkpoint in `folder`, and returns its `input_ids` and `logits`.

    `format_` is a config and a function from a layer's name and weight to its values and tensors.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    given = sized(**settings)
    if given.get("q_lora_rank") == 0:  # Its config says so with None, which `sized` leaves out.
        given["q_lora_rank"] = None
    model = randomize(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **given)))
    model.half().save_pretrained(folder)

    file = folder / "model.safetensors"
    values, stored = {name: tensor.float() for name, tensor in load_file(file).items()}, {}
    for name, tensor in values.items():
        layer = name.removesuffix(".weight")
        if format_ and tensor.dim() == 2 and layer != name and quantizes(layer):
            values[name], tensors = format_[1](layer, tensor)
            stored |= {f"{layer}.{suffix}": part.contiguous() for suffix, part in tensors.items()}
        else:
            stored[name] = tensor.half()
    save_file(values, file)
    tokens = torch.randint(3, given["vocab_size"], (length,))
    logits = logits_of(folder, tokens)
    file.unlink()
    save_file(stored, file)
    if format_:
        edit_config(folder, quantization_config=format_[0])
    return {"input_ids": tokens, "logits": logits}


def edit_config(folder, **changes):
    """A value of None removes its key."""
    file = folder / "config.json"
    config = json.loads(file.read_text()) | changes
    removed = {key for key, value in changes.items() if value is None}
    file.write_text(json.dumps({key: config[key] for key in config.keys() - removed}))


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


def stack_experts(tensors):
    """From one tensor an expert to transformers' own layout, with the gate and up fused."""
    for name in [name for name in tensors if ".experts.0.down_proj." in name]:
        prefix, suffix = name.split("0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{e}.{part}_proj.weight{suffix}") for e in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{prefix}gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
        tensors[f"{prefix}down_proj{suffix}"] = down
