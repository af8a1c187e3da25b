"""Times LoRA training on packed weights, beside PEFT on fp32 weights and on bitsandbytes NF4.

    python -m benchmarks.training FILE.gguf

Each contender lives in a process of its own, so that its peak memory is its own. The other two get
random weights of the file's shapes. They take turns, a step at a time.
"""

import argparse
import contextlib
import functools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import peft
import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.initialization import no_init_weights

from benchmarks.measure import machine
from vllm_plugin_lowbit import hf
from vllm_plugin_lowbit.checkpoint.opening import open_checkpoint

CONTENDERS = ("lowbit", "PEFT, fp32", "PEFT, NF4")


def write_dense(file: Path, folder: str) -> None:
    with no_init_weights():
        config = open_checkpoint(str(file)).read().config
        model = AutoModelForCausalLM.from_config(config, dtype="float32")
    model.tie_weights()
    for parameter in model.parameters():
        parameter.data.uniform_(*(-0.035, 0.035) if parameter.dim() == 2 else (1, 1))
    model.save_pretrained(folder)


@functools.cache
def trainable(name: str, file: Path, dense: str) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    if name == "lowbit":
        model, config = hf.load_model(file, device="cpu"), hf.register_fast_lora(config)
    else:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options = {"quantization_config": nf4} if "NF4" in name else {}
        model = AutoModelForCausalLM.from_pretrained(
            dense, dtype="float32", device_map="cpu", **options
        )
    model = peft.get_peft_model(model, config).train()
    return model, torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])


def step(name: str, file: Path, dense: str, tokens: int) -> tuple[float, float]:
    """Tokens a second, and the most GiB that this process has ever had resident."""
    model, optimizer = trainable(name, file, dense)
    ids, start = torch.randint(model.config.vocab_size, (1, tokens)), time.perf_counter()
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    rate = tokens / (time.perf_counter() - start)
    if not loss.isfinite():
        raise RuntimeError(f"{name} has a loss of {loss}, so its time means nothing.")
    # Unlike getrusage's, this figure does not start from the parent's.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return rate, int(peak) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    new_process = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as dense, contextlib.ExitStack() as stack:
        with new_process() as writer:
            writer.submit(write_dense, arguments.file, dense).result()
        processes = {name: stack.enter_context(new_process()) for name in CONTENDERS}
        rounds = [
            {
                name: process.submit(step, name, arguments.file, dense, arguments.tokens).result()
                for name, process in processes.items()
            }
            for _ in range(1 + arguments.rounds)
        ][1:]
    rates = {name: median(each[name][0] for each in rounds) for name in CONTENDERS}
    peaks = {name: rounds[-1][name][1] for name in CONTENDERS}
    table = Table(
        "", "tokens a second", "peak GiB", "lowbit's speed", "its memory", title=machine()
    )
    for name in CONTENDERS:
        ratios = f"{rates['lowbit'] / rates[name]:.2f}x", f"{peaks['lowbit'] / peaks[name]:.0%}"
        table.add_row(name, f"{rates[name]:.1f}", f"{peaks[name]:.2f}", *ratios)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
