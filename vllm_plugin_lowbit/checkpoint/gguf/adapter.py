"""Reads and writes the GGUF adapters of llama.cpp and Ollama."""

import hashlib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import gguf
import torch
from transformers import PreTrainedConfig

from vllm_plugin_lowbit.checkpoint.adapters.checks import SAME_MODEL
from vllm_plugin_lowbit.checkpoint.adapters.factors import Factors, as_peft, plain_name
from vllm_plugin_lowbit.checkpoint.adapters.peft_files import AdapterFiles
from vllm_plugin_lowbit.checkpoint.gguf.adapter_layout import (
    AdapterLayout,
    Share,
    layer_factors,
    stored_factors,
)
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.places import EMBEDDING, HEAD
from vllm_plugin_lowbit.checkpoint.gguf.writing import NewTensor, write_gguf
from vllm_plugin_lowbit.checkpoint.model_config import takes_images
from vllm_plugin_lowbit.formats.stored import CheckpointError

KEYS = gguf.Keys.Adapter
FACTOR = re.compile(r"(?P<matrix>.+)\.lora_[ab]")
# llama.cpp would load an adapter for these, and then multiply by the matrix alone.
NEVER_APPLIED = {
    **dict.fromkeys(
        ("deepseek2", "deepseek32", "glm-dsa"),
        re.compile(r"blk\.\d+\.(attn_(?!output)|indexer)|output\."),
    ),
    "nemotron_h_moe": re.compile(r"blk\.\d+\.ffn_latent"),
    "gemma4": re.compile(r"per_layer_(token_embd|model_proj)\."),
}
MERGE = "Leave out --adapter-only to merge it, or train it without that layer."


def read_gguf_adapter(path: Path, config: PreTrainedConfig) -> AdapterFiles:
    """As PEFT would have saved it for the model of `config`. Nothing stays mapped."""
    file = Container(path)
    alpha = _checked_alpha(file)
    layout = AdapterLayout.of_config(config, file.architecture)
    text = "model.language_model." if takes_images(config) else "model."
    factors: dict[str, Factors] = {}
    for name, stored in _pairs_in(file).items():
        shares = layout.shares(name)
        if not shares:
            fix = f"{SAME_MODEL} Routed experts take none."
            raise file.error(
                f"changes {name!r:.100}, which is no matrix that takes an adapter", fix
            )
        scaled = stored._replace(up=stored.up * (alpha / len(stored.down) if alpha else 1))
        for share, own in layer_factors(name, shares, scaled):
            layer = re.sub(r"^model\.", text, share.layer)
            if earlier := factors.get(layer):
                if share.place.piece[1] == 1:
                    raise file.error(f"changes {share.layer} twice")
                own = Factors(
                    torch.cat([earlier.down, own.down]), torch.cat([earlier.up, own.up], 1)
                )
            factors[layer] = own
    if not factors:
        raise file.error("changes nothing", "Convert the adapter again.")
    digest = hashlib.sha256(repr((alpha, file.architecture)).encode())
    for name, tensor in file.tensors.items():
        digest.update(repr((name, tensor.ggml_type, tensor.shape)).encode())
        digest.update(tensor.data.numpy().data)
    return AdapterFiles(*as_peft(factors), digest.hexdigest())


def _checked_alpha(file: Container) -> float:
    kind = file.metadata.get("general.type", "model")
    if (kind, file.metadata.get(KEYS.TYPE)) != ("adapter", "lora"):
        raise file.error("is not a LoRA adapter", "Name the adapter's own file.")
    if file.metadata.get(KEYS.ALORA_INVOCATION_TOKENS):
        raise file.error("is an activated LoRA", "Only plain LoRA can be used.")
    alpha = file.metadata.get(KEYS.LORA_ALPHA, 0)
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise file.error(f"has {KEYS.LORA_ALPHA} = {alpha!r:.100}, which is no finite number")
    return alpha


def _pairs_in(file: Container) -> dict[str, Factors]:
    pairs = {}
    for name in file.tensors:
        if not (match := FACTOR.fullmatch(name)):
            fix = "Only low-rank factors can be used. Merge it into the original model instead."
            raise file.error(f"stores {name!r:.100}, which would be left unused", fix)
        if (matrix := match["matrix"]) in pairs:
            continue
        both = [file.tensors.get(f"{matrix}.lora_{letter}") for letter in "ab"]
        if not all(both):
            raise file.error(f"has only one of the two factors of {matrix!r:.100}")
        # ggml drops a last dimension of 1, as that of a rank of 1.
        a, b = (each.dequantize().view(-1, each.shape[-1]) for each in filter(None, both))
        pairs[matrix] = pair = Factors(b.T, a) if matrix == EMBEDDING else Factors(a, b)
        if "_exps" not in matrix and len(pair.down) != pair.up.shape[1]:
            raise file.error(f"has factors of different ranks for {matrix!r:.100}")
    return pairs


def adapted_matrices(
    layout: AdapterLayout, names: Iterable[str], layers: Collection[str]
) -> dict[str, list[Share]]:
    """Those of `names` that hold any of these layers."""
    return {
        name: shares
        for name in names
        if (shares := layout.shares(name))
        if any(plain_name(share.layer) in layers for share in shares)
    }


def check_llama_cpp_applies(layout: AdapterLayout, names: Iterable[str], is_tied: bool) -> None:
    never_applied = NEVER_APPLIED.get(layout.architecture)
    for name in names:
        if is_tied and name in (EMBEDDING, HEAD):
            cause = "llama.cpp cannot adapt an embedding or a head that are one matrix"
            raise CheckpointError(f"The adapter changes {name}, but {cause}. {MERGE}")
        if never_applied and never_applied.match(name):
            cause = f"llama.cpp would ignore that in {layout.architecture}"
            raise CheckpointError(f"The adapter changes {name}, but {cause}. {MERGE}")


def write_gguf_adapter(
    path: Path,
    architecture: str,
    matrices: Mapping[str, list[Share]],
    factors: Mapping[str, Factors],
    alpha: float,
) -> None:
    """llama.cpp scales each product by alpha over its rank. Any other scale goes into a factor."""
    tensors = []
    for name, shares in matrices.items():
        down, up = stored_factors(shares, factors)
        up *= len(down) / alpha
        a, b = (up, down.T) if name == EMBEDDING else (down, up)
        tensors += [NewTensor.of(f"{name}.lora_a", a), NewTensor.of(f"{name}.lora_b", b)]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(KEYS.TYPE, "lora")
    writer.add_float32(KEYS.LORA_ALPHA, alpha)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    write_gguf(writer, tensors)
