"""Keys of config.json and --hf-overrides that vLLM alone would pass over."""

import json

import pytest

from tests.support import engine
from tests.support.engine import assert_agrees, in_fork
from tests.support.families import MINIMAX, SPARSE
from tests.support.loading import assert_loads
from tests.support.models import AWQ, DEEPSEEK, edit_config, sized, write_model

MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 32.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}


def logprobs_and_host_calls(folder, reference, **options):
    llm = engine.start(folder, dtype="float32", lowbit={"activations": "float"}, **options)
    logprobs = engine.prefill_logprobs(llm, reference["input_ids"].tolist())
    planned = engine.runner_of(llm).planned
    return logprobs.numpy(), planned.plan.host_calls


def test_ministrals_temperature_in_a_whole_step_plan_and_mlxs_key(tmp_path):
    reference = write_model(tmp_path, "ministral3", AWQ, rope_parameters=MINISTRAL_ROPE)
    edit_config(tmp_path, quantization_config=None, quantization=AWQ[0])
    logprobs, host_calls = in_fork(logprobs_and_host_calls, tmp_path, reference, quantization=None)
    engine.assert_close(logprobs, reference["logits"])
    assert host_calls == []
    assert_loads(tmp_path, reference)


def text_config(folder, **options):
    from vllm.engine.arg_utils import EngineArgs

    arguments = EngineArgs(str(folder), quantization="lowbit", skip_tokenizer_init=True, **options)
    return arguments.create_model_config().hf_text_config.to_dict()


def test_ministrals_temperature_under_a_tower(tmp_path):
    text = sized(model_type="ministral3", rope_parameters=MINISTRAL_ROPE)
    config = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text}))
    found = in_fork(text_config, tmp_path, load_format="dummy")["llama_4_scaling"]
    assert found == pytest.approx({"beta": 0.5, "original_max_position_embeddings": 8})


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
OLD_YARN = {"type": "yarn", "factor": 4.0}
BASE = {"rope_type": "default", "rope_theta": 5e6}
PARTIAL = BASE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
BY_LAYER = {"full_attention": BASE, "sliding_attention": BASE | {"rope_theta": 7e3}}


def test_yarn_from_an_override_keeps_the_models_base(tmp_path):
    reference = write_model(tmp_path, "qwen3", AWQ, rope_parameters=BASE | YARN)
    edit_config(tmp_path, rope_parameters=BASE)
    assert_agrees(tmp_path, reference, "exact", hf_overrides={"rope_scaling": OLD_YARN})


def adding_yarn(config):
    config.rope_parameters = dict(YARN)
    return config


def config_of(family, architecture, rope):
    return sized(model_type=family, architectures=[architecture], rope_parameters=rope)


LLAMA = config_of("llama", "LlamaForCausalLM", BASE)
SCALED = config_of("llama", "LlamaForCausalLM", BASE | YARN)
GEMMA = config_of("gemma3_text", "Gemma3ForCausalLM", BY_LAYER) | {"num_hidden_layers": 6}
NESTED = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "text_config": sized(rope_parameters=PARTIAL, num_hidden_layers=4),
}
SCALED_BY_LAYER = BY_LAYER | {"full_attention": BASE | YARN}
# A config, the overrides, and the RoPE parameters that the language model must get.
OVERRIDES = [
    (LLAMA, {"rope_parameters": YARN}, BASE | YARN),
    (LLAMA, {"rope_scaling": YARN, "rope_theta": 1e3}, YARN | {"rope_theta": 1e3}),
    (LLAMA, {"rope_parameters": YARN | {"rope_theta": 1e3}}, YARN | {"rope_theta": 1e3}),
    (LLAMA, adding_yarn, BASE | YARN),
    (SCALED, {"rope_theta": 1e3}, YARN | {"rope_theta": 1e3}),
    (SCALED, {"rope_scaling": None}, BASE),
    (GEMMA, {"rope_scaling": YARN}, SCALED_BY_LAYER),
    (GEMMA, {"rope_parameters": {"full_attention": YARN}}, SCALED_BY_LAYER),
    (NESTED, {"rope_parameters": YARN}, PARTIAL | YARN),
    (NESTED, {"text_config": {"rope_scaling": OLD_YARN}}, PARTIAL | YARN | OLD_YARN),
]


def overridden_ropes(folder):
    ropes = []
    for config, overrides, _ in OVERRIDES:
        (folder / "config.json").write_text(json.dumps(config))
        ropes.append(text_config(folder, hf_overrides=overrides)["rope_parameters"])
    return ropes


def test_every_spelling_of_an_override_keeps_what_it_does_not_name(tmp_path):
    assert in_fork(overridden_ropes, tmp_path) == [expected for *_, expected in OVERRIDES]


UNSAID = dict.fromkeys(("topk_method", "scoring_func", "use_routing_bias", "rotary_dim"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("deepseek_v32", SPARSE), ("deepseek_v3", DEEPSEEK), ("minimax_m2", MINIMAX)],
)
@pytest.mark.slow
def test_a_config_without_the_keys_that_transformers_has_in_its_code(tmp_path, family, settings):
    reference = write_model(tmp_path, family, **settings | UNSAID)
    assert_agrees(tmp_path, reference, "exact", {"weights": "keep"})
