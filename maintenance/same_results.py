"""Proves that two checkouts make the same step plans, and give the same bits.

    python -m maintenance.same_results OTHER_CHECKOUT [CHECKPOINT...]

Each checkout must hold its own built library. Both run on this environment's vLLM.
"""

import argparse
import enum
import gc
import hashlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from tests.support import engine
from tests.support.references import NAMES, reference_checkpoint

ROOT = Path(__file__).resolve().parents[1]
CACHE_BYTES = 64 << 20  # A plan holds the cache, whose default size follows the free memory.
SAMPLING = {"temperature": 0}, {"temperature": 0.8, "seed": 1, "top_p": 0.9}
SETTINGS = {
    "VLLM_PLUGINS": "lowbit",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "OMP_NUM_THREADS": "1",  # Both checkouts run at once.
    "TQDM_DISABLE": "1",
}


class Results(NamedTuple):
    instructions: list[str]  # Those of every plan that the engine made.
    logprobs: bytes


def import_from(checkout: Path) -> None:
    """Once for each checkout. Every engine then starts in a fork of this process."""
    os.environ.update(SETTINGS)
    sys.path.insert(0, str(checkout))
    import vllm.entrypoints.llm
    import vllm.v1.engine.core
    import vllm.v1.worker.gpu_worker

    import vllm_plugin_lowbit.step_plan

    if not Path(vllm_plugin_lowbit.__file__).is_relative_to(checkout):
        raise ValueError(f"{checkout} holds no vllm_plugin_lowbit.")
    vllm.plugins.load_general_plugins()
    vllm.model_executor.layers.quantization.get_quantization_config("lowbit")  # Imports them all.
    # Either would start another Python, which imports vLLM again.
    vllm.model_executor.models.registry._run_in_subprocess = lambda function: function()
    vllm.utils.system_utils.cuda_is_in_bad_fork = lambda: False
    gc.freeze()


def results_in_a_fork(name: str, mode: str) -> Results:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(results_of, name, mode).result()


def results_of(name: str, mode: str) -> Results:
    from vllm_plugin_lowbit.step_plan import Plan

    instructions: list[str] = []
    build = Plan.__init__

    def build_and_describe(plan: Plan, recording: Any, *args: Any) -> None:
        instructions.extend(described(recording.program))
        build(plan, recording, *args)

    Plan.__init__ = build_and_describe
    model, reference = reference_checkpoint(name)
    options = {"kv_cache_memory_bytes": CACHE_BYTES, "use_tqdm_on_load": False}
    llm = engine.start(model, **options, **engine.MODES[mode][0])
    tokens = reference["input_ids"].tolist()
    logprobs = [engine.prefill_logprobs(llm, tokens)]
    for sampling in SAMPLING:
        outputs = engine.generate(llm, [tokens, tokens[:9]], max_tokens=8, logprobs=-1, **sampling)
        logprobs += [engine.as_tensor(output.outputs[0].logprobs) for output in outputs]
    return Results(instructions, torch.cat(logprobs).numpy().tobytes())


def described(program: Any) -> list[str]:
    from vllm_plugin_lowbit.step_plan.program import KINDS

    names = {id(kind): name for name, kind in KINDS.items()}
    lines = [
        f"{names[id(kind)]} {addresses} {[(key, plain(value)) for key, value in settings.items()]}"
        for kind, addresses, settings in program.instructions
    ]
    return [*lines, f"constants {hashlib.sha256(str(program.constants).encode()).hexdigest()}"]


def plain(setting: Any) -> Any:
    """The same in any process. A tensor's values show in the logprobs."""
    if isinstance(setting, torch.Tensor):
        return f"{setting.dtype}{list(setting.shape)}"
    if isinstance(setting, list | tuple):
        return list(map(plain, setting))
    return setting.name if isinstance(setting, enum.Enum) else str(setting)


def differences(ours: Results, theirs: Results) -> list[str]:
    found = []
    if ours.instructions != theirs.instructions:
        pairs = zip_longest(ours.instructions, theirs.instructions, fillvalue="none")
        number, own, other = next((n, a, b) for n, (a, b) in enumerate(pairs) if a != b)
        found.append(f"instruction {number} is {own:.300}, but there {other:.300}")
    if ours.logprobs != theirs.logprobs:
        own_values, other_values = (
            torch.frombuffer(bytearray(side.logprobs), dtype=torch.float32)
            for side in (ours, theirs)
        )
        found.append(f"logprobs differ by up to {(own_values - other_values).abs().max():.3g}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other_checkout", type=Path)
    parser.add_argument("checkpoints", nargs="*", help="in tests/checkpoints (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.checkpoints) - set(NAMES):
        parser.error(f"tests/checkpoints has no {min(unknown)}")
    cases = [(name, mode) for name in arguments.checkpoints or NAMES for mode in engine.MODES]
    spawn, differing, instructions = multiprocessing.get_context("spawn"), 0, 0
    with (
        ProcessPoolExecutor(1, spawn, import_from, (ROOT,)) as here,
        ProcessPoolExecutor(1, spawn, import_from, (arguments.other_checkout.resolve(),)) as there,
    ):
        for name, mode in tqdm(cases, unit=" cases", disable=None):
            runs = [side.submit(results_in_a_fork, name, mode) for side in (here, there)]
            ours, theirs = (run.result() for run in runs)
            instructions += len(ours.instructions)
            if found := differences(ours, theirs):
                differing += 1
                tqdm.write(f"{name}, {mode} mode: {'; '.join(found)}")
    print(f"{differing} of {len(cases)} cases differ. They have {instructions:,} instructions.")
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
