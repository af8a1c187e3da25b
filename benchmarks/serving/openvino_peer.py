"""OpenVINO GenAI, which reads GGUF. It runs in a process of its own, as the other peers do."""

import functools
import itertools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving.workloads import SPARE_STEPS, Workload, decode_rate
from vllm_plugin_lowbit.host import usable_cores

CACHE_GB = 3
_numbers = itertools.count(1)


class OpenVino:
    name = "OpenVINO"

    def __init__(self, model: Path) -> None:
        self._arguments = model, usable_cores()
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def close(self) -> None:
        self._process.shutdown()

    def measure(self, workload: Workload) -> float:
        """0 for a file that it cannot read, such as one of the IQ types."""
        try:
            return self._process.submit(_measure, *self._arguments, workload).result()
        except (RuntimeError, IndexError) as error:
            print(f"{self.name} failed: {error}")
            return 0.0


def _measure(model: Path, threads: int, workload: Workload) -> float:
    return _rate(_pipeline(model, threads), workload)


@functools.cache
def _pipeline(model: Path, threads: int) -> Any:
    os.environ["CI"] = "true"  # It then sends no usage statistics.
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = CACHE_GB, 512
    scheduler.enable_prefix_caching = True
    settings = {"INFERENCE_NUM_THREADS": threads}
    with tempfile.TemporaryDirectory() as empty:  # It is given tokens, and reads few vocabularies.
        tokenizer = genai.Tokenizer(empty)
    pipeline = genai.ContinuousBatchingPipeline(str(model), tokenizer, scheduler, "CPU", **settings)
    _rate(pipeline, Workload("warm-up", 512, steps=4))
    return pipeline


def _rate(pipeline: Any, workload: Workload) -> float:
    import openvino
    import openvino_genai as genai

    steps = workload.steps and workload.steps + SPARE_STEPS + workload.sequences // 4
    settings = genai.GenerationConfig(max_new_tokens=1 + steps, ignore_eos=True, eos_token_id=0)
    prompts = workload.prompts(0 if steps else next(_numbers))
    start = time.perf_counter()
    handles = [
        pipeline.add_request(next(_numbers), openvino.Tensor(np.array([tokens])), settings)
        for tokens in prompts
    ]
    progress: list[list[tuple[float, int]]] = [[] for _ in handles]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        now = time.perf_counter()
        for handle, seen in zip(handles, progress, strict=True):
            while handle.can_read():
                for output in handle.read().values():
                    seen.append((now, len(output.generated_ids) + (seen[-1][1] if seen else 0)))
    return decode_rate(progress) if steps else workload.prompt / (now - start)
