"""A tiny GGUF with its `mmproj`, and the model in transformers that the two stand for."""

import gguf
import torch
import transformers
from tokenizers import pre_tokenizers

from tests.support.gguf_files import encode, save, write_gguf
from tests.support.models import randomize
from tests.support.references import reference_checkpoint
from tests.support.vision_models import GEMMA_3_MARKERS, GEMMA_MARKERS, IMAGE, QWEN_MARKERS
from vllm_plugin_lowbit import hf

TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def gemma3(text, tokenizer, ids):
    tower = TOWER | {"num_attention_heads": 2, "image_size": 64, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=tower | {"vision_use_head": False},
        mm_tokens_per_image=4,
        **{f"{name}_index": index for name, index in ids.items()},
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return config, transformers.Gemma3Processor(images, tokenizer, image_seq_length=4), "gemma3"


def gemma4(text, tokenizer, ids):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    extras = {"use_clipped_linears": True, "standardize": True, "position_embedding_size": 64}
    text.use_bidirectional_attention, text.pad_token_id = "vision", 0
    config = transformers.Gemma4Config(
        text_config=text,
        vision_config=TOWER | heads | extras,
        **{f"{name}_id": index for name, index in ids.items()},
    )
    parts = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4ImageProcessor()
    processor = transformers.Gemma4Processor(*parts, tokenizer, transformers.Gemma4VideoProcessor())
    return config, processor, "gemma4v"


def qwen(text, tokenizer, ids):
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text,
        vision_config=tower | {"out_hidden_size": 64, "num_position_embeddings": 64},
        **{f"{name}_id": index for name, index in ids.items()},
    )
    size = {"shortest_edge": 65536, "longest_edge": 16777216}
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size=size, **HALVES)
    videos = transformers.Qwen3VLVideoProcessor()
    return config, transformers.Qwen3VLProcessor(images, tokenizer, videos), "qwen3vl_merger"


# What builds the original, its markers, and what stands for an image in a prompt.
FAMILIES = {
    "gemma3": (gemma3, GEMMA_3_MARKERS, "<start_of_image>"),
    "gemma4": (gemma4, GEMMA_MARKERS, "<|image|>"),
    "qwen3.5": (qwen, QWEN_MARKERS, "<|vision_start|><|image_pad|><|vision_end|>"),
}


def write_text_model(path, family, markers):
    """With a vocabulary of the markers and of single letters."""
    if family == "gemma3":
        source = path.with_name("bare.gguf")
        write_gguf(source, "gemma3_text", query_pre_attn_scalar=32, sliding_window=64)
    else:
        source = reference_checkpoint(f"gguf-{family}")[0]
    reader = gguf.GGUFReader(source)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    architecture, special = keys["general.architecture"], ["<pad>", "<eos>", *markers.values()]
    special += ["\n" * count for count in range(1, 5)]  # Gemma 3 puts them around an image.
    letters = sorted(pre_tokenizers.ByteLevel.alphabet(), key=lambda x: x not in "\u0120\u010a")
    letters = [*letters[:2], *sorted(letters[2:])]
    vocabulary = {
        **{"model": "gpt2", "pre": "gpt-2", "tokens": [*special, *letters][:200]},
        **{"token_type": ([3] * len(special) + [1] * 200)[:200], "eos_token_id": 1},
        "padding_token_id": 0,
    }
    keys = {name: value for name, value in keys.items() if name.startswith(f"{architecture}.")}
    keys[f"{architecture}.context_length"] = 512
    keys |= {f"tokenizer.ggml.{name}": value for name, value in vocabulary.items()}
    tensors = {each.name: (each.data, each.tensor_type.name) for each in reader.tensors}
    save(path, architecture, keys, tensors)


def stored_tower(model):
    """As llama.cpp's converter names and arranges it."""
    names, own = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2), {}
    for name, values in model.state_dict().items():
        if "language_model" in name or "lm_head" in name:
            continue
        if model.config.model_type == "gemma4":
            name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
            name = name.replace(".linear.", ".").replace("_table", "_table.weight")
            if "input_proj" in name:
                values = values.view(-1, 16, 16, 3).permute(0, 3, 1, 2)
        else:
            name = name.removeprefix("model.").replace("_weight", ".weight")
            name = name.replace("tower.vision_model.", "tower.").replace(
                "tower.", "tower.vision_model."
            )
        if name == "visual.patch_embed.proj.weight":
            own["v.patch_embd.weight"], own["v.patch_embd.weight.1"] = values.unbind(2)
            continue
        endings = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
        merger = {"linear_fc1": "mm.0", "linear_fc2": "mm.2", "norm": "v.post_ln"}
        stored = names.get_name(name, try_suffixes=endings)
        if ".merger." in name:
            stored = f"{merger[name.split('.')[2]]}.{name.split('.')[3]}"
        own[stored] = torch.atleast_1d(values + ("soft_emb_norm" in name))
    return own


def write_tower(path, model, projector, swaps=False):
    """Its blocks' matrices are in Q8_0, and `model` gets the values that they then have."""
    tower, tensors = model.config.vision_config, {}
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 2 and "vis" in name and (".layers." in name or ".blocks." in name):
            tensor.copy_(encode(tensor, "Q8_0")[1])
    for name, values in stored_tower(model).items():
        kind = "Q8_0" if values.dim() == 2 and ".blk." in name else "F32"
        if swaps:
            name = name.replace("_up", "_x").replace("_down", "_up").replace("_x", "_down")
        tensors[name] = (encode(values.contiguous(), kind)[0], kind)
    keys = {
        "projection_dim": model.config.text_config.hidden_size,
        **{"embedding_length": 64, "feed_forward_length": 96, "block_count": 2},
        **{"attention.head_count": 2, "patch_size": tower.patch_size, **HALVES},
        "image_size": getattr(tower, "image_size", 128),
    }
    metadata = {f"clip.vision.{key}": value for key, value in keys.items()}
    save(path, "clip", metadata | {"clip.projector_type": projector}, tensors)


def write_pair(folder, family, swaps=False):
    """Writes m.gguf and mmproj-m.gguf. Returns a prompt, with transformers' tokens and logits."""
    build, markers, placeholder = FAMILIES[family]
    write_text_model(folder / "m.gguf", family, markers)
    text, plain = (
        hf.load_model(folder / "m.gguf", activations="float"),
        hf.load_tokenizer(folder / "m.gguf"),
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer, extra_special_tokens=markers, pad_token="<pad>"
    )
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in markers.items()}
    config, processor, projector = build(text.config, tokenizer, ids)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for name, limit in randomize(model).eval().named_buffers():
        if name.endswith(("_min", "_max")):
            limit.fill_(2.5 if name.endswith("_max") else -2.5)
        elif ".std_" in name:
            limit.uniform_(0.5, 1.5)
    write_tower(folder / "mmproj-m.gguf", model, projector, swaps)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    prompt = f"See {placeholder} What is it?"
    inputs = processor(text=prompt, images=IMAGE, return_tensors="pt")
    with torch.no_grad():
        reference = {"input_ids": inputs["input_ids"][0], "logits": model(**inputs).logits[0]}
    return {"prompt": prompt, "multi_modal_data": {"image": IMAGE}}, reference
