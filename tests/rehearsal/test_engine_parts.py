"""Compiling, drafts, adapters and the settings that only a GPU has."""

import json
import logging
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.rehearsal.layers import assert_near
from tests.support.engine import in_fork, model_context
from tests.support.families import EXPERTS
from tests.support.models import AWQ, GPTQ, SIZES, edit_config, write_model

HIDDEN, VOCABULARY = SIZES["hidden_size"], SIZES["vocab_size"]
UNCOMPILED = {"mode": 0, "custom_ops": ["none"]}


def loaded(config):
    from vllm.model_executor.model_loader import get_model

    return get_model(vllm_config=config)


@torch.inference_mode()
def hidden_states(folder, cache, **options):
    """With no KV cache, as in a GPU's first pass, attention gives zeros."""
    os.environ.update(VLLM_CACHE_ROOT=str(cache))
    from vllm.compilation.counter import compilation_counter as counter
    from vllm.forward_context import set_forward_context

    with model_context(folder, **options) as config:
        model, results = loaded(config), []
        for tokens in (40, 3):
            with set_forward_context(None, config, num_tokens=tokens):
                results.append(model(torch.arange(tokens), torch.arange(tokens)).float())
    counts = counter.num_aot_artifacts_saved, counter.num_aot_artifacts_loaded
    return torch.cat(results).numpy(), counts


def test_a_second_start_takes_its_graph_from_the_cache(tmp_path):
    def ours_and_vllms(name, weight):
        values, tensors = GPTQ[1](name, weight)
        if "down_proj" in name:  # fp16 cannot hold these.
            tensors["scales"] = tensors["scales"].float() * (1 + 2**-15)
        return values, tensors

    settings = EXPERTS | {"mlp_only_layers": [0]}
    write_model(tmp_path / "model", "qwen3_moe", (GPTQ[0], ours_and_vllms), **settings)
    places = tmp_path / "model", tmp_path / "cache"
    eager, _ = in_fork(hidden_states, *places, compilation_config=UNCOMPILED)
    (first, saved), (second, reused) = (in_fork(hidden_states, *places) for _ in range(2))
    assert (saved, reused) == ((1, 0), (0, 1))
    assert (first == second).all()
    assert_near(torch.tensor(first), torch.tensor(eager), "compiled")


def write_draft(folder, method, has_embedding):
    write_model(folder, num_hidden_layers=1)
    stored = load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("model."): tensor.clone() for name, tensor in stored.items()}
    tensors["fc.weight"] = torch.randn(HIDDEN, (3 if method == "eagle3" else 2) * HIDDEN).half()
    dropped = [] if has_embedding else ["embed_tokens.weight"]
    if method == "eagle3":
        for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
            tensors[name] = tensors[name].repeat(1, 2)
        tensors["layers.0.hidden_norm.weight"] = tensors["norm.weight"].clone()
    else:
        dropped += ["lm_head.weight", "norm.weight", "layers.0.input_layernorm.weight"]
    save_file({n: t for n, t in tensors.items() if n not in dropped}, folder / "model.safetensors")


def draft_head_and_embedding(target, speculative):
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    with model_context(target, speculative_config=speculative, enforce_eager=True) as config:
        draft = load_eagle_model(loaded(config), config)
        head = draft.compute_logits(torch.eye(HIDDEN, dtype=torch.half)).T
        return head.numpy(), draft.embed_input_ids(torch.arange(VOCABULARY)).detach().numpy()


@pytest.mark.parametrize("quantization", [None, "lowbit"])
@pytest.mark.parametrize(
    ("method", "has_embedding"), [("eagle3", True), ("eagle3", False), ("eagle", False)]
)
def test_a_draft_keeps_what_it_has_and_borrows_the_rest(
    tmp_path, method, has_embedding, quantization
):
    target, draft = tmp_path / "target", tmp_path / "draft"
    write_model(target, format_=AWQ, tie_word_embeddings=not has_embedding, num_hidden_layers=4)
    write_draft(draft, method, has_embedding)
    speculative = {"model": str(draft), "method": method, "num_speculative_tokens": 2}
    found = in_fork(draft_head_and_embedding, target, speculative | {"quantization": quantization})
    own = load_file(draft / "model.safetensors")
    borrowed = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    for values, name in zip(found, ("lm_head.weight", "embed_tokens.weight"), strict=True):
        assert torch.equal(torch.tensor(values), own.get(name, borrowed)), name


@torch.inference_mode()
def change_by_adapter(folder, adapter, x):
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.request import LoRARequest
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    runner, outputs = LoRAModelRunnerMixin(), []
    with model_context(folder, enable_lora=True, enforce_eager=True) as config:
        model = runner.load_lora_model(loaded(config), config, torch.device("cpu"))
        for number, active in enumerate([set(), {LoRARequest("adapter", 1, str(adapter))}]):
            mapping = LoRAMapping((number,) * len(x), (number,), is_prefill=True)
            runner.lora_manager.set_active_adapters(active, mapping)
            (layer,) = (m for n, m in model.named_modules() if n.endswith("0.mlp.down_proj"))
            out = layer(x)
            outputs.append(out[0] if isinstance(out, tuple) else out)
    return (outputs[1] - outputs[0]).numpy(), layer.base_layer.quant_method.kernel_names


def test_an_adapter_on_a_layer_that_marlin_has_taken(tmp_path):
    model, adapter = tmp_path / "model", tmp_path / "adapter"
    write_model(model, "qwen3", AWQ)
    adapter.mkdir()
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    x, a, b = (torch.randn(shape).half() / 4 for shape in ((5, 192), (8, 192), (HIDDEN, 8)))
    name = "base_model.model.model.layers.0.mlp.down_proj.lora_{}.weight"
    save_file({name.format("A"): a, name.format("B"): b}, adapter / "adapter_model.safetensors")
    change, kernels = in_fork(change_by_adapter, model, adapter, x)
    assert kernels == {"vLLM's Marlin"}
    assert_near(torch.tensor(change), x.float() @ a.float().T @ b.float().T, "the adapter")


def logits_and_cache(folder, **options):
    from vllm.model_executor.layers.attention import Attention

    with model_context(folder, **options) as config:
        model = loaded(config)
        logits = model.compute_logits(torch.eye(HIDDEN, dtype=torch.half) / 3)
    first = next(layer for layer in model.modules() if isinstance(layer, Attention))
    return logits.numpy(), config.cache_config.cache_dtype, first._k_scale_float


def test_a_head_in_fp32(tmp_path):
    write_model(tmp_path, format_=AWQ)
    logits, *_ = in_fork(logits_and_cache, tmp_path, hf_overrides={"head_dtype": "float32"})
    head = load_file(tmp_path / "model.safetensors")["lm_head.weight"].float()
    torch.testing.assert_close(torch.tensor(logits), head.T * torch.tensor(1 / 3).half().float())


@pytest.mark.parametrize(("asked", "expected"), [("auto", "fp8"), ("float16", "float16")])
def test_a_config_that_quantizes_the_cache_turns_that_on(tmp_path, asked, expected):
    from tests.engine.test_cache_scales import add_scales

    write_model(tmp_path)
    add_scales(tmp_path)
    _, dtype, scale = in_fork(logits_and_cache, tmp_path, kv_cache_dtype=asked)
    assert (dtype, scale) == (expected, pytest.approx(0.03 if expected == "fp8" else 1, 1e-3))


def settings_and_warnings(folder, lowbit, **options):
    lines = []
    logging.getLogger("vllm.lowbit").addFilter(lambda record: lines.append(record.getMessage()))
    with model_context(folder, additional_config={"lowbit": lowbit}, **options) as config:
        compilation = config.compilation_config
        return compilation.mode.name, compilation.cudagraph_mode.name, "".join(lines)


def test_host_experts_run_eagerly_and_the_flag_for_offloading_points_to_them(tmp_path):
    write_model(tmp_path, "qwen3_moe", AWQ, **EXPERTS)
    graphs = {"compilation_config": {"cudagraph_mode": "FULL"}}
    assert in_fork(settings_and_warnings, tmp_path, {"experts": "cpu"}, **graphs) == (
        "NONE",
        "NONE",
        "",
    )
    *_, warning = in_fork(settings_and_warnings, tmp_path, {}, cpu_offload_gb=1)
    assert '"experts": "cpu"' in warning
    write_model(tmp_path)
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(ValueError, match="has no experts"):
        in_fork(settings_and_warnings, tmp_path, {"experts": "cpu"})


def layers_that_wait_to_be_joined(folder):
    from vllm.model_executor.model_loader import get_model_loader

    with model_context(folder) as config:
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
    methods = [
        layer.quant_method for name, layer in model.named_modules() if name.endswith("_proj")
    ]
    return len(methods), sum(not (each.weights or each.stock) for each in methods)


@pytest.mark.parametrize("format_", [AWQ, None], ids=["vLLM's", "ours"])
def test_parts_are_joined_as_the_last_arrives(tmp_path, format_):
    write_model(tmp_path, "qwen3", format_, dtype="float16")
    assert in_fork(layers_that_wait_to_be_joined, tmp_path) == (8, 0)
