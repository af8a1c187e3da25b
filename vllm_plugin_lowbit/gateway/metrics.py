"""One page of metrics for all models."""

import asyncio
import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import aiohttp
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from vllm_plugin_lowbit.gateway.pool import Model
from vllm_plugin_lowbit.gateway.proxy import session_for

LABEL = "model_name"
SECONDS_TO_ANSWER = 5


@dataclass
class _Collected:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


async def metrics_of(models: Sequence[Model]) -> bytes:
    """Asking is no use of a model, so it neither starts one nor keeps one from stopping."""
    running = GaugeMetricFamily("lowbit:model_running", "Whether it runs.", labels=[LABEL])
    starts = CounterMetricFamily("lowbit:model_starts", "How often it was started.", labels=[LABEL])
    merged: dict[str, Metric] = {running.name: running, starts.name: starts}
    for model, page in zip(models, await asyncio.gather(*map(_page_of, models)), strict=True):
        running.add_metric([model.name], model.state == "running")
        starts.add_metric([model.name], model.starts)
        for family in text_string_to_metric_families(page):
            samples, family.samples = family.samples, []
            for sample in samples:
                sample.labels.setdefault(LABEL, model.name)
            merged.setdefault(family.name, family).samples.extend(samples)
    return generate_latest(_Collected(merged.values()))


async def _page_of(model: Model) -> str:
    if model.state == "running":
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(SECONDS_TO_ANSWER), session_for(model) as session:
                answer = await session.get("http://model/metrics", raise_for_status=True)
                return await answer.text()
    return ""
