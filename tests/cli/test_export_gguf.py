"""`lowbit export` to GGUF: merged files, and adapters."""

import numpy as np
import pytest
import torch

from tests.support import engine
from tests.support.adapters import edited_copy, write_adapter
from tests.support.commands import exact_logits, lowbit
from tests.support.gguf_files import save, write_gguf
from tests.support.references import NAMES, reference_checkpoint
from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.checkpoint.adapters.checks import Adapter
from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.opening import open_adapter, open_checkpoint

FILES = [name for name in NAMES if "gguf" in name]


def products(adapter, model):
    files = open_adapter(adapter, open_checkpoint(str(model)).read().config)
    factors = Adapter(files.config, files.tensors).factors()
    return {layer: up @ down for layer, (down, up) in factors.items()}


@pytest.mark.parametrize("name", FILES)
def test_a_merged_file_agrees_with_peft(tmp_path, name):
    model, reference = reference_checkpoint(name)
    tokens, adapter = reference["input_ids"], tmp_path / "adapter"
    adapted = write_adapter(model, adapter, tokens)
    lowbit("export", model, tmp_path / "wide.gguf", "--adapter", adapter, "--weights", "keep")
    assert engine.error(exact_logits(tmp_path / "wide.gguf", tokens), adapted) < 0.005
    lowbit("export", model, tmp_path / "out.gguf", "--adapter", adapter)
    assert engine.error(exact_logits(tmp_path / "out.gguf", tokens), adapted) < 0.04


@pytest.mark.parametrize("name", [name for name in FILES if "deepseek" not in name])
def test_an_adapter_is_read_as_it_was_written(tmp_path, name):
    model, reference = reference_checkpoint(name)
    adapter, out = tmp_path / "adapter", tmp_path / "out.gguf"
    settings = {"use_rslora": True, "exclude_modules": ["per_layer_model_projection"]}
    write_adapter(model, adapter, reference["input_ids"], **settings)
    lowbit("export", model, out, "--adapter", adapter, "--adapter-only")
    torch.testing.assert_close(products(out, model), products(adapter, model))


def test_a_merge_holds_an_adapters_whole_matrices_and_refuses_its_norms(tmp_path):
    model, adapter, out = tmp_path / "m.gguf", tmp_path / "adapter", tmp_path / "out.gguf"
    tokens = write_gguf(model, "llama")["input_ids"]
    write_adapter(model, adapter, tokens, target_modules=["o_proj"])
    names, base = ["lm_head", "model.layers.1.self_attn.q_proj"], hf.load_model(model)
    whole = {f"{name}.weight": torch.randn(base.get_submodule(name).weight.shape) for name in names}
    saved = edited_copy(adapter, tmp_path / "a", lambda x: x | whole, modules_to_save=names)
    lowbit("export", model, out, "--adapter", saved, "--weights", "keep")
    merged = hf.load_model(out)
    for name in names:
        found = merged.get_submodule(name).weight.clone()
        torch.testing.assert_close(found, whole[f"{name}.weight"], rtol=1e-3, atol=1e-4)
    norm = {"model.norm.weight": base.model.norm.weight.data}
    saved = edited_copy(adapter, tmp_path / "b", lambda x: x | norm, modules_to_save=["norm"])
    said = lowbit("export", model, tmp_path / "no.gguf", "--adapter", saved, status=1)
    assert "model.norm.weight, but only matrices" in said


def fuse_qkv(file):
    """As llama.cpp's converter may. The file is laid out anew, with keys that are hard to copy."""
    stored = Container(file)
    keys = {k: v for k, v in stored.metadata.items() if k.startswith(stored.architecture)}
    tensors = {name: (each.dequantize().numpy(), "F32") for name, each in stored.tensors.items()}
    for layer in range(2):
        parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight")[0] for part in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(parts), "F32"
    fused = file.with_name("fused.gguf")
    save(fused, stored.architecture, keys | {"general.tags": ["caf?"]}, tensors)
    fused.write_bytes(fused.read_bytes().replace(b"caf?", b"caf\xe9"))
    return fused


@pytest.mark.parametrize("family", ["llama", "phi3", "mixtral", "fused"])
def test_an_adapter_changes_the_stored_matrices_as_the_merge_does(tmp_path, family):
    """That is how llama.cpp applies it: `lora_b @ lora_a`, times alpha over the rank."""
    model, adapter, alone, merged = (
        tmp_path / name for name in ("m.gguf", "a", "a.gguf", "o.gguf")
    )
    tokens = write_gguf(model, family.replace("fused", "llama"))["input_ids"]
    model = fuse_qkv(model) if family == "fused" else model
    pattern = r".*(embed_tokens|lm_head|0\.self_attn\.[qko].*_proj|1\.mlp\.(gate_)?up_proj)"
    adapted = write_adapter(
        model, adapter, tokens, target_modules=pattern, rank_pattern={"o_proj": 1}
    )
    lowbit("export", model, alone, "--adapter", adapter, "--adapter-only")
    lowbit("export", model, merged, "--adapter", alone, "--weights", "keep")
    assert engine.error(exact_logits(merged, tokens), adapted) < 0.005

    before, factors, after = map(Container, (model, alone, merged))
    assert after.stored_values().items() >= before.stored_values().items()
    for name, tensor in before.tensors.items():
        if f"{name}.lora_a" not in factors.tensors:
            assert torch.equal(after.tensors[name].data, tensor.data)
            continue
        a, b = (factors.tensors[f"{name}.lora_{letter}"].dequantize() for letter in "ab")
        product = a @ b.T if name == "token_embd.weight" else b @ a
        expected = (
            tensor.dequantize() + product * factors.metadata["adapter.lora.alpha"] / b.shape[1]
        )
        torch.testing.assert_close(after.tensors[name].dequantize(), expected, rtol=2e-3, atol=1e-3)


def test_the_folder_of_a_model_gives_the_same_adapter_as_its_file(tmp_path):
    tokens = write_gguf(tmp_path / "m.gguf")["input_ids"]
    write_adapter(tmp_path / "m.gguf", tmp_path / "a", tokens)
    for name in ("m.gguf", "source"):
        lowbit(
            "export",
            tmp_path / name,
            tmp_path / f"{name}.out",
            "--adapter",
            tmp_path / "a",
            "--adapter-only",
        )
    files = (Container(tmp_path / f"{name}.out").tensors for name in ("m.gguf", "source"))
    torch.testing.assert_close(*({name: t.data for name, t in each.items()} for each in files))


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_a_split_file_with_a_tied_head_that_is_adapted(tmp_path):
    tokens = write_gguf(tmp_path / "m.gguf", split=8, tie_word_embeddings=True)["input_ids"]
    model, adapter, out = min(tmp_path.glob("m-*")), tmp_path / "a", tmp_path / "out.gguf"
    adapted = write_adapter(model, adapter, tokens, target_modules=["lm_head", "v_proj"])
    assert "2 x Q4_0" in lowbit("export", model, out, "--adapter", adapter, "--weights", "int4")
    assert "3 x Q8_0" in lowbit("export", model, out, "--adapter", adapter, "--force")
    assert engine.error(exact_logits(out, tokens), adapted) < 0.04
