"""Prints the engine's speed and its errors, with the plugin and without.

Without a GPU this is a rehearsal on a small model, in which lowbit runs both columns.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
from rich.console import Console
from rich.table import Table

from tests.gpu_smoke.settings import GPUS, NAMES, OPTIONS
from tests.support import engine, writers
from tests.support.references import reference_checkpoint

ENGINES = {"lowbit": "lowbit", "stock vLLM": None}  # With the value of --quantization.
FORMATS = {
    "AWQ": writers.awq_config(group=128),
    "block FP8": writers.fp8_config(activation_scheme="dynamic"),
}
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SMALL = {"vocab_size": 256, "hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 1}
# Sequences, and the tokens that each reads and writes.
WORKLOADS = {"prompt": (1, 1024, 1), "one sequence": (1, 1, 64), "32 sequences": (32, 1, 64)}
ROUNDS = 3


def rates(folder, quantization):
    options = {"enforce_eager": OPTIONS["enforce_eager"], "enable_prefix_caching": False}
    options |= {"load_format": "dummy", "max_model_len": 2048, "max_num_seqs": 32}
    llm, found = engine.start(folder, quantization=quantization, **options), []
    for sequences, reads, writes in WORKLOADS.values():
        seconds = []
        for _ in range(1 + ROUNDS):
            prompts, start = torch.randint(200, (sequences, reads)).tolist(), time.perf_counter()
            engine.generate(llm, prompts, max_tokens=writes)
            seconds.append(time.perf_counter() - start)
        found.append(f"{sequences * max(reads, writes) / median(seconds[1:]):,.0f}")
    return found


def median_error(name, quantization):
    model, reference = reference_checkpoint(name)
    llm = engine.start(model, quantization=quantization, **OPTIONS | {"enforce_eager": True})
    logprobs = engine.prefill_logprobs(llm, reference["input_ids"].tolist())
    return [f"{engine.error(logprobs, reference['logits']):.4f}"]


def cells(function, *arguments):
    """Stock vLLM refuses many of the checkpoints."""
    try:
        return engine.in_fork(function, *arguments)
    except Exception as error:
        return [f"failed: {str(error) or type(error).__name__:.60}"] * len(WORKLOADS)


def speed_rows():
    for name, quantization_config in FORMATS.items():
        config = LLAMA_8B | ({} if GPUS else SMALL) | {"quantization_config": quantization_config}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            columns = [cells(rates, folder, each) for each in ENGINES.values()]
        yield from zip([f"{name}, {each}" for each in WORKLOADS], *columns, strict=True)


def error_rows():
    def row(name):
        return name, *(cells(median_error, name, each)[0] for each in ENGINES.values())

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 12)) as runs:
        yield from runs.map(row, NAMES)


def main():
    os.environ.update(VLLM_PLUGINS="lowbit", VLLM_LOGGING_LEVEL="ERROR", OMP_NUM_THREADS="1")
    machine, has_failed = torch.cuda.get_device_name() if GPUS else "no GPU", False
    for title, rows in (("Tokens a second", speed_rows()), ("Median error", error_rows())):
        table = Table(title, *ENGINES, title=f"{machine}, torch {torch.__version__}")
        for row in rows:
            table.add_row(*row)
            has_failed |= row[1].startswith("failed")
        Console(width=160, markup=False).print(table)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
