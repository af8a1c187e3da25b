"""Brings the reason why an adapter is refused to whoever asked for it.

The server calls every failure to load an adapter its own fault, with status 500. `LLM` drops the
error of a request that the engine refuses, and returns an empty answer.
"""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from vllm.entrypoints.openai.models import serving
from vllm.lora.request import LoRARequest
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_plugin_lowbit.serving.adapters.admission import REFUSED, RefusedAdapterError
from vllm_plugin_lowbit.serving.log_lines import STALE_ADAPTER
from vllm_plugin_lowbit.serving.ownership import if_ours


@if_ours
async def load_lora_adapter(stock: Callable, *args: Any, **kwargs: Any) -> Any:
    STALE_ADAPTER.drop()
    response = await stock(*args, **kwargs)
    error = getattr(response, "error", None)
    if error and error.code == HTTPStatus.INTERNAL_SERVER_ERROR and REFUSED in error.message:
        message = error.message[error.message.index(REFUSED) :]
        return serving.create_error_response(message, param="lora_path")
    return response


@if_ours
def _register_lora(stock: Callable, self: LLMEngine, lora_request: LoRARequest) -> None:
    number = lora_request.lora_int_id
    earlier = self._lora_adapters.get(number)
    stock(self, lora_request)
    try:
        if not _is_in_use(self, lora_request):
            self.engine_core.add_lora(lora_request)
    except Exception:
        self._lora_adapters.pop(number)
        if earlier:
            self._lora_adapters[number] = earlier
        raise


def add_request(stock: Callable, self: LLMEngine, *args: Any, **kwargs: Any) -> str:
    try:
        return stock(self, *args, **kwargs)
    except RefusedAdapterError as error:
        if error.request_id:  # Left registered, it would be waited for without end.
            self.abort_request([error.request_id], internal=True)
        raise


def _is_in_use(engine: LLMEngine, adapter: LoRARequest) -> bool:
    states = reversed(engine.output_processor.request_states.values())
    return any(state.lora_request == adapter for state in states)
