"""Writes gguf-families.tar.xz, with what `with_llama_cpp.py` needs.

python -m tests.checkpoints.families_with_llama_cpp LLAMA_CPP_SOURCE [MODEL_TYPE...]
"""

import importlib
import lzma
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from tests.checkpoints.with_llama_cpp import convert, make_exact_in_q4_0, quantize
from tests.support.archived_families import ARCHIVE, ARCHIVED, SMALLEST, unpack
from tests.support.models import edit_config, edit_tensors, randomize, sized

BLOCKS = torch.randint(-7, 8, (64, 32), generator=torch.Generator().manual_seed(0)).float()
BLOCKS[range(64), torch.arange(64) % 32] = -8  # Q4_0 takes a block's scale from this.
# Most values take four bytes.
FOR_WORDS = {"id": lzma.FILTER_LZMA2, "preset": 7 | lzma.PRESET_EXTREME, "lc": 2, "lp": 2}
BUILDERS = {"modernbert": AutoModel, "modernbert.scores": AutoModelForSequenceClassification}
# The converter expects these as the published configs have them.
MODERN = {"global_attn_every_n_layers": 3, "layer_norm_eps": 1e-5}
MAMBA = {"layer_types": ["mamba", "attention", "mamba"]}
NO_EXPERTS = dict.fromkeys(("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"))
PATTERN = {"hybrid_override_pattern": "M-*M", "layers_block_type": None, "num_hidden_layers": 4}
VERBATIM = {"model_type": "custom"}  # Or transformers would bring the keys up to date.
AS_PUBLISHED = {
    "granitemoehybrid": MAMBA | {"num_experts_per_tok": 0},
    "granitemoehybrid.experts": MAMBA,
    "modernbert": MODERN,
    "modernbert.scores": MODERN,
    "nemotron_h": NO_EXPERTS | PATTERN | VERBATIM,
    "falcon": {"num_kv_heads": 1},
    "gpt_neox": {"rotary_pct": 0.5} | VERBATIM,
    "hunyuan_v1_moe": {"moe_intermediate_size": [32], "moe_topk": [2], "num_shared_expert": [1]},
}


def make_compressible(tensors, family):
    """Each is drawn by its name from a few blocks."""
    for name, tensor in tensors.items():
        is_turned = family == "llama4_text" and tensor.dim() == 3
        rows = tensor.mT if is_turned else tensor
        random = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        chosen = torch.randint(len(BLOCKS), (rows.numel() // 32 + 1,), generator=random)
        drawn = BLOCKS[chosen].flatten()[: rows.numel()].view(rows.shape) / 32
        if rows.dim() == 1 or rows.shape[-1] % 32:  # It keeps about its centre and its spread.
            drawn = rows.mean().round() + drawn * (4 if rows.std(correction=0) > 0.3 else 1)
        rows.copy_(drawn)
    latent = {name: each for name, each in tensors.items() if "kv_b_proj" in name}
    make_exact_in_q4_0(latent, is_transposed=False)
    tensors |= latent | {name: each.float() for name, each in tensors.items() if name not in latent}


def write(llama, family, source, target):
    torch.manual_seed(0)
    builder, model_type = BUILDERS.get(family, AutoModelForCausalLM), family.partition(".")[0]
    config = AutoConfig.for_model(model_type, **sized(**SMALLEST | ARCHIVED[family]))
    randomize(builder.from_config(config)).save_pretrained(source)
    edit_tensors(source, lambda tensors: make_compressible(tensors, family))
    model = builder.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.randint(3, config.vocab_size, (24,), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        logits = model(tokens[None])[0][0]
    logits = (logits.view(torch.int32) + 128 & -256).view(torch.float32)  # One byte less of each.
    save_file({"input_ids": tokens, "logits": logits}, target / f"{family}.safetensors")
    edit_config(source, **AS_PUBLISHED.get(family, {}))
    convert(source, source / "wide.gguf")
    quantize(llama, source / "wide.gguf", target / f"{family}.gguf")


def pack(folder, target=ARCHIVE):
    with (
        lzma.open(target, "wb", filters=[FOR_WORDS]) as compressed,
        tarfile.open(mode="w|", fileobj=compressed, format=tarfile.USTAR_FORMAT) as archive,
    ):
        for file in sorted(folder.iterdir(), key=lambda file: (file.suffix, file.name)):
            entry = tarfile.TarInfo(file.name)
            entry.size = file.stat().st_size
            with file.open("rb") as content:
                archive.addfile(entry, content)


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1], "gguf-py"))]
    with tempfile.TemporaryDirectory() as sources, tempfile.TemporaryDirectory() as folder:
        target = unpack(Path(folder)) if sys.argv[2:] else Path(folder)
        for family in sys.argv[2:] or ARCHIVED:
            library = importlib.import_module("llama_cpp.llama_cpp")
            write(library, family, Path(sources, family), target)
        pack(target)
