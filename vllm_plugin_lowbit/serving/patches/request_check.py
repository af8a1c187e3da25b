"""Checks each request where the server and `LLM` both turn it into the engine's form.

The platform's `validate_request` hook is not ours on a GPU, and runs before the model's end tokens
and the bad words' tokens are added. This can go when vLLM checks its runners' limits itself.
"""

import functools
from typing import Any

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from vllm_plugin_lowbit.serving.ownership import is_ours
from vllm_plugin_lowbit.serving.requests.sampling import check_bias_is_a_number, check_sampling
from vllm_plugin_lowbit.serving.requests.schemas import check_structured_outputs, refusal
from vllm_plugin_lowbit.serving.requests.transport import check_field, check_transport


@functools.cache
def check_requests() -> None:
    process, assign_id = InputProcessor.process_inputs, InputProcessor.assign_request_id

    @functools.wraps(process)
    def process_inputs(self: InputProcessor, *args: Any, **kwargs: Any) -> EngineCoreRequest:
        if not is_ours(self.model_config):
            return process(self, *args, **kwargs)
        try:
            request = process(self, *args, **kwargs)
        except (OverflowError, TypeError, ValueError) as error:
            raise _Refused(str(error)) from error  # The server would answer these with a 500.
        _check(self, request)
        return request

    def assign_request_id(self: InputProcessor, request: EngineCoreRequest) -> None:
        if is_ours(self.model_config):
            check_field(request, "reasoning_parser_kwargs")  # It is set after `process_inputs`.
        assign_id(request)

    InputProcessor.process_inputs = process_inputs  # type: ignore[method-assign]
    InputProcessor.assign_request_id = assign_request_id  # type: ignore[assignment]
    _check_before_vllm_parses()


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


def _check_before_vllm_parses() -> None:
    validate, build = SamplingParams._validate_structured_outputs, SamplingParams.from_optional

    @functools.wraps(validate)
    def validate_structured_outputs(
        self: SamplingParams, model_config: ModelConfig, *args: Any
    ) -> None:
        if self.structured_outputs is None or not is_ours(model_config):
            return validate(self, model_config, *args)
        check_structured_outputs(self.structured_outputs)
        try:
            validate(self, model_config, *args)
        except Exception as error:  # Each grammar library has errors of its own.
            raise refusal(str(error)) from error

    @functools.wraps(build)
    def from_optional(*args: Any, **kwargs: Any) -> SamplingParams:
        for bias in (kwargs.get("logit_bias") or {}).values():
            check_bias_is_a_number(bias)  # vLLM's clamp would turn NaN into -100.
        return build(*args, **kwargs)

    SamplingParams._validate_structured_outputs = validate_structured_outputs  # type: ignore[assignment]
    SamplingParams.from_optional = staticmethod(from_optional)  # type: ignore[method-assign]
