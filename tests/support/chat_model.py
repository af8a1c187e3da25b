"""A real chat model as one GGUF file."""

from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from tests.support.gguf_files import byte_pair_metadata, convert, save

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chat_model(file, kind):
    """Returns the original tokenizer."""
    source = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"]))
    original = AutoTokenizer.from_pretrained(MODEL)
    _, metadata, tensors, _ = convert(source, lambda name: "Q8_0" if "embd" in name else kind)
    file.parent.mkdir()
    # As in many files, the end token that it names is not the one that ends a turn.
    vocabulary = byte_pair_metadata(original, "smollm") | {"tokenizer.ggml.eos_token_id": 0}
    save(file, "llama", metadata | vocabulary, tensors)
    return original
