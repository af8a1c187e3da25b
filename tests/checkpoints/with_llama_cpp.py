"""Writes the GGUF files here with llama.cpp's own converter and quantizer, and runs them in it.

    python -m tests.checkpoints.with_llama_cpp LLAMA_CPP_SOURCE

It needs llama-cpp-python, of the same version as that source. The files are from 0.3.38.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.families import RECENT
from tests.support.models import edit_tensors, logits_of, write_model
from tests.support.references import CHECKPOINTS

SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_attention_heads": 2}
SMALL_STATE = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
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
        folder, gguf.LlamaFileType.ALL_F32, target, fuse_qkv="num_local_experts" in config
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
    family, settings = RECENT[name]
    settings = settings | SMALL | (SMALL_STATE if "qwen" in name else {})
    torch.manual_seed(0)
    tokens = write_model(source, family, **settings)["input_ids"]
    edit_tensors(source, lambda tensors: make_exact_in_q4_0(tensors, family == "gpt_oss"))
    file = CHECKPOINTS / f"gguf-{name}" / "model.gguf"
    file.with_name("reference").mkdir(parents=True, exist_ok=True)
    convert(source, source / "wide.gguf")
    quantize(llama, source / "wide.gguf", file)
    if "qwen" in name:
        edit_tensors(source, round_as_converted)
    logits = {"logits": logits_of(source, tokens), "llama_cpp_logits": run(llama, file, tokens)}
    save_file({"input_ids": tokens, **logits}, file.parent / "reference/expected.safetensors")


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1], "gguf-py"))]
    for name in RECENT:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, name)
            write(importlib.import_module("llama_cpp.llama_cpp"), name, source)
