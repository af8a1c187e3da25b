"""`LLM` refuses what the server refuses, and goes on working."""

import os
from argparse import Namespace

import pytest

from tests.support.engine import in_fork, start
from tests.support.tiny_server import END, SECOND_END, VOCABULARY, write_tiny_chat_model

INFINITY = float("inf")
REFUSED = [
    ("seed", {"seed": 2**63}),
    ("seed", {"seed": 1.5}),
    ("max_tokens", {"max_tokens": 2**40}),
    ("top_k", {"top_k": 2**70}),
    ("stop", {"stop": ["\ud800"]}),
    ("logit_bias", {"logit_bias": {5: float("nan")}}),
    ("logit_bias", {"logit_bias": {5: INFINITY}}),
    ("logit_bias", {"logit_bias": {5: -1e39}}),
    ("logit_bias", {"logit_bias": {5: -INFINITY}, "allowed_token_ids": [5]}),
    ("min_tokens", {"allowed_token_ids": [END], "min_tokens": 3}),
    ("stop_token_ids", {"stop_token_ids": list(range(4, 132))}),
    ("allowed_token_ids", {"allowed_token_ids": [5.0]}),
]


def check_requests(model, multiprocessing):
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import StructuredOutputsParams

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = multiprocessing
    llm = start(model, skip_tokenizer_init=False, enforce_eager=True)

    def answer(prompt=(5, 6), priority=0, **sampling):
        request, params = {"prompt_token_ids": list(prompt)}, SamplingParams(**sampling)
        return llm.generate([request], params, priority=[priority], use_tqdm=False)[0].outputs[0]

    circle = StructuredOutputsParams(json={"$ref": "#"})
    try:
        for field, fields in [
            *REFUSED,
            ("structured_outputs", {"structured_outputs": circle}),
            ("priority", {"priority": 2**70}),
            ("prompt", {"prompt": [5.5]}),
            ("vocabulary", {"prompt": [VOCABULARY]}),
        ]:
            with pytest.raises(VLLMValidationError, match=field):
                answer(**fields)
        for end in (END, SECOND_END):
            stopped = answer(allowed_token_ids=[end], max_tokens=2**30)
            assert (list(stopped.token_ids), stopped.finish_reason) == ([end], "stop")
        banned = answer(allowed_token_ids=[8, 9], logit_bias={8: -INFINITY}, max_tokens=4)
        assert list(banned.token_ids) == [9] * 4
        stuck = answer(structured_outputs=StructuredOutputsParams(grammar="root ::= root"))
        assert (list(stuck.token_ids), stuck.finish_reason) == ([], "error")
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(f"{fields}: {failure}") from None
    finally:
        llm.llm_engine.engine_core.shutdown()


@pytest.mark.parametrize("multiprocessing", ["0", "1"])
def test_bad_requests_are_refused_and_both_end_tokens_stop(tmp_path, multiprocessing):
    in_fork(check_requests, write_tiny_chat_model(tmp_path), multiprocessing)


def read_flags(environment, **flags):
    from vllm.engine.arg_utils import AsyncEngineArgs

    os.environ.update(environment)
    AsyncEngineArgs.from_cli_args(
        Namespace(quantization="lowbit", model="a/b", served_model_name=None, **flags)
    )


def test_a_front_end_that_would_skip_the_key_is_refused():
    with pytest.raises(ValueError, match="--grpc"):
        in_fork(read_flags, {}, grpc=True, api_key=["key"])
    with pytest.raises(ValueError, match="VLLM_USE_RUST_FRONTEND"):
        in_fork(read_flags, {"VLLM_USE_RUST_FRONTEND": "1"}, api_key=None)
