"""Writes gguf-towers.tar.xz with llama.cpp's own converter: a GGUF and an `mmproj` a family.

    python -m tests.checkpoints.towers_with_llama_cpp LLAMA_CPP_SOURCE

The files are from the source in llama-cpp-python 0.3.38. A reference has the tokens that
transformers' processor makes of `PROMPT` and `IMAGE`, and the logits of the last ones.
"""

import importlib
import string
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.checkpoints.families_with_llama_cpp import make_compressible, pack
from tests.support.models import edit_tensors, randomize
from tests.support.vision_models import IMAGE, PROMPT, QWEN_MARKERS, TOWERS_ARCHIVE, ids_of

TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
TEXT |= {"bos_token_id": 0, "eos_token_id": 0, "rms_norm_eps": 1e-6}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
TOWER = {"depth": 3, "num_heads": 2, "patch_size": 4}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 32}
QWEN3 = {"head_dim": 16, "rope_parameters": ROPE | {"mrope_interleaved": True}}
QWEN3_TOWER = SIZES | {"num_position_embeddings": 16}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TIED = {"tie_word_embeddings": True}
# The settings of the text, and of the tower. As in the real Qwen2.5-VL, no block divides one width.
MODELS = {
    "qwen2_vl": ({}, {"embed_dim": 32, "hidden_size": 32, "mlp_ratio": 2}),
    "qwen2_5_vl": (TIED, SIZES | {"fullatt_block_indexes": [1], "intermediate_size": 44}),
    "qwen3_vl": (QWEN3 | TIED, QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]}),
    "qwen3_vl_moe": (QWEN3 | EXPERTS, QWEN3_TOWER | {"deepstack_visual_indexes": [1]}),
}
KEPT_POSITIONS = 20


def processor_for(family):
    words = ["<|endoftext|>", "\u0120", ".", "?", *string.ascii_letters]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens=QWEN_MARKERS, eos_token=words[0]
    )
    if family.startswith("qwen2"):
        own = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
        videos = transformers.Qwen2VLVideoProcessor()
    else:
        own = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
        own |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        videos = transformers.Qwen3VLVideoProcessor()
    images = transformers.Qwen2VLImageProcessor(patch_size=TOWER["patch_size"], **own)
    whole = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]
    return whole(images, tokenizer, videos)


def new_model(family, tokenizer):
    """Its matrices are exact in Q8_0, so transformers runs the very values of the files."""
    gguf, (text, tower) = importlib.import_module("gguf"), MODELS[family]
    config = transformers.AutoConfig.for_model(
        family,
        text_config=TEXT | {"rope_parameters": dict(ROPE)} | text,
        vision_config=TOWER | tower,
        tie_word_embeddings=TIED.keys() <= text.keys(),
        **ids_of(tokenizer, QWEN_MARKERS),
    )
    torch.manual_seed(0)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    kind = gguf.GGMLQuantizationType.Q8_0
    make_compressible(model.state_dict(), family)
    for tensor in model.state_dict().values():
        if tensor.dim() in (2, 3) and tensor.shape[-1] % 32 == 0:
            stored = gguf.quantize(tensor.numpy(), kind)
            tensor.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
        elif tensor.dim() == 5:  # `randomize` took a patch's side for its number of inputs.
            tensor.mul_(4).round_().div_(16)
    return model


def turn_experts(tensors):
    """The converter expects them as they were published: [experts, inputs, outputs]."""
    tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if each.dim() == 3}


def convert(source, target, is_tower):
    gguf, conversion = map(importlib.import_module, ("gguf", "conversion"))
    architecture = conversion.ModelBase.load_hparams(source, False)["architectures"][0]
    converter = conversion.get_model_class(architecture, mmproj=is_tower)
    converter.get_vocab_base_pre = lambda *_: "qwen2"  # It knows tokenizers by their hashes.
    converter(source, gguf.LlamaFileType.MOSTLY_Q8_0, target).write()


def write(family, source, target):
    processor = processor_for(family)
    model = new_model(family, processor.tokenizer)
    model.save_pretrained(source)
    processor.save_pretrained(source)
    edit_tensors(source, turn_experts)
    convert(source, target / f"{family}.gguf", is_tower=False)
    convert(source, target / f"mmproj-{family}.gguf", is_tower=True)
    inputs = processor(text=PROMPT, images=IMAGE, return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits[0, -KEPT_POSITIONS - 1 : -1].clone()
    reference = {"input_ids": inputs["input_ids"][0].short(), "logits": logits}
    save_file(reference, target / f"{family}.safetensors")


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1], "gguf-py"))]
    with tempfile.TemporaryDirectory() as sources, tempfile.TemporaryDirectory() as folder:
        for family in MODELS:
            write(family, Path(sources, family), Path(folder))
        pack(Path(folder), TOWERS_ARCHIVE)
