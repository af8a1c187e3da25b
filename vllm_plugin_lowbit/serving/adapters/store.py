"""A worker's adapters: read strictly, and kept for as long as a request needs them.

The engine calls `stage` on every rank, and then `commit` or `discard`. They return their errors,
because after one in several workers vLLM would take the unread replies for those of the next call.
"""

import contextlib
import tempfile
import uuid
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import torch
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LRUCacheLoRAModelManager
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from vllm_plugin_lowbit.checkpoint.adapters.checks import COPY, NO_EXPERTS, Adapter
from vllm_plugin_lowbit.checkpoint.adapters.peft_files import CONFIG, AdapterConfig, AdapterFiles
from vllm_plugin_lowbit.checkpoint.opening import open_adapter
from vllm_plugin_lowbit.serving.adapters.fit import check_copies, fit_adapter
from vllm_plugin_lowbit.serving.layers.experts import LowbitMoEMethod
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.ownership import is_ours

# Under "all-linear", PEFT doubles the rank of fused experts even where they got no adapter.
FUSED_EXPERTS_PATTERN = r".*\.gate_up_proj"
CLASSIFIERS = ("score", "classifier")  # vLLM lets an adapter replace these.


class Report(NamedTuple):
    digest: str = ""
    unused_tower_layer: str | None = None
    problem: str | None = None


def stage(worker: Any, request: LoRARequest, afresh: bool, in_use: set[int]) -> Report:
    try:
        return worker.model_runner.lora_manager.stage(request, afresh, in_use)
    except Exception as error:
        return Report(problem=str(error) or repr(error))


def commit(worker: Any, request: LoRARequest) -> str | None:
    try:
        worker.model_runner.lora_manager.commit(request)
    except Exception as error:
        return str(error) or repr(error)
    return None


def discard(worker: Any) -> None:
    worker.model_runner.lora_manager.staged = None


class ReservedAdapters:
    """Adapters that waiting requests need, whatever is evicted or happens to their folders."""

    def __init__(self, in_memory: int) -> None:
        self._in_memory = in_memory
        self._held: dict[int, LoRAModel | IO[bytes]] = {}

    def put(self, adapter: LoRAModel) -> None:
        self._held[adapter.id] = adapter
        if sum(isinstance(held, LoRAModel) for held in self._held.values()) > self._in_memory:
            with contextlib.suppress(OSError, RuntimeError):  # A full disk leaves it in memory.
                file = tempfile.TemporaryFile()  # noqa: SIM115  (Closed when it is dropped.)
                torch.save(adapter, file)
                file.flush()
                self._held[adapter.id] = file

    def get(self, number: int) -> LoRAModel | None:
        held = self._held.get(number)
        if held is None or isinstance(held, LoRAModel):
            return held
        held.seek(0)
        return torch.load(held, weights_only=False)  # The file has no name, so it is still ours.

    def keep_only(self, numbers: set[int]) -> None:
        self._held = {number: held for number, held in self._held.items() if number in numbers}


class ModelManager(LRUCacheLoRAModelManager):
    """It passes over packed experts, which take no adapter."""

    def _create_lora_modules(self) -> None:
        """vLLM 0.35 wraps whatever this list names. Later ones ask the experts' config."""
        layers = self.model.named_modules()
        experts = {name.rpartition(".")[2] for name, layer in layers if _is_our_experts(layer)}
        self.supported_lora_modules = sorted(set(self.supported_lora_modules) - experts)
        super()._create_lora_modules()

    def _match_target_modules(self, module_name: str) -> bool:
        is_match = super()._match_target_modules(module_name)
        is_named = is_match and self.lora_config.target_modules is not None
        if is_named and _is_our_experts(self.model.get_submodule(module_name)):
            raise ValueError(f"--lora-target-modules names {module_name}, but {NO_EXPERTS}")
        return is_match


def _is_our_experts(module: torch.nn.Module) -> bool:
    experts = getattr(module, "routed_experts", None)
    return isinstance(getattr(experts, "quant_method", None), LowbitMoEMethod)


def make_store(stock: type, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> Any:
    store = AdapterStore if is_ours(vllm_config.model_config) else stock
    return store(vllm_config, *args, **kwargs)


class AdapterStore(LRUCacheWorkerLoRAManager):
    _manager_cls = ModelManager

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.staged: Any = None
        self._reserved = ReservedAdapters(self.lora_config.max_cpu_loras or 1)
        self._dtype = cast(torch.dtype, self.lora_config.lora_dtype)
        self._model_config = vllm_config.model_config.hf_config
        text_config = vllm_config.model_config.hf_text_config
        self._is_tied = getattr(text_config, "tie_word_embeddings", False)

    def stage(self, request: LoRARequest, afresh: bool, in_use: set[int]) -> Report:
        """Changes nothing that a request could notice."""
        self._reserved.keep_only(in_use)
        number, self.staged = request.lora_int_id, None
        held = None if afresh else self._resident(number) or self._reserved.get(number)
        # The stand-ins of vLLM's warm-up have no report.
        self.staged = held if hasattr(held, "lowbit_report") else self._load_adapter(request)
        return self.staged.lowbit_report

    def commit(self, request: LoRARequest) -> None:
        adapter = self.staged
        if self._resident(adapter.id) is not adapter:
            self.remove_adapter(adapter.id)
        self._add(request, adapter)
        self._reserved.put(adapter)

    def _apply_adapters(self, lora_requests: set[LoRARequest]) -> None:
        for request in lora_requests:
            is_resident = self._resident(request.lora_int_id) is not None
            self._add(request, None if is_resident else self._reserved.get(request.lora_int_id))

    def _resident(self, number: int) -> LoRAModel | None:
        return self._adapter_manager.list_adapters().get(number)

    def _add(self, request: LoRARequest, adapter: LoRAModel | None) -> None:
        self.staged = adapter
        try:
            self.add_adapter(request)
        finally:
            self.staged = None

    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        if self.staged is not None:
            return self.staged
        adapter: Any
        if tensors := getattr(lora_request, "_lora_tensors", None):  # From a trainer in the worker.
            settings = AdapterConfig.model_validate(
                vars(lora_request)["_peft_config"], strict=False
            )
            self._checked(settings, tensors)
            adapter, digest = super()._load_adapter(lora_request), uuid.uuid4().hex
        else:
            files = _read_files(lora_request, self._model_config)
            adapter, digest = self._build(lora_request.lora_int_id, files), files.digest
        adapter.lowbit_report = Report(digest, fit_adapter(self._adapter_manager, adapter))
        return adapter

    def _checked(self, config: AdapterConfig, tensors: dict[str, Any]) -> dict[str, Any]:
        """All tensors but those known to change nothing."""
        model = self._adapter_manager.model
        drafting = getattr(type(model), "lora_skip_prefixes", [])
        names = [name for name in tensors if not LoRAModel._should_skip_module(name, drafting)]
        tensors = {name: tensors[name] for name in names}
        adapter = Adapter(config, tensors, self._dtype, CLASSIFIERS)
        adapter.check_tying(self._is_tied)
        check_copies(model, adapter, self._is_tied)
        return {name: tensor for name, tensor in tensors.items() if not COPY.search(name)}

    def _build(self, number: int, files: AdapterFiles) -> LoRAModel:
        mapper = getattr(self._adapter_manager.model, "hf_to_vllm_mapper", None)
        adapter = LoRAModel.from_lora_tensors(
            number,
            self._checked(files.config, files.tensors),
            self._helper(files),
            device="cpu",
            dtype=self._dtype,
            weights_mapper=mapper and mapper.get_rename_mapper(),
        )
        self._adapter_manager._validate_classification_head_lora(adapter)
        return adapter

    def _helper(self, files: AdapterFiles) -> PEFTHelper:
        settings = files.config.model_dump()
        ranks = {
            key: r for key, r in settings["rank_pattern"].items() if key != FUSED_EXPERTS_PATTERN
        }
        try:
            PEFTHelper.from_dict(settings | {"rank_pattern": ranks}).validate_legal(
                self.lora_config
            )
        except ValueError as error:
            raise ValueError(f"{CONFIG} asks for what cannot be served. {error}") from None
        return PEFTHelper.from_dict(settings)


def _read_files(request: LoRARequest, config: PreTrainedConfig) -> AdapterFiles:
    try:
        files = open_adapter(Path(get_adapter_absolute_path(request.lora_path)), config)
    except FileNotFoundError:
        raise LoRAAdapterNotFoundError(request.lora_name, request.lora_path) from None
    if files.warning:
        logger.warning("lowbit: %s", files.warning)
    return files
