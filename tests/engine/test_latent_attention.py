"""DeepSeek's attention in the engine: dense, with long prompts, and sparse."""

import pytest
import torch

from tests.support import engine
from tests.support.engine import as_tensor, assert_agrees, generate, in_fork
from tests.support.families import SPARSE
from tests.support.models import (
    AWQ,
    BLOCK_FP8,
    DEEPSEEK,
    GPTQ,
    is_projection,
    logits_of,
    write_model,
)
from tests.support.references import reference_checkpoint

SHARING = {"num_hidden_layers": 3, "index_topk_pattern": "FSF"}
LONG = 2700


def is_stored_in_fp8(layer):
    return layer.endswith((".wk", ".wq_b")) or (is_projection(layer) and "indexer" not in layer)


def chunked_and_cached(folder, tokens):
    llm = engine.start(
        folder, **engine.EXACT, max_num_batched_tokens=14, max_num_seqs=2, block_size=16
    )
    chunked = engine.prefill_logprobs(llm, tokens)
    (cached,) = generate(llm, [tokens], max_tokens=1, logprobs=-1)
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    widths = {layer.kv_cache.shape[-1] for layer in layers if hasattr(layer, "kv_cache")}
    last = as_tensor(cached.outputs[0].logprobs)
    return chunked.numpy(), last.numpy(), cached.num_cached_tokens, widths


@pytest.mark.parametrize("format_", [BLOCK_FP8, GPTQ], ids=["turned", "act-order"])
def test_chunks_and_a_cached_prefix(tmp_path, format_):
    reference = write_model(tmp_path, "deepseek_v3", format_, **DEEPSEEK)
    chunked, last, cached_tokens, widths = in_fork(
        chunked_and_cached, tmp_path, reference["input_ids"].tolist()
    )
    engine.assert_close(chunked, reference["logits"])
    engine.assert_close(last, reference["logits"][-1:])
    assert cached_tokens == 16
    assert widths == {DEEPSEEK["kv_lora_rank"] + DEEPSEEK["qk_rope_head_dim"]}


def held_for_kv_b_proj(model):
    """The schemes of its matrices, and the bytes of any floats that its layer holds."""
    layer = engine.load_model(model).model.layers[0].self_attn.mla_attn.mla_attn
    floats = sum(each.nbytes for each in layer.parameters())
    return set(layer.kv_b_proj.quant_method.loader.schemes), floats


def test_kv_b_proj_stays_packed_even_in_llama_cpps_halves(tmp_path):
    write_model(tmp_path, "deepseek_v3", AWQ, **DEEPSEEK)
    for model in (tmp_path, reference_checkpoint("gguf-deepseek-v3")[0]):
        schemes, floats = in_fork(held_for_kv_b_proj, model)
        assert floats == 0
        assert all(scheme.startswith("int") for scheme in schemes)


def long_runs(folder, tokens, **options):
    from vllm_plugin_lowbit.serving.cpu.attention import expansion

    llm = engine.start(folder, enable_prefix_caching=False, **options)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler

    def run(*others):
        outputs = generate(llm, [*others, tokens], max_tokens=3, logprobs=-1)
        return as_tensor(outputs[-1].outputs[0].logprobs).numpy()

    alone = run()
    scheduler.max_num_scheduled_tokens = 333
    together = run(tokens[:40], tokens[5:2600])
    expansion.FIRST_POSITION = LONG
    return alone, together, run()


@pytest.mark.parametrize("mode", engine.MODES)
def test_a_long_prompt_is_expanded_and_keeps_its_bits_in_any_batch(tmp_path, mode):
    write_model(tmp_path, "deepseek_v3", **DEEPSEEK | {"max_position_embeddings": 4096})
    tokens, options = torch.randint(200, (LONG,)), engine.MODES[mode][0]
    if mode == "exact":
        options = options | {"lowbit": options["lowbit"] | {"weights": "keep"}}
    alone, together, absorbed = in_fork(long_runs, tmp_path, tokens.tolist(), **options)
    assert alone.tobytes() == together.tobytes()
    if mode == "exact":
        assert alone.tobytes() != absorbed.tobytes()
        engine.assert_close(alone[:1], logits_of(tmp_path, tokens)[-1:])


@pytest.mark.parametrize(
    ("family", "settings", "mode", "options"),
    [
        ("deepseek_v32", {}, "exact", {}),
        ("deepseek_v32", {}, "exact", {"tensor_parallel_size": 2, "enforce_eager": True}),
        ("glm_moe_dsa", SHARING, "exact", {}),
        ("deepseek_v32", {"index_topk": 48}, "default", {}),
    ],
)
def test_sparse_attention_over_several_times_its_keys(tmp_path, family, settings, mode, options):
    given = SPARSE | settings
    length = 4 * given["index_topk"]
    reference = write_model(tmp_path, family, BLOCK_FP8, is_stored_in_fp8, length, **given)
    assert_agrees(tmp_path, reference, mode, **options)


def test_a_pipeline_is_not_cut_between_layers_that_share_a_choice(tmp_path):
    write_model(tmp_path, "glm_moe_dsa", **SPARSE | SHARING)
    assert "VLLM_PP_LAYER_PARTITION" in in_fork(second_layer_alone, tmp_path)


def second_layer_alone(folder):
    from vllm.distributed import utils

    utils.get_pp_indices = lambda *_: (1, 3)
    with pytest.raises(NotImplementedError) as refused:
        engine.load_model(folder)
    return str(refused.value)
