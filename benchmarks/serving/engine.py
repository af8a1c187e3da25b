"""vLLM with lowbit, scheduler, sampler and detokenizer included.

Speculation is off unless it is asked for. An answer to random tokens soon repeats itself, which
would flatter it.
"""

import itertools
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest

from benchmarks.serving.workloads import SPARE_STEPS, Workload, decode_rate


def _settings(workload: Workload) -> SamplingParams:
    steps = workload.steps and workload.steps + SPARE_STEPS
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=1 + steps)


class Engine:
    name = "lowbit"

    def __init__(
        self, model: Path, adapter: str | None = None, speculation: str = "off", **flags: Any
    ) -> None:
        flags |= {"additional_config": {"lowbit": {"speculation": speculation}}}
        llm = LLM(str(model), quantization="lowbit", enable_lora=bool(adapter), **flags)
        self._llm, self._engine = llm, llm.llm_engine
        self._adapter = LoRARequest("adapter", 1, adapter) if adapter else None
        self._numbers = itertools.count()
        self.measure(Workload("warm-up", 32, steps=4))

    def close(self) -> None:
        self._engine.engine_core.shutdown()

    def completed(self, workload: Workload) -> list[int]:
        """The first prompt of a workload that decodes, and its answer."""
        prompt = workload.prompts()[0]
        (output,) = self._llm.generate(tokens_input(prompt), _settings(workload), use_tqdm=False)
        return [*prompt, *output.outputs[0].token_ids]

    def measure(self, workload: Workload) -> float:
        steps, settings = workload.steps, _settings(workload)
        # A timed prompt must be new, or the prefix cache would answer.
        prompts = workload.prompts(0 if steps else next(self._numbers))
        start = time.perf_counter()
        for tokens in prompts:
            number, prompt = str(next(self._numbers)), tokens_input(tokens)
            self._engine.add_request(number, prompt, settings, lora_request=self._adapter)
        progress = defaultdict(list)
        while self._engine.has_unfinished_requests():
            outputs, now = self._engine.step(), time.perf_counter()
            for output in outputs:
                progress[output.request_id].append((now, len(output.outputs[0].token_ids)))
        return decode_rate(list(progress.values())) if steps else workload.prompt / (now - start)
