"""Lone GGUF files of each family, through the engine."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import pytest
import torch
from safetensors.torch import save_file

from tests.support.engine import (
    EXACT,
    as_tensor,
    assert_agrees,
    assert_close,
    error,
    in_fork,
    load_model,
    model_context,
    prefill_and_decode,
    refusal,
    start,
)
from tests.support.families import CONVERTED
from tests.support.gguf_families import EXPERTS, FAMILIES
from tests.support.gguf_files import save, write_gguf
from tests.support.loading import assert_loads
from tests.support.models import edit_config
from tests.support.references import reference_checkpoint
from vllm_plugin_lowbit.checkpoint.gguf.model import GgufModel

KINDS = {
    "attn_q": "Q4_1",
    "attn_k": "Q5_0",
    "attn_v": "BF16",
    "ffn_up": "MXFP4",
    "ffn_down": "Q5_1",
}


def by_name(kinds, otherwise):
    return lambda name: next((kind for part, kind in kinds.items() if part in name), otherwise)


@pytest.mark.parametrize("case", FAMILIES)
def test_families(tmp_path, case):
    family, settings = FAMILIES[case]
    reference = write_gguf(tmp_path / "m.gguf", family, by_name(KINDS, "Q8_0"), **settings)
    assert_agrees(tmp_path / "m.gguf", reference, "exact", max_model_len=64)


def test_the_parts_of_a_fused_layer_may_differ_and_come_in_any_order(tmp_path):
    kinds = by_name({"attn_q": "Q4_K", "attn_k": "F16", "attn_v": "Q6_K", "embd": "Q3_K"}, "Q8_0")
    reference = write_gguf(tmp_path / "m.gguf", "qwen3", kinds, hidden_size=256)
    names = [tensor.name for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors]
    assert names.index("blk.0.attn_v.weight") < names.index("blk.0.attn_q.weight")
    assert_agrees(tmp_path / "m.gguf", reference, "exact")


@pytest.mark.parametrize(("mode", "ranks"), [("default", 1), ("exact", 2)])
def test_experts_and_layers_of_1_to_3_bits(tmp_path, mode, ranks):
    kinds = {"down_exps": "IQ3_XXS", "gate_exps": "IQ1_M", "up_exps": "TQ1_0", "embd": "IQ2_S"}
    kinds |= {"attn_q": "IQ2_XXS", "attn_k": "IQ2_XXS", "attn_v": "IQ3_S", "attn_output": "IQ2_XS"}
    settings = EXPERTS | {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    reference = write_gguf(tmp_path / "m.gguf", "qwen3_moe", by_name(kinds, "TQ2_0"), **settings)
    assert_agrees(tmp_path / "m.gguf", reference, mode, tensor_parallel_size=ranks)


@pytest.mark.parametrize("ranks", [1, 2])
def test_nvfp4_with_a_factor_for_each_matrix_and_each_expert(tmp_path, ranks):
    kinds = by_name({"attn": "NVFP4", "exps": "NVFP4"}, "Q8_0")
    reference = write_gguf(tmp_path / "m.gguf", "qwen3_moe", kinds, **EXPERTS)
    assert_agrees(tmp_path / "m.gguf", reference, "exact", tensor_parallel_size=ranks)
    assert_loads(tmp_path / "m.gguf", reference)


def test_gpt_oss_as_ollama_writes_it(tmp_path):
    file, reference = reference_checkpoint("gguf-gpt-oss")
    reader = gguf.GGUFReader(file)
    keys = {
        key.replace("gpt-oss", "gptoss"): field.contents()
        for key, field in reader.fields.items()
        if key.startswith("gpt-oss.") and not re.search("scaling.type|yarn|expert_feed", key)
    }
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}
    tensors = {
        re.sub("|".join(names), lambda found: names[found[0]], each.name): (
            each.data,
            each.tensor_type.name,
        )
        for each in reader.tensors
    }
    save(tmp_path / "sha256-0", "gptoss", keys, tensors)
    assert_agrees(tmp_path / "sha256-0", reference, "exact")
    tensors["blk.0.ffn_gate_up_exps.weight"] = tensors.pop("blk.0.ffn_gate_exps.weight")
    save(tmp_path / "sha256-1", "gptoss", keys, tensors)
    with pytest.raises(ValueError, match="gate and up interleaved"):
        GgufModel(tmp_path / "sha256-1")


def test_deepseek_v2_lite_as_it_was_first_converted(tmp_path):
    """Its queries have no low rank, and `kv_b_proj` is whole."""
    settings = CONVERTED["deepseek-v2"][1] | {"q_lora_rank": 0, "routed_scaling_factor": 1.0}
    keys = {
        **{"attention.key_length": 48, "attention.value_length": 32, "attention.kv_lora_rank": 32},
        **{"leading_dense_block_count": 1, "expert_count": 8, "expert_shared_count": 2},
        "rope.scaling.yarn_log_multiplier": 0.0707,
    }
    metadata = {f"deepseek2.{key}": value for key, value in keys.items()}
    settings["num_key_value_heads"] = 4
    reference = write_gguf(tmp_path / "m.gguf", "deepseek_v2", metadata=metadata, **settings)
    assert_agrees(tmp_path / "m.gguf", reference, "exact")


def logprobs_with_and_without(file, adapter, tokens):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    llm = start(file, enable_lora=True, max_lora_rank=8, max_model_len=64, **EXACT)
    settings = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    prompt = {"prompt_token_ids": [*tokens, 0]}
    return [
        as_tensor(llm.generate(prompt, settings, lora_request=request)[0].prompt_logprobs[1:])
        for request in (LoRARequest("mine", 1, str(adapter)), None)
    ]


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_an_adapter_on_q_and_k_meets_the_rows_in_transformers_order(tmp_path, family):
    from transformers import AutoModelForCausalLM

    reference = write_gguf(tmp_path / "m.gguf", family)
    merged, factors = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32),
        {},
    )
    for name, layer in merged.named_modules():
        if name.endswith(("q_proj", "k_proj")):
            a, b = torch.randn(8, layer.in_features) / 8, torch.randn(layer.out_features, 8) / 4
            factors |= {
                f"base_model.model.{name}.lora_{n}.weight": f for n, f in (("A", a), ("B", b))
            }
            layer.weight.data += b @ a
    save_file(factors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    tokens = reference["input_ids"]
    adapted, base = in_fork(
        logprobs_with_and_without, tmp_path / "m.gguf", tmp_path, tokens.tolist()
    )
    assert_close(adapted, merged(tokens[None]).logits[0].detach())
    assert_close(base, reference["logits"])
    assert error(adapted, base) > 0.1


def packed_bytes(file):
    methods = {getattr(layer, "quant_method", None) for layer in load_model(file).modules()}
    return sum(
        weight.data.numel() for method in methods for weight in getattr(method, "weights", ())
    )


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3"])
def test_embeddings_and_the_output_matrix_stay_packed(tmp_path, family):
    write_gguf(tmp_path / "m.gguf", family, vocab_size=4096)
    assert (
        0.95
        < in_fork(packed_bytes, tmp_path / "m.gguf") / (tmp_path / "m.gguf").stat().st_size
        < 1.15
    )


def test_a_named_config_wins(tmp_path):
    reference = write_gguf(tmp_path / "m.gguf", metadata={"llama.rope.freq_base": 5.0})
    edit_config(tmp_path / "source", tie_word_embeddings=True)  # But the file has its own head.
    assert_agrees(tmp_path / "m.gguf", reference, "exact", hf_config_path=str(tmp_path / "source"))


def test_stored_biases_are_used_under_a_named_config_that_has_none(tmp_path):
    reference = write_gguf(tmp_path / "m.gguf", attention_bias=True, without=("o_proj.bias",))
    edit_config(tmp_path / "source", attention_bias=False)
    assert_agrees(tmp_path / "m.gguf", reference, "exact", hf_config_path=str(tmp_path / "source"))


def end_tokens(file, **options):
    with model_context(file, **options) as config:
        return config.model_config.try_get_generation_config()["eos_token_id"]


def test_a_bare_named_config_keeps_the_files_end_tokens(tmp_path):
    write_gguf(tmp_path / "m.gguf", metadata={"tokenizer.ggml.eot_token_id": 7})
    (tmp_path / "source" / "generation_config.json").unlink()
    assert in_fork(end_tokens, tmp_path / "m.gguf", hf_config_path=str(tmp_path / "source")) == [7]


def vocabulary_size(file, **options):
    return len(start(file, skip_tokenizer_init=False, **options).get_tokenizer())


def test_a_named_tokenizer_wins_and_a_file_with_none_asks_for_one(tmp_path):
    write_gguf(tmp_path / "m.gguf", vocab_size=49152, hidden_size=32)
    assert "--tokenizer" in refusal(tmp_path / "m.gguf", skip_tokenizer_init=False)
    named = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert in_fork(vocabulary_size, tmp_path / "m.gguf", tokenizer=named) == 49152


def test_a_scale_that_is_not_finite_is_named(tmp_path):
    write_gguf(tmp_path / "m.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf", "r+").tensors}
    tensors["blk.1.ffn_up.weight"].data[3, :2] = 255
    assert "layers.1.mlp.up_proj.weight holds values that are not finite" in refusal(
        tmp_path / "m.gguf"
    )


def test_a_wrong_path_is_named(tmp_path):
    assert "nothing.gguf does not exist" in refusal(tmp_path / "nothing.gguf")
    (tmp_path / "m.gguf").touch()
    assert f"name the file: {tmp_path}/m.gguf" in refusal(tmp_path)


@pytest.fixture
def hub(tmp_path):
    """A mock of the hub on loopback. Yields its address, its files and those that were fetched."""
    files, fetched = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            listing = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
            is_listing = self.path.startswith("/api/models/owner/repo/tree/")
            self.body = json.dumps(listing).encode() if is_listing else files.get(name)
            self.send_response(404 if self.body is None else 200)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(self.body or b"").hexdigest())
            self.send_header("Content-Length", str(len(self.body or b"")))
            self.end_headers()
            return name

        def do_GET(self):
            if name := self.do_HEAD():
                fetched.append(name)
            self.wfile.write(self.body or b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", files, fetched
        server.shutdown()


def assert_served_from(address, name, cache, reference, is_offline=False):
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_OFFLINE = is_offline
    os.environ["NO_PROXY"] = "127.0.0.1"
    huggingface_hub.constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = address
    huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE = (
        address + "/{repo_id}/resolve/{revision}/{filename}"
    )
    tokens = reference["input_ids"].tolist()
    prefill, decoded, again = prefill_and_decode(name, tokens, download_dir=str(cache), **EXACT)
    assert_close(prefill, reference["logits"])
    assert_close(decoded, again)


def test_a_hub_name_with_a_tag_fetches_just_its_parts_and_its_draft_layer(tmp_path, hub):
    address, files, fetched = hub
    reference = write_gguf(tmp_path / "Tiny-Q4_K_M.gguf", split=12)
    parts = {f"Q4_K_M/{part.name}": part.read_bytes() for part in tmp_path.glob("*.gguf")}
    others = ["Tiny-Q4_K_S.gguf", "Tiny-IQ4_K_M.gguf", "mtp-Tiny-Q4_K_M.gguf", "README.md"]
    files |= parts | dict.fromkeys(others, b"no")
    in_fork(assert_served_from, address, "owner/repo:q4_k_m", tmp_path / "cache", reference)
    # The draft layer comes too, and is left out since it is damaged.
    assert sorted(fetched) == sorted([*parts, "mtp-Tiny-Q4_K_M.gguf"])
    assert len(parts) == 2
    in_fork(assert_served_from, address, "owner/repo:Q4_K_M", tmp_path / "cache", reference, True)
    with pytest.raises(ValueError, match=r"0 GGUF models that end in 'Q8_0'.*Tiny-Q4_K_S"):
        in_fork(assert_served_from, address, "owner/repo:Q8_0", tmp_path / "cache", reference)
