"""Writes the GGUF files here with llama.cpp's own converter and quantizer, and runs them in it.

    python -m tests.checkpoints.with_llama_cpp LLAMA_CPP_SOURCE [NAME...]

It needs llama-cpp-python, of the same version as that source. The files are from 0.3.38.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.families import CONVERTED, RECENT
from tests.support.models import edit_config, edit_tensors, logits_of, write_model
from tests.support.references import CHECKPOINTS

SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}
SMALL_STATE = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
SMALLEST = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
# Only their text is in a model's GGUF, and that part is the plain family's.
WITH_TOWERS = {
    "qwen2-vl": "Qwen2VLForConditionalGeneration",
    "qwen3-vl": "Qwen3VLForConditionalGeneration",
}
NOT_QUANTIZED = ("router", "gate.weight", "conv1d", "_bias", "per_layer_model_projection")


def make_exact_in_q4_0(tensors, is_transposed):
    """Then transformers can run the very values that the file will hold."""
    gguf = importlib.import_module("gguf")
    for name, tensor in tensors.items():
        is_skipped = any(word in name for word in NOT_QUANTIZED) and "input_gate" not in name
        if tensor.dim() > 1 and not is_skipped:
            tensors[name] = tensor.float()
            rows = tensors[name].mT if is_transposed and tensor.dim() == 3 else tensors[name]
            kind = gguf.GGMLQuantizationType.Q4_0
            if name.endswith("kv_b_proj.weight"):  # Each head's keys are stored transposed.
                keys, rows = rows.view(
                    SMALLEST["num_attention_heads"], 2, -1, rows.shape[1]
                ).unbind(1)
                stored = gguf.quantize(keys.mT.contiguous().numpy(), kind)
                keys.mT.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
            stored = gguf.quantize(rows.contiguous().numpy(), kind)
            rows.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))


def round_as_converted(tensors):
    """Qwen3.5's file holds 1 + norm and -exp(A_log), which the converter computes in fp16."""
    for name, tensor in tensors.items():
        if name.endswith("A_log"):
            tensors[name] = tensor.exp().float().log()
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            tensors[name] = (tensor + 1).float() - 1


def convert(folder, target):
    gguf, conversion = map(importlib.import_module, ("gguf", "conversion"))
    config = conversion.ModelBase.load_hparams(folder, False)
    converter = conversion.get_model_class(config["architectures"][0])
    converter.no_mtp = True
    model = converter(
        folder, gguf.LlamaFileType.ALL_F32, target, fuse_qkv=config["model_type"] == "gpt_oss"
    )

    def no_tokenizer():
        model.gguf_writer.add_tokenizer_model("none")
        model.gguf_writer.add_vocab_size(config["vocab_size"])

    # Gemma's converter counts the tokens here.
    listed = {"model": {"vocab": list(range(config["vocab_size"]))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(listed))
    model.set_vocab = no_tokenizer
    model.write()


def quantize(llama, source, target):
    options = llama.llama_model_quantize_default_params()
    options.ftype, options.pure = llama.LLAMA_FTYPE_MOSTLY_Q4_0, True
    assert llama.llama_model_quantize(bytes(source), bytes(target), options) == 0


def run(llama, file, tokens):
    model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    context = llama.llama_init_from_model(model, llama.llama_context_default_params())
    size, rows = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)), []
    for token in tokens.tolist():
        one = (llama.llama_token * 1)(token)
        assert llama.llama_decode(context, llama.llama_batch_get_one(one, 1)) == 0
        rows.append(llama.llama_get_logits_ith(context, -1)[:size])
    return torch.tensor(rows)


def write(llama, name, source):
    family, settings = (RECENT | CONVERTED)[name]
    is_recurrent = "linear_num_key_heads" in settings
    settings = (
        settings | (SMALL if name in RECENT else SMALLEST) | (SMALL_STATE if is_recurrent else {})
    )
    if name in CONVERTED and "num_experts_per_tok" in settings:
        settings["hidden_size"] = 32
    torch.manual_seed(0)
    tokens = write_model(source, family, **settings)["input_ids"]
    if family == "qwen3_next":  # As `randomize` does for Qwen3.5, which is as chaotic.
        edit_tensors(source, lambda tensors: tensors["model.embed_tokens.weight"].mul_(16))
    edit_tensors(source, lambda tensors: make_exact_in_q4_0(tensors, family == "gpt_oss"))
    file = CHECKPOINTS / f"gguf-{name}" / "model.gguf"
    file.with_name("reference").mkdir(parents=True, exist_ok=True)
    config = (source / "config.json").read_text()
    if name in WITH_TOWERS:
        rope = json.loads(config)["rope_parameters"] | {"mrope_section": [6, 5, 5]}
        edit_config(
            source, architectures=[WITH_TOWERS[name]], rope_parameters=rope, vision_config={}
        )
    convert(source, source / "wide.gguf")
    (source / "config.json").write_text(config)
    quantize(llama, source / "wide.gguf", file)
    if is_recurrent or family == "gemma2":
        edit_tensors(source, round_as_converted)
    logits = {"logits": logits_of(source, tokens), "llama_cpp_logits": run(llama, file, tokens)}
    save_file({"input_ids": tokens, **logits}, file.parent / "reference/expected.safetensors")


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1], "gguf-py"))]
    for name in sys.argv[2:] or RECENT | CONVERTED:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, name)
            write(importlib.import_module("llama_cpp.llama_cpp"), name, source)
