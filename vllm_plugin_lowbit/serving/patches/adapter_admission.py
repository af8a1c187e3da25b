"""Loads a request's adapter before the request is scheduled, and keys its cache by the weights.

vLLM loads an adapter in the middle of a step, where any error ends the engine. And it keys cached
prefixes by the adapter's name and path, so retrained weights would go on from the old ones' cache.
No hook lies between the engine's queue and its scheduler. This can go once vLLM does both itself.
"""

from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.request import Request

from vllm_plugin_lowbit.serving.adapters.admission import Admission, RefusedAdapterError
from vllm_plugin_lowbit.serving.ownership import is_ours
from vllm_plugin_lowbit.serving.patching import patch


def _admission_of(engine: Any) -> Admission | None:
    config = engine.vllm_config
    if not is_ours(config.model_config) or config.lora_config is None:
        return None
    if not hasattr(engine, "lowbit_admission"):
        engine.lowbit_admission = Admission(engine.model_executor, engine.scheduler.requests)
    return engine.lowbit_admission


@patch(EngineCore)
def add_request(
    stock: Callable, self: EngineCore, request: Request, *args: Any, **kwargs: Any
) -> None:
    adapter = None if request.abort_immediately else request.lora_request
    try:
        if adapter and (admission := _admission_of(self)):
            admission.admit(request, adapter)
    except RefusedAdapterError as error:
        if isinstance(self, EngineCoreProc):
            refusal: Any = VLLMValidationError(str(error))
            return self._handle_request_validation_error(request, refusal)
        error.request_id = request.request_id
        raise
    stock(self, request, *args, **kwargs)


@patch(EngineCore)
def add_lora(stock: Callable, self: EngineCore, lora_request: LoRARequest) -> bool:
    if admission := _admission_of(self):
        admission.load(lora_request)
        return True
    return stock(self, lora_request)


@patch(EngineCore)
def remove_lora(stock: Callable, self: EngineCore, lora_id: int) -> bool:
    if admission := _admission_of(self):
        admission.forget(lora_id)
    return stock(self, lora_id)
