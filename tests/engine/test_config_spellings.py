"""Keys of config.json that vLLM alone would pass over."""

import json

import pytest

from tests.support import engine
from tests.support.engine import MODES, in_fork
from tests.support.loading import assert_loads
from tests.support.models import AWQ, edit_config, sized, write_model

MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 32.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}


def error_and_host_calls(folder, reference, **options):
    llm = engine.start(folder, dtype="float32", lowbit={"activations": "float"}, **options)
    logprobs = engine.prefill_logprobs(llm, reference["input_ids"].tolist())
    planned = engine.runner_of(llm).planned
    return engine.error(logprobs, reference["logits"]), planned.plan.host_calls


def test_ministrals_temperature_in_a_whole_step_plan_and_mlxs_key(tmp_path):
    reference = write_model(tmp_path, "ministral3", AWQ, rope_parameters=MINISTRAL_ROPE)
    edit_config(tmp_path, quantization_config=None, quantization=AWQ[0])
    error, host_calls = in_fork(error_and_host_calls, tmp_path, reference, quantization=None)
    assert error < MODES["exact"][1]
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
