"""Loads a request's adapter before the request is scheduled, and keys its cache by the weights.

vLLM loads an adapter in the middle of a step, where any error ends the engine. And it keys cached
prefixes by the adapter's name and path, so retrained weights would go on from the old ones' cache.
"""

import copy
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.executor import Executor
from vllm.v1.request import Request

from vllm_plugin_lowbit.serving.adapters import store as adapter_store
from vllm_plugin_lowbit.serving.ownership import is_our_platform, is_ours

REFUSED = "Cannot use the adapter"
VERSION_MARK = "|adapter:"


class RefusedAdapterError(ValueError):
    request_id: str | None = None

    def __init__(self, adapter: LoRARequest, cause: str) -> None:
        super().__init__(f"{REFUSED} {adapter.lora_name!r}. {cause}")

    def __reduce__(self) -> tuple:
        return ValueError, self.args


@dataclass
class _Loaded:
    source: LoRARequest
    digest: str
    unused_tower_layer: str | None
    earlier_paths: set[str] = field(default_factory=set)
    was_removed: bool = False

    def is_named_by(self, adapter: LoRARequest) -> bool:
        """A request may have been on its way while its adapter was replaced in place."""
        paths = {self.source.lora_path, *self.earlier_paths}
        return adapter.lora_name == self.source.lora_name and adapter.lora_path in paths


class Admission:
    """Which weights the workers hold under each adapter id, and who may use them."""

    def __init__(self, executor: Executor, requests: dict[str, Request]) -> None:
        self._executor, self._requests = executor, requests
        self._known: dict[int, _Loaded] = {}

    def admit(self, request: Request, adapter: LoRARequest) -> None:
        known = self._known.get(adapter.lora_int_id)
        is_current = known and known.is_named_by(adapter) and not known.was_removed
        if adapter.load_inplace or not (is_current and self._is_in_use(adapter)):
            self.load(adapter)
        known = self._known[adapter.lora_int_id]
        if request.mm_features and known.unused_tower_layer:
            fix = "start the engine with --enable-tower-connector-lora"
            if is_our_platform():  # vLLM refuses that flag on a CPU.
                fix = "train the adapter without the tower"
            raise RefusedAdapterError(
                adapter,
                f"It changes {known.unused_tower_layer}, which this request's images or sound "
                f"would pass through unchanged. Send text only, or {fix}.",
            )
        self._stamp(request, known)

    def load(self, adapter: LoRARequest) -> None:
        """Afterwards every worker holds it. After an error, nothing has changed."""
        known = self._known.get(adapter.lora_int_id)
        source, afresh = self._source(adapter, known)
        in_use = {request.lora_request.lora_int_id for request in self._adapted_requests()}
        reports = self._call(adapter_store.stage, source, afresh, in_use)
        causes = [report.problem for report in reports if report.problem]
        if not causes and len({report.digest for report in reports}) > 1:
            causes = ["Its files differ between the ranks. Load it once they are fully written."]
        if causes:
            self._call(adapter_store.discard)
            raise RefusedAdapterError(source, causes[0])
        if causes := [cause for cause in self._call(adapter_store.commit, source) if cause]:
            self.forget(source.lora_int_id)
            raise RefusedAdapterError(source, causes[0])
        towers = (report.unused_tower_layer for report in reports)
        loaded = _Loaded(source, reports[0].digest, next(filter(None, towers), None))
        self._known[source.lora_int_id] = loaded
        if known and known.source.lora_name == source.lora_name and not known.was_removed:
            loaded.earlier_paths = {known.source.lora_path, *known.earlier_paths}
        if known and known.digest != loaded.digest:
            self._switch_requests(loaded)

    def forget(self, number: int) -> None:
        if known := self._known.get(number):
            known.was_removed = True

    def _source(self, adapter: LoRARequest, known: _Loaded | None) -> tuple[LoRARequest, bool]:
        """What to load, and whether weights that the workers hold under its id are out of date."""
        if known and not (adapter.load_inplace or known.was_removed):
            if known.is_named_by(adapter):
                return known.source, False
            if self._is_in_use(adapter):
                raise RefusedAdapterError(
                    adapter,
                    f"Its lora_int_id, {adapter.lora_int_id}, is in use by "
                    f"{known.source.lora_name!r}. Give each adapter its own.",
                )
        source = copy.copy(adapter)
        source.load_inplace = False  # Or the worker would read the files again at every step.
        return source, adapter.load_inplace or known is not None

    def _switch_requests(self, new: _Loaded) -> None:
        """As in vLLM, requests under way go on with the new weights."""
        for request in self._adapted_requests():
            if request.lora_request.lora_int_id != new.source.lora_int_id:
                continue
            if request.num_computed_tokens or request.num_output_tokens:
                # It will cache a blend of both, which no other request may ever find.
                _salt(request, uuid.uuid4().hex)
            else:
                self._stamp(request, new)

    def _stamp(self, request: Request, known: _Loaded) -> None:
        version = f"{VERSION_MARK}{known.digest}"
        request.lora_request = known.source
        for feature in request.mm_features:
            if feature.mm_hash not in (None, feature.identifier):  # Its tower takes adapters.
                feature.identifier += version
        _salt(request, version)

    def _adapted_requests(self) -> list[Any]:
        return [request for request in self._requests.values() if request.lora_request]

    def _is_in_use(self, adapter: LoRARequest) -> bool:
        latest_first = (request.lora_request for request in reversed(self._requests.values()))
        return any(used and used.lora_int_id == adapter.lora_int_id for used in latest_first)

    def _call(self, function: Callable, *args: object) -> list[Any]:
        return self._executor.collective_rpc(function, args=args)


def _salt(request: Request, salt: str) -> None:
    request.cache_salt = (request.cache_salt or "") + salt
    request.block_hashes.clear()
    request.update_block_hashes()


def _admission_of(engine: Any) -> Admission | None:
    config = engine.vllm_config
    if not is_ours(config.model_config) or config.lora_config is None:
        return None
    if not hasattr(engine, "lowbit_admission"):
        engine.lowbit_admission = Admission(engine.model_executor, engine.scheduler.requests)
    return engine.lowbit_admission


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


def add_lora(stock: Callable, self: EngineCore, lora_request: LoRARequest) -> bool:
    if admission := _admission_of(self):
        admission.load(lora_request)
        return True
    return stock(self, lora_request)


def remove_lora(stock: Callable, self: EngineCore, lora_id: int) -> bool:
    if admission := _admission_of(self):
        admission.forget(lora_id)
    return stock(self, lora_id)
