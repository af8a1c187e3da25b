"""A worker's adapters: read strictly, and kept for as long as a request needs them.

The engine calls `stage` on every rank, and then `commit` or `discard`. They return their errors,
because after one in several workers vLLM would take the unread replies for those of the next call.
"""

import contextlib
import tempfile
import uuid
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.logger import init_logger
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path, parse_fine_tuned_lora_name
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.models.utils import WeightsMapper

from vllm_plugin_lowbit.checkpoint.opening import open_adapter
from vllm_plugin_lowbit.checkpoint.peft_adapter import CONFIG, COPY, AdapterFiles
from vllm_plugin_lowbit.serving.adapters.copies import check_copy
from vllm_plugin_lowbit.serving.adapters.fit import fit_adapter

# Under "all-linear", PEFT doubles the rank of fused experts even where they got no adapter.
FUSED_EXPERTS_PATTERN = r".*\.gate_up_proj"

logger = init_logger("vllm.lowbit")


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


class Shelf:
    """Adapters that waiting requests need, whatever is evicted or happens to their folders."""

    def __init__(self, in_memory: int) -> None:
        self._in_memory = in_memory
        self._held: dict[int, LoRAModel | IO[bytes]] = {}

    def put(self, adapter: LoRAModel) -> None:
        self._held[adapter.id] = adapter
        if sum(isinstance(each, LoRAModel) for each in self._held.values()) > self._in_memory:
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


class AdapterStore(LRUCacheWorkerLoRAManager):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self.staged: Any = None
        self._shelf = Shelf(self.lora_config.max_cpu_loras or 1)
        self._model_config = vllm_config.model_config.hf_config
        text_config = vllm_config.model_config.hf_text_config
        self._is_tied = getattr(text_config, "tie_word_embeddings", False)

    def stage(self, request: LoRARequest, afresh: bool, in_use: set[int]) -> Report:
        """Changes nothing that a request could notice."""
        self._shelf.keep_only(in_use)
        number, self.staged = request.lora_int_id, None
        held = None if afresh else self._resident(number) or self._shelf.get(number)
        # The stand-ins of vLLM's warm-up have no report.
        self.staged = held if hasattr(held, "lowbit_report") else self._load_adapter(request)
        return self.staged.lowbit_report

    def commit(self, request: LoRARequest) -> None:
        adapter = self.staged
        if self._resident(adapter.id) is not adapter:
            self.remove_adapter(adapter.id)
        self._add(request, adapter)
        self._shelf.put(adapter)

    def _apply_adapters(self, lora_requests: set[LoRARequest]) -> None:
        for request in lora_requests:
            is_resident = self._resident(request.lora_int_id) is not None
            self._add(request, None if is_resident else self._shelf.get(request.lora_int_id))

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
        if getattr(lora_request, "_lora_tensors", None):  # From a trainer inside the worker.
            adapter, digest = super()._load_adapter(lora_request), uuid.uuid4().hex
        else:
            files = _read_files(lora_request, self._model_config)
            adapter, digest = self._build(lora_request.lora_int_id, files), files.digest
        adapter.lowbit_report = Report(digest, fit_adapter(self._adapter_manager, adapter))
        return adapter

    def _build(self, number: int, files: AdapterFiles) -> LoRAModel:
        manager: Any = self._adapter_manager
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        mapper = mapper and mapper.get_rename_mapper()
        factors = self._factors(files, mapper)
        adapter = LoRAModel.from_lora_tensors(
            number,
            factors,
            self._helper(files),
            device="cpu",
            dtype=self.lora_config.lora_dtype,  # type: ignore[arg-type]
            weights_mapper=mapper,
        )
        if not adapter.loras:
            raise ValueError("The adapter has no lora_A or lora_B tensors. Save it again.")
        manager._validate_classification_head_lora(adapter)
        ends = {name.rpartition(".")[2] for name in adapter.loras} & {"embed_tokens", "lm_head"}
        if files.config.ensure_weight_tying and self._is_tied and len(ends) == 1:
            raise ValueError(
                f'{CONFIG} sets "ensure_weight_tying", but only {ends.pop()} has stored factors. '
                "The embedding and the head each need their own."
            )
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

    def _factors(
        self, files: AdapterFiles, mapper: WeightsMapper | None
    ) -> dict[str, torch.Tensor]:
        """All tensors but those known to change nothing. No two may have the same place."""
        model = self._adapter_manager.model
        drafting = getattr(type(model), "lora_skip_prefixes", [])
        places: dict[tuple, str] = {}
        for name, tensor in files.tensors.items():
            if COPY.search(name):
                check_copy(model, name, tensor, self._is_tied)
            elif not LoRAModel._should_skip_module(name, drafting):
                place = _place_of(name, tensor, mapper)
                if places.setdefault(place, name) != name:
                    raise ValueError(f"The adapter stores both {places[place]} and {name}.")
        return {name: files.tensors[name] for name in places.values()}


def _read_files(request: LoRARequest, config: PreTrainedConfig) -> AdapterFiles:
    try:
        files = open_adapter(Path(get_adapter_absolute_path(request.lora_path)), config)
    except FileNotFoundError:
        raise LoRAAdapterNotFoundError(request.lora_name, request.lora_path) from None
    if files.warning:
        logger.warning("lowbit: %s", files.warning)
    return files


def _place_of(name: str, tensor: torch.Tensor, mapper: WeightsMapper | None) -> tuple:
    if not tensor.is_floating_point():
        raise ValueError(f"{name} holds {tensor.dtype}, not floats. Save the adapter unquantized.")
    try:
        return *parse_fine_tuned_lora_name(name, mapper), name.endswith(".bias")
    except ValueError:
        raise ValueError(
            f"The adapter stores {name}, but only lora_A and lora_B weights can be served. Train "
            "it as plain LoRA, or merge it into the original model and serve that."
        ) from None
