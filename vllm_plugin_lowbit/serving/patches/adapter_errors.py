"""Brings the reason why an adapter is refused to whoever asked for it.

The server calls every failure to load an adapter its own fault, with status 500. `LLM` drops the
error of a request that the engine refuses, and returns an empty answer. Neither has a hook. This
can go once vLLM passes a client's errors on from the engine.
"""

import functools
import logging
from http import HTTPStatus
from typing import Any

from vllm.entrypoints.openai.models import serving
from vllm.lora.request import LoRARequest
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_plugin_lowbit.serving.adapters.admission import REFUSED, RefusedAdapterError
from vllm_plugin_lowbit.serving.ownership import is_ours

STALE_CACHE_WARNING = "Reloaded LoRA adapter '%s' in place from the same path"


@functools.cache
def report_refused_adapters() -> None:
    _answer_with_400()
    _raise_from_llm()


def _answer_with_400() -> None:
    models: Any = serving.OpenAIServingModels
    load = models.load_lora_adapter

    @functools.wraps(load)
    async def load_lora_adapter(
        self: serving.OpenAIServingModels, *args: Any, **kwargs: Any
    ) -> Any:
        if is_ours(self.model_config):
            serving.logger.addFilter(_is_still_true)
        response = await load(self, *args, **kwargs)
        error = getattr(response, "error", None)
        if error and error.code == HTTPStatus.INTERNAL_SERVER_ERROR and REFUSED in error.message:
            message = error.message[error.message.index(REFUSED) :]
            return serving.create_error_response(message, param="lora_path")
        return response

    models.load_lora_adapter = load_lora_adapter


def _is_still_true(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(STALE_CACHE_WARNING)


def _raise_from_llm() -> None:
    engine: Any = LLMEngine
    register, add = engine._register_lora, engine.add_request

    @functools.wraps(register)
    def _register_lora(self: LLMEngine, lora_request: LoRARequest) -> None:
        number = lora_request.lora_int_id
        earlier = self._lora_adapters.get(number)
        register(self, lora_request)
        if not is_ours(self.model_config) or _is_in_use(self, lora_request):
            return
        try:
            self.engine_core.add_lora(lora_request)
        except Exception:
            self._lora_adapters.pop(number)
            self._lora_adapters.update({number: earlier} if earlier else {})
            raise

    @functools.wraps(add)
    def add_request(self: LLMEngine, *args: Any, **kwargs: Any) -> str:
        try:
            return add(self, *args, **kwargs)
        except RefusedAdapterError as error:
            if error.request_id:  # Left registered, it would be waited for without end.
                self.abort_request([error.request_id], internal=True)
            raise

    engine._register_lora, engine.add_request = _register_lora, add_request


def _is_in_use(engine: LLMEngine, adapter: LoRARequest) -> bool:
    states = reversed(engine.output_processor.request_states.values())
    return any(state.lora_request == adapter for state in states)
