"""vLLM's own loader, made to stop at a damaged checkpoint and to name the file or tensor."""

import contextlib
import re
from collections.abc import Callable, Generator

import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.v1.worker.worker_base import WorkerBase

from vllm_plugin_lowbit.checkpoint.tensor_names import unneeded_tensors
from vllm_plugin_lowbit.formats import CheckpointError, Format
from vllm_plugin_lowbit.formats.base import Tensors
from vllm_plugin_lowbit.formats.rounding import is_in_tower
from vllm_plugin_lowbit.formats.stored import CHECK_FILES, StoredMatrix
from vllm_plugin_lowbit.serving.config import LowbitConfig, lowbit_config
from vllm_plugin_lowbit.serving.loading.file_loader import FileLoader
from vllm_plugin_lowbit.serving.loading.ledger import Ledger
from vllm_plugin_lowbit.serving.loading.model_files import opening_once
from vllm_plugin_lowbit.serving.loading.placeholder import remember_name
from vllm_plugin_lowbit.serving.loading.tied_head import TiedHead
from vllm_plugin_lowbit.serving.log_lines import OTHER_DTYPE, logger
from vllm_plugin_lowbit.serving.models import llama4
from vllm_plugin_lowbit.serving.seams import Process, install
from vllm_plugin_lowbit.serving.server.brief_log import is_brief
from vllm_plugin_lowbit.weight import FLOAT_DTYPES

WEIGHT_CACHE = "lowbit_weight_cache"  # The attribute of a model that has one.


# Every vLLM process imports this class, so its methods import what needs the kernels.
class StrictLoader(FileLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(load_config)
        self._loading: str | None = None
        self._format: Format | None = None
        self._watch: Callable[[Tensors], Tensors] = iter
        self._until_loaded = contextlib.ExitStack()

    @opening_once()
    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        from vllm_plugin_lowbit.serving.layers.embedding import share_equal_heads
        from vllm_plugin_lowbit.serving.methods import summarize

        with self._until_loaded:
            model = super().load_model(vllm_config, model_config, prefix)
        if self._format is None:  # A draft need not be ours.
            return model
        if model_config.word_embeddings_untied_by_checkpoint:
            share_equal_heads(model)
        if model_config.runner_type != "draft" and not is_brief():
            summary = summarize(model, self._format, vllm_config)
            logger.info_once("lowbit: format %s", summary, scope="global")
        return model

    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> torch.nn.Module:
        model, self._format = build_model(
            super().create_model, vllm_config, model_config, prefix, self.load_config
        )
        return model

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        """A file is opened at once. Under the ledger, `torch.device("meta")` would not hold."""
        tensors: Tensors = super().get_all_weights(model_config, model)
        if model_config.runner_type != "draft":
            tensors = _without_unneeded(tensors, model, model_config)
        if self._format is not None:
            tensors = self._format.standardized(tensors, model_config.hf_config)
            tensors = llama4.prepared(tensors, model)
        return self._named(self._watch(tensors))

    def _named(self, tensors: Tensors) -> Generator[tuple[str, torch.Tensor], None, None]:
        for name, tensor in tensors:
            remember_name(tensor, name)
            self._loading = name
            yield name, tensor
            self._loading = None

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        from vllm_plugin_lowbit.serving.layers.embedding import await_the_targets
        from vllm_plugin_lowbit.serving.loading.leftovers import Leftovers

        if self._format is None:
            self.enable_weights_track = None  # As vLLM would load it.
            return super().load_weights(model, model_config)
        self._use_weight_cache(model, model_config)
        ledger, head = Ledger(), TiedHead(model_config)
        self._watch = lambda tensors: head.withheld_if_absent(
            ledger.enter(head.seeing(tensors)), model
        )
        try:
            with OTHER_DTYPE.dropped(), self._naming_the_tensor(), ledger.watching(model):
                super().load_weights(model, model_config)
        finally:
            self._watch = iter
        if model_config.runner_type == "draft":
            await_the_targets(model)
        filled = {destination.layer for destination in ledger.destinations.values()}
        ledger.unused.difference_update(head.fill_embedding(model, filled))
        # A draft takes its own part of the target's checkpoint, and an encoder only the towers.
        is_encoder = getattr(model_config.multimodal_config, "mm_encoder_only", False)
        if model_config.runner_type != "draft" and not is_encoder:
            Leftovers(model, model_config, ledger, head).settle()

    def _use_weight_cache(self, model: torch.nn.Module, config: ModelConfig) -> None:
        from vllm_plugin_lowbit.serving.loading.weight_cache import WeightCache
        from vllm_plugin_lowbit.serving.methods import our_methods

        loaders = [method.loader for method in our_methods(model)]
        if loaders and loaders[0].settings.options.weight_cache:
            cache = WeightCache(config, self._weight_files(config, model), loaders)
            self._until_loaded.enter_context(cache.loading())
            vars(model)[WEIGHT_CACHE] = cache

    @contextlib.contextmanager
    def _naming_the_tensor(self) -> Generator[None, None, None]:
        try:
            yield
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            if self._loading is None or isinstance(error, CheckpointError):
                raise
            reason = str(error).partition(" The available parameters")[0]
            raise CheckpointError(
                f"{self._loading} does not fit the model that config.json describes "
                f"({type(error).__name__}: {reason:.300}). {CHECK_FILES} If they do, vLLM's code "
                "for this model cannot take this tensor as it is stored."
            ) from error

    def track_weights_loading(
        self, model: torch.nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """A parameter with two names counts as loaded under either."""
        from vllm_plugin_lowbit.serving.models.deepseek import finish_indexer_keys

        if loaded_weights is not None:
            loaded_weights |= finish_indexer_keys(model)
            named = dict(model.named_parameters(remove_duplicate=False))
            loaded = {id(named[name]) for name in loaded_weights & named.keys()}
            loaded_weights |= {name for name in named if id(named[name]) in loaded}
            _check_finite({name: named[name] for name in sorted(loaded_weights & named.keys())})
        try:
            super().track_weights_loading(model, loaded_weights, quantized)
        except ValueError as error:
            first, *others = sorted(re.findall(r"'(.+?)'", str(error))) or [str(error)]
            more = f" (with {len(others)} more)" if others else ""
            raise CheckpointError(
                f"{first} is missing from the checkpoint{more}. {CHECK_FILES}"
            ) from None


def build_model(
    create: Callable, engine: VllmConfig, config: ModelConfig, prefix: str, load: LoadConfig
) -> tuple[torch.nn.Module, Format | None]:
    """`create` is vLLM's way. Also returns the model's format, if lowbit runs it."""
    lowbit = engine.quant_config
    if config is not engine.model_config:  # A draft has a format of its own.
        lowbit = VllmConfig.get_quantization_config(config, load)
    if not isinstance(lowbit, LowbitConfig):
        return create(engine, config, prefix), None
    install(Process.WORKER)
    from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings
    from vllm_plugin_lowbit.serving.methods import complete_model

    model = create(engine, config, prefix)
    complete_model(model, config, LoadSettings(lowbit.format, lowbit.options, engine))
    return model, lowbit.format


def _without_unneeded(tensors: Tensors, model: torch.nn.Module, config: ModelConfig) -> Tensors:
    unneeded = unneeded_tensors(config.hf_config)
    if any(unneeded.search(name) for name in model.state_dict(keep_vars=True)):
        return tensors
    return ((name, tensor) for name, tensor in tensors if not unneeded.search(name))


def _check_finite(parameters: dict[str, torch.nn.Parameter]) -> None:
    """Of those that vLLM loads itself. A tower's limits on its activations may be infinite."""
    for name, values in parameters.items():
        if values.dtype in FLOAT_DTYPES and values.numel() and not is_in_tower(name):
            layer, _, suffix = name.rpartition(".")
            StoredMatrix(layer, 0, 0).finite(suffix, values)


def lowbit_summary(worker: WorkerBase) -> tuple[str, int, str | None]:
    """For the server: its formats and kernels, its matrices' bytes, and where drafts come from."""
    from vllm_plugin_lowbit.serving.methods import packed_bytes, summarize

    config, model = worker.vllm_config, worker.get_model()
    lowbit, size, sources = lowbit_config(config), packed_bytes(model), ["the text so far"]
    if layers := getattr(worker.model_runner, "layers", None):
        size += packed_bytes(layers.network)
        sources.append(str(lowbit.draft_layers))
    elif lowbit.draft:
        sources.append(str(lowbit.options.draft))
    speculates = getattr(worker.model_runner, "verifies_drafts", False)
    drafts = f"speculation is on, from {' and from '.join(sources)}" if speculates else None
    return summarize(model, lowbit.format, config), size, drafts
