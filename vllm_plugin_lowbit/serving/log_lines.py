"""Our logger, and the warnings of others that are untrue under lowbit or say what is always so.

No setting turns off a single warning. Each can go when vLLM or torch stops giving it in that case.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

from vllm.logger import init_logger

logger = init_logger("vllm.lowbit")


class Line(NamedTuple):
    logger: str
    start: str

    def filter(self, record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(self.start)

    def drop(self) -> None:
        logging.getLogger(self.logger).addFilter(self)

    @contextlib.contextmanager
    def dropped(self) -> Iterator[None]:
        self.drop()
        try:
            yield
        finally:
            logging.getLogger(self.logger).removeFilter(self)


# Our CPU platform compiles nothing, and needs neither CUDA nor Triton.
NO_INDUCTOR = Line("vllm.config.vllm", "Inductor compilation was disabled")
NO_CUDA = Line("torch.utils.cpp_extension", "No CUDA runtime is found")
NO_TRITON = (
    Line("torch.utils.flop_counter", "triton not found"),
    Line("torch._library.triton", "Triton not available"),
)
# Our attention on a CPU never rounds queries or probabilities.
NO_QUERY_SCALE = tuple(
    Line("vllm.model_executor.layers.quantization.kv_cache", start)
    for start in ("Checkpoint does not provide a q scaling factor", "Using uncalibrated q_scale")
)
# Most hybrids' kinds of layer do not divide evenly, and a user can do nothing about it.
PADDING_LAYERS = Line("vllm.v1.core.kv_cache_planning", "Add %d padding layers")
# A placeholder takes any dtype.
OTHER_DTYPE = Line("vllm.model_executor.models.utils", "Attempted to load weight %s with dtype")
# The prefix cache is keyed by an adapter's weights, so it is never stale.
STALE_ADAPTER = Line(
    "vllm.entrypoints.openai.models.serving", "Reloaded LoRA adapter '%s' in place from the same"
)
# Our CPU platform brings its own, which is checked against vLLM as it starts.
OWN_SCHEDULER = Line("vllm.config.scheduler", "Using custom scheduler class")
# Ours do as vLLM's do for a model that lowbit does not run.
REPLACED_LOADER = Line("vllm.model_executor.model_loader", "Load format `%s` is already registered")
REPLACED_CONFIG_HOOK = Line("vllm.model_executor.models.config", "Architecture %s already has the")
# vLLM wants 65,535 open files, far more than most servers use.
FEW_FILES = Line("vllm.utils.system_utils", "Found ulimit of")
# It concerns only `thinking_token_budget`, which is then refused with a message of its own.
NO_BUDGET = Line("vllm.config.vllm", "Auto-initialization of reasoning token IDs failed")
