"""Checks each request where the server and `LLM` both turn it into the engine's form.

The platform's `validate_request` hook is not ours on a GPU, and runs before the model's end tokens
and the bad words' tokens are added. This can go when vLLM checks its runners' limits itself.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from vllm_plugin_lowbit.serving.ownership import is_ours, runs_ours
from vllm_plugin_lowbit.serving.patching import patch
from vllm_plugin_lowbit.serving.requests.sampling import check_bias_is_a_number, check_sampling
from vllm_plugin_lowbit.serving.requests.schemas import check_structured_outputs, refusal
from vllm_plugin_lowbit.serving.requests.transport import check_field, check_transport


@patch(InputProcessor, where=runs_ours)
def process_inputs(stock: Callable, self: InputProcessor, *args: Any, **kwargs: Any) -> Any:
    try:
        request = stock(self, *args, **kwargs)
    except (OverflowError, TypeError, ValueError) as error:
        raise _Refused(str(error)) from error  # The server would answer these with a 500.
    _check(self, request)
    return request


@patch(InputProcessor)
def assign_request_id(stock: Callable, self: InputProcessor, request: EngineCoreRequest) -> None:
    if runs_ours(self):
        check_field(request, "reasoning_parser_kwargs")  # It is set after `process_inputs`.
    stock(request)  # vLLM's is a static method.


class _Refused(VLLMValidationError, ValueError):
    """Still a ValueError, for programs that catch vLLM's."""


def _check(processor: InputProcessor, request: EngineCoreRequest) -> None:
    try:
        if (params := request.sampling_params) is not None:
            # vLLM adds the model's end tokens to the list only. Decoding rebuilds the set, but an
            # engine in this process decodes nothing.
            params._stop_token_ids_set = frozenset(params.stop_token_ids or ())
            prompt = length_from_prompt_token_ids_or_embeds(
                request.prompt_token_ids, request.prompt_embeds
            )
            check_sampling(params, prompt, processor.model_config)
        check_transport(request)
    except VLLMValidationError:
        # The renderer has noted these images and sounds as sent.
        hashes = [each.mm_hash or each.identifier for each in request.mm_features or ()]
        processor.renderer.queue_mm_cache_invalidations(hashes)
        raise


@patch(SamplingParams, where=lambda self: self.structured_outputs is not None)
def _validate_structured_outputs(
    stock: Callable, self: Any, model_config: ModelConfig, *args: Any
) -> None:
    if not is_ours(model_config):
        return stock(self, model_config, *args)
    check_structured_outputs(self.structured_outputs)
    try:
        stock(self, model_config, *args)
    except Exception as error:  # Each grammar library has errors of its own.
        raise refusal(str(error)) from error


@patch(SamplingParams)
def from_optional(stock: Callable, *args: Any, **kwargs: Any) -> SamplingParams:
    for bias in (kwargs.get("logit_bias") or {}).values():
        check_bias_is_a_number(bias)  # vLLM's clamp would turn NaN into -100.
    return stock(*args, **kwargs)
