"""Writes GGUF files as llama.cpp's converter does, with the gguf package's own names and codecs."""

import enum
import functools
import json
import math
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import edit_tensors, logits_of, write_model

Type = enum.IntEnum("Type", {**gguf.GGMLQuantizationType.__members__, "Q2_0": 42})
BLOCK_SIZES = gguf.GGML_QUANT_SIZES | {Type.Q2_0: (64, 18)}
# Where a block's fp16 scales are.
SCALE_OFFSETS = {
    **dict.fromkeys(("Q1_0", "Q2_0", "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
    **dict.fromkeys(("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), (0,)),
}
ARCHITECTURES = {
    "mixtral": "llama",
    "mistral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "deepseek_v2": "deepseek2",
    "gemma3_text": "gemma3",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}


def decode(data, kind):
    """The package decodes neither Q1_0 nor Q2_0."""
    if kind not in ("Q1_0", "Q2_0"):
        return gguf.dequantize(data, Type[kind])
    blocks = data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2]
    return ((levels - 1) * blocks[:, :2].view(np.float16)).reshape(*data.shape[:-1], -1)


def random_blocks(kind, rows, columns, seed=0):
    """Any bytes, but for scales that keep the values finite and near columns**-0.5."""
    random, (width, size) = np.random.default_rng(seed), BLOCK_SIZES[Type[kind]]
    blocks = random.integers(256, size=(rows * columns // width, size), dtype=np.uint8)
    if kind in SCALE_OFFSETS:
        scales = [blocks[:, offset : offset + 2].view(np.float16) for offset in SCALE_OFFSETS[kind]]
        for scale in scales:
            scale[:] = random.uniform(0.5, 1, scale.shape) * random.choice([-1, 1], scale.shape)
        spread = decode(blocks, kind).std()
        for scale in scales:
            scale[:] = scale.astype(np.float32) / spread / columns**0.5
    elif kind == "IQ1_M":  # Its scale's exponent is in the top bits of the last two words.
        blocks[:, -1] = blocks[:, -1] & 0x8F | 0x10
    else:
        blocks[:, :4] &= 0x7F if kind == "NVFP4" else 0xFF  # Its scales have no sign.
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, Type[kind])).max(1)
        is_tame = (largest > 1e-3) & (largest < 1e3)
        blocks = blocks[random.choice(np.flatnonzero(is_tame), len(blocks))]
    return blocks.reshape(rows, -1)


def encode(values, kind):
    """The stored array and what it decodes to. The package cannot quantize to every type."""
    try:
        stored = gguf.quantize(values.numpy(), Type[kind])
    except NotImplementedError:
        rows = random_blocks(
            kind, values[..., 0].numel(), values.shape[-1], int(torch.randint(999, ()))
        )
        stored = rows.reshape(*values.shape[:-1], -1)
    return stored, torch.tensor(decode(stored, kind))


def save(path, architecture, metadata, tensors, **options):
    """`tensors` holds an array and a type for each name."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif type(value) is bytes:
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (array, kind) in tensors.items():
        if kind == "Q2_0":  # The package would look up the size of its blocks in uint8.
            shape = (*array.shape[:-1], array.shape[-1] // 18 * 64)
            writer.add_tensor(name, array.view(np.int8), shape, Type[kind])
        else:
            writer.add_tensor(name, array, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def metadata_of(config, architecture):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    is_scaled = rope["rope_type"] in ("linear", "yarn")
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.value_length": head,
        "attention.sliding_window": config.get("sliding_window"),
        "expert_count": config.get("num_local_experts") or config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head * rope.get("partial_rotary_factor", 1)),
        "rope.scaling.type": rope["rope_type"] if is_scaled else None,
        "rope.scaling.factor": rope["factor"] if is_scaled else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
    }
    if architecture.startswith("qwen35"):
        keys |= {
            "full_attention_interval": config["layer_types"].index("full_attention") + 1,
            "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
            "rope.dimension_sections": [*rope["mrope_section"], 0],
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": config["linear_num_value_heads"],
            "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        }
    tensors = {}
    if rope["rope_type"] == "longrope":
        original = rope["original_max_position_embeddings"]
        growth = math.log(config["max_position_embeddings"] / original) / math.log(original)
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + growth)
        tensors = {
            f"rope_factors_{k}.weight": torch.tensor(rope[f"{k}_factor"]) for k in ("long", "short")
        }
    return {f"{architecture}.{key}": value for key, value in keys.items()}, tensors


def llama3_factors(folder):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = AutoConfig.from_pretrained(folder)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    return (
        config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    )


def tiled_order(config, size):
    """llama.cpp's order for a dimension of Qwen3.5 that ends with something for each value head."""
    heads, shared = config["linear_num_value_heads"], config["linear_num_key_heads"]
    first = max(0, size - heads * config["linear_value_head_dim"])
    tiled = torch.arange(first, size).view(shared, heads // shared, -1).transpose(0, 1)
    return torch.cat([torch.arange(first), tiled.flatten()])


def convert_linear_attention(config, name, tensor, kind):
    """The stored array, its type, and what it decodes to."""
    if name.endswith("ssm_norm.weight"):
        return tensor.numpy(), "F32", tensor
    axis = int("ssm_out" in name)
    order = tiled_order(config, tensor.shape[axis])
    tiled = tensor.index_select(axis, order)
    if tensor.dim() != 2:
        return (-tiled.exp() if name.endswith("ssm_a") else tiled.squeeze()).numpy(), "F32", tensor
    array, decoded = encode(tiled, kind)
    return array, kind, decoded.index_select(axis, order.argsort())


def convert(folder, kind_of):
    """A checkpoint's architecture, metadata and tensors, and the values that they decode to."""
    config = json.loads((folder / "config.json").read_text())
    config.setdefault(
        "rope_parameters", {"rope_type": "default", "rope_theta": config.get("rope_theta")}
    )
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config["num_hidden_layers"])
    metadata, factors = metadata_of(config, architecture)
    if config["rope_parameters"].get("rope_type") == "llama3":
        factors = {"rope_freqs.weight": llama3_factors(folder)}
    tensors = {name: (values.numpy(), "F32") for name, values in factors.items()}

    values = {name: t.float() for name, t in load_file(folder / "model.safetensors").items()}
    stacks = {}
    for name in sorted(values, key=lambda name: (len(name), name)):  # Expert 9 before expert 10.
        before, is_expert, after = name.partition(".experts.")
        merged = before + is_expert + after.partition(".")[2]
        merged = merged.replace(".dt_bias", ".dt_proj.bias")
        stacks.setdefault(names.get_name(merged, try_suffixes=(".weight", ".bias")), []).append(
            name
        )
    for stored_name, members in sorted(stacks.items(), reverse=True):  # So v comes before q.
        tensor = (
            torch.stack([values[name] for name in members])
            if "exps" in stored_name
            else values[members[0]]
        )
        if ".linear_attn." in members[0]:
            *tensors[stored_name], values[members[0]] = convert_linear_attention(
                config, stored_name, tensor, kind_of(stored_name)
            )
            continue
        tensor = tensor[0] if "gate_inp_shexp" in stored_name else tensor
        order = torch.arange(len(tensor))
        if architecture in ("llama", "mistral3") and stored_name.split(".")[-2] in (
            "attn_q",
            "attn_k",
        ):
            order = (
                order.view(-1, 2, metadata[f"{architecture}.attention.key_length"] // 2)
                .transpose(1, 2)
                .flatten()
            )
        offset = int(
            architecture.startswith(("gemma3", "qwen35")) and stored_name.endswith("norm.weight")
        )
        kind = "F32" if tensor.dim() == 1 or "gate_inp" in stored_name else kind_of(stored_name)
        array, decoded = encode(tensor[order] + offset, kind)
        tensors[stored_name] = (array, kind)
        if kind == "NVFP4":
            factors = (1 + torch.rand(len(members))) / decoded.std() / tensor.shape[-1] ** 0.5
            decoded = decoded * factors.view(*tensor.shape[:-2], 1, 1)
            for ending in ("scale", "input_scale"):
                tensors[stored_name.replace("weight", ending)] = (factors.numpy(), "F32")
        decoded = decoded[order.argsort()] - offset
        values |= dict(
            zip(members, decoded.view(-1, *values[members[0]].shape).clone(), strict=True)
        )
    return architecture, metadata, tensors, values


def write_gguf(
    path,
    family="llama",
    kind_of=lambda name: "Q4_0",
    metadata=None,
    split=0,
    without=(),
    **settings,
):
    """Saves a tiny random model, and returns its `input_ids` and the `logits` of transformers.

    `without` has the endings of transformers' names for biases that the file leaves out.
    """
    source = path.parent / "source"
    tokens = write_model(source, family, **settings)["input_ids"]
    if without:
        edit_tensors(source, lambda all: [all[n].zero_() for n in all if n.endswith(without)])
    architecture, own_metadata, tensors, values = convert(source, kind_of)
    tensors = {name: tensor for name, tensor in tensors.items() if tensor[0].any()}
    save(path, architecture, own_metadata | (metadata or {}), tensors, split_max_tensors=split)
    (source / "model.safetensors").unlink()
    save_file({name: value.clone() for name, value in values.items()}, source / "model.safetensors")
    return {"input_ids": tokens, "logits": logits_of(source, tokens)}


@functools.cache
def _converted(family, settings):
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        write_model(Path(folder), family, **sizes | dict(settings))
        return convert(Path(folder), lambda name: "F16")[:3]


def write_edited(path, family="llama", keys=None, tensors=None, **settings):
    """A very small model with these keys and F32 tensors. {} in a key is the architecture."""
    architecture, metadata, stored = _converted(family, tuple(settings.items()))
    edits = {key.replace("{}", architecture): value for key, value in (keys or {}).items()}
    more = {name: (values.numpy(), "F32") for name, values in (tensors or {}).items()}
    path.unlink(missing_ok=True)
    save(path, architecture, metadata | edits, stored | more)
    return path


def byte_pair_metadata(tokenizer, pre, size=0):
    """`tokenizer` is transformers'."""
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    kinds = {added["id"]: 3 if added["special"] else 4 for added in described["added_tokens"]}
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    padding = [f"[PAD{index}]" for index in range(len(tokens), size)]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens + padding,
        "token_type": [kinds.get(index, 1) for index in range(len(tokens))] + [5] * len(padding),
        "merges": [" ".join(pair) for pair in described["model"]["merges"]],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    template = {"tokenizer.chat_template": tokenizer.chat_template}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template
