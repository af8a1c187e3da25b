"""Adapters that PEFT saved, in the engine, against the model that trained them."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import engine
from tests.support.adapters import next_logprobs, request_for, write_adapter
from tests.support.engine import MODES, as_tensor, assert_close, error, in_fork
from tests.support.families import EXPERTS
from tests.support.models import AWQ, BLOCK_FP8, DEEPSEEK, write_model
from tests.support.references import reference_checkpoint

LORA = {"enable_lora": True, "max_loras": 2, "max_model_len": 64}


def run(llm, tokens, requests):
    """For each request in one batch, the logprobs of the prompt and of two decode steps."""
    wanted = {"max_tokens": 3, "logprobs": -1, "prompt_logprobs": -1}
    outputs = engine.generate(llm, [tokens] * len(requests), requests, **wanted)
    return [as_tensor([*o.prompt_logprobs[1:], *o.outputs[0].logprobs]).numpy() for o in outputs]


def serve_together_and_alone(model, folders, tokens, **options):
    llm = engine.start(model, **LORA | options)
    requests = [request_for(folder, number) for number, folder in enumerate(folders, 1)]
    is_split = llm.llm_engine.vllm_config.parallel_config.world_size > 1
    try:
        alone = [run(llm, tokens, [request])[0] for request in requests]
        has_plan = llm.collective_rpc(lambda worker: worker.model_runner.planned is not None)
        return run(llm, tokens, requests), alone, all(has_plan)
    finally:
        if is_split:
            llm.llm_engine.engine_core.shutdown()


def assert_served_as_trained(model, reference, tmp_path, mode="exact", ranks=(16, 3), **options):
    """Returns whether the model had a step plan."""
    tokens, folders = reference["input_ids"], [tmp_path / str(rank) for rank in ranks]
    expected = [reference["logits"]] + [
        write_adapter(model, folder, tokens, r=rank)
        for folder, rank in zip(folders, ranks, strict=True)
    ]
    settings, limit = MODES[mode]
    together, alone, has_plan = in_fork(
        serve_together_and_alone, model, [None, *folders], tokens.tolist(), **settings | options
    )
    assert min(error(adapted, expected[0]) for adapted in expected[1:]) > 2 * limit
    for batched, single, logits in zip(together, alone, expected, strict=True):
        assert_close(batched[: len(tokens)], logits, mode)
        torch.testing.assert_close(batched, single, rtol=0, atol=0 if has_plan else 1e-4)
    return has_plan


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("awq-qwen3moe-g128", marks=pytest.mark.each_vllm),
        "ct-w4a16-asym-g128",
        "fp8-block-qwen3-odd-blocks",
        "gguf-gemma4",
        "gguf-gemma4-moe",
        "gguf-gpt-oss",
        "gguf-q3_k_m",
        "gguf-qwen3.5",
        "gptq-4bit-g64-descact",
        "torchao015-e5m2",
    ],
)
def test_the_base_and_two_adapters_in_one_batch_inside_the_plan(name, tmp_path):
    assert assert_served_as_trained(*reference_checkpoint(name), tmp_path)


def test_mixtrals_own_names(tmp_path):
    reference = write_model(tmp_path, "mixtral", AWQ, num_local_experts=4)
    assert assert_served_as_trained(tmp_path, reference, tmp_path)


def test_default_options_and_more_adapters_than_slots(tmp_path):
    model, reference = reference_checkpoint("gguf-q3_k_m")
    assert assert_served_as_trained(model, reference, tmp_path, "default", ranks=(1, 2, 4))


def test_latent_attention(tmp_path):
    reference = write_model(tmp_path, "deepseek_v3", BLOCK_FP8, **DEEPSEEK)
    assert assert_served_as_trained(tmp_path, reference, tmp_path)


def with_and_without(model, folder, tokens):
    """vLLM gives no prompt logprobs under an adapter on the head."""
    llm = engine.start(model, **engine.EXACT | LORA, enable_lora_embedding_modules=True)
    return next_logprobs(llm, tokens, request_for(folder), None)[:, None].numpy()


def test_an_adapter_on_a_packed_head_and_embedding(tmp_path):
    model, reference = reference_checkpoint("gguf-q3_k_m")
    tokens = reference["input_ids"]
    adapted = write_adapter(model, tmp_path, tokens, target_modules=["lm_head", "embed_tokens"])
    served = in_fork(with_and_without, model, tmp_path, tokens.tolist())
    for logprobs, logits in zip(served, (adapted, reference["logits"]), strict=True):
        assert_close(logprobs, logits[-1:])


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("gptq-4bit-g64-descact", "tensor_parallel_size"),
        ("awq-qwen3moe-g128", "tensor_parallel_size"),
        ("gptq-4bit-g64-descact", "pipeline_parallel_size"),
    ],
)
def test_two_ranks(name, split, tmp_path):
    assert assert_served_as_trained(*reference_checkpoint(name), tmp_path, **{split: 2})


def messages_on_loading(model, folders):
    llm, messages = engine.start(model, **LORA), []
    for number, folder in enumerate(folders, 1):
        with pytest.raises(ValueError, match="The adapter changes") as problem:
            llm.llm_engine.add_lora(request_for(folder, number))
        messages.append(str(problem.value))
    assert llm.llm_engine.list_loras() == set()
    return messages


def test_adapters_that_would_be_ignored_are_refused_by_name(tmp_path):
    tokens = write_model(tmp_path, "qwen3_moe", AWQ, **EXPERTS)["input_ids"]
    renamings = {
        "experts": ("self_attn.q_proj", "mlp.experts.1.up_proj"),
        "none": ("model.layers", "model.blocks"),
        "some": ("layers.1", "layers.7"),
        "head": ("model.layers.1.self_attn.q_proj", "lm_head"),
    }
    for name, renaming in renamings.items():
        write_adapter(tmp_path, tmp_path / name, tokens, target_modules=["q_proj"])
        file = tmp_path / name / "adapter_model.safetensors"
        save_file({key.replace(*renaming): t.clone() for key, t in load_file(file).items()}, file)
    experts, none, some, head = in_fork(
        messages_on_loading, tmp_path, [tmp_path / n for n in renamings]
    )
    assert "mlp.experts.1.up_proj, but lowbit takes no adapters on routed experts" in experts
    assert "model.blocks.0.self_attn.q_proj, which matches no layer" in none
    assert "model.layers.7.self_attn.q_proj, which matches no layer" in some
    assert "lm_head, which matches no layer" in head
    refusal = engine.refusal(tmp_path, **LORA, lora_target_modules=["experts"])
    assert "no adapters on routed experts" in refusal
