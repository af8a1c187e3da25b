"""Counts drafts for `/metrics`: under vLLM's usual names, and by their source."""

from collections.abc import Callable
from typing import Any

from prometheus_client import Counter
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase, StatLoggerManager
from vllm.v1.metrics.stats import SchedulerStats

from vllm_plugin_lowbit.serving.cpu.speculation.limit import most_drafts, with_draft_limit

KEY = "lowbit_drafts"
Counts = dict[str, list[int]]  # By source: the drafts, and those of them that were kept.


def send(stats: SchedulerStats, counts: Counts) -> None:
    """Only a connector's figures may have any shape, so these travel among them."""
    stats.kv_connector_stats = (stats.kv_connector_stats or {}) | {KEY: counts}


class SourceCounters(AggregateStatLoggerBase):
    """It must come before the other loggers, which would take its figures for a connector's."""

    def __init__(self, vllm_config: VllmConfig, engine_indexes: list[int]) -> None:
        self._model = vllm_config.model_config.served_model_name
        self._counters = [
            Counter(
                f"vllm:spec_decode_num_{kind}_tokens_by_source",
                f"Number of {kind} tokens, by where the drafts came from.",
                ["model_name", "engine", "source"],
            )
            for kind in ("draft", "accepted")
        ]

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: object,
        mm_cache_stats: object = None,
        engine_idx: int = 0,
    ) -> None:
        if not (scheduler_stats and KEY in (carried := scheduler_stats.kv_connector_stats or {})):
            return
        for source, figures in carried.pop(KEY).items():
            for counter, figure in zip(self._counters, figures, strict=True):
                counter.labels(self._model, engine_idx, source).inc(figure)
        scheduler_stats.kv_connector_stats = carried or None

    def log_engine_initialized(self) -> None:
        """It has nothing to say."""


def start_metrics(
    stock: Callable, self: StatLoggerManager, vllm_config: VllmConfig, *args: Any, **kwargs: Any
) -> None:
    stock(self, with_draft_limit(vllm_config), *args, **kwargs)
    if most_drafts(vllm_config):
        self.stat_loggers.insert(0, SourceCounters(vllm_config, self.engine_indexes))
