"""Checks each request where the server and `LLM` both turn it into the engine's form.

The platform's `validate_request` hook is not ours on a GPU, and runs before the model's end tokens
and the bad words' tokens are added.
"""

import math
import traceback
from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from vllm_plugin_lowbit.serving.ownership import if_ours
from vllm_plugin_lowbit.serving.requests.sampling import check_sampling
from vllm_plugin_lowbit.serving.requests.schemas import check_structured_outputs, refusal
from vllm_plugin_lowbit.serving.requests.transport import check_transport


@if_ours
def process_inputs(
    stock: Callable,
    self: InputProcessor,
    request_id: str,
    prompt: Any,
    params: SamplingParams | PoolingParams,
    *args: Any,
    **kwargs: Any,
) -> EngineCoreRequest:
    try:
        if isinstance(params, SamplingParams) and params.structured_outputs is not None:
            check_structured_outputs(params.structured_outputs)
        request = stock(self, request_id, prompt, params, *args, **kwargs)
    except Exception as error:
        if _comes_from_a_grammar(error):  # Each grammar library has errors of its own.
            raise refusal(str(error)) from error
        if isinstance(error, OverflowError | TypeError | ValueError):
            raise _Refused(str(error)) from error  # The server would answer these with a 500.
        raise
    _check(self, request)
    return request


def _comes_from_a_grammar(error: Exception) -> bool:
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return SamplingParams._validate_structured_outputs.__name__ in functions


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
        hashes = [media.mm_hash or media.identifier for media in request.mm_features or ()]
        processor.renderer.queue_mm_cache_invalidations(hashes)
        raise


def from_optional(stock: Callable, *args: Any, **kwargs: Any) -> SamplingParams:
    if any(map(math.isnan, (kwargs.get("logit_bias") or {}).values())):  # vLLM would make it -100.
        raise VLLMValidationError("logit_bias holds NaN. Give a number.", parameter="logit_bias")
    return stock(*args, **kwargs)
