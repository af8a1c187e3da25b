"""This checkout's engine beside another's, on prose, where a trained model has its outliers.

    python -m benchmarks.builds OTHER_CHECKOUT MODEL...

The other checkout must hold its own built library. Both run with their defaults, but without
speculation, which a model that repeats itself would flatter.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from rich.console import Console
from rich.table import Table

SETTLE_SECONDS = 0.02
# The prompt's tokens, the answer's, and the number of requests.
WORKLOADS = {
    "prompt of 512 tokens": (512, 1, 1),
    "decode, one sequence": (1, 32, 1),
    "decode, 32 sequences": (1, 16, 32),
}


@functools.cache
def engine(checkout: Path, model: str) -> Any:
    sys.path.insert(0, str(checkout))
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    import vllm_plugin_lowbit

    assert Path(vllm_plugin_lowbit.__file__).is_relative_to(checkout)
    settings = {"lowbit": {"speculation": "off"}}
    return LLM(
        model, quantization="lowbit", enable_prefix_caching=False, additional_config=settings
    )


@functools.cache
def prose(llm: Any) -> list[int]:
    """It imports nothing of lowbit's, which may be the other checkout's."""
    return llm.get_tokenizer().encode(" ".join(topics["execmodel"].split()))


def seconds(checkout: Path, model: str, prompt: int, answer: int, count: int = 1) -> float:
    llm = engine(checkout, model)
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": prose(llm)[first:][:prompt]} for first in range(count)]
    settings = SamplingParams(temperature=0, ignore_eos=True, max_tokens=answer)
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    llm.generate(prompts, settings, use_tqdm=False)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other_checkout", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--pairs", type=int, default=20, help="of rounds")
    arguments = parser.parse_args()
    checkouts = Path(__file__).resolve().parents[1], arguments.other_checkout.resolve()
    context = multiprocessing.get_context("spawn")
    table = Table("model", "workload", "tokens/s", "the other's", "ratio")
    for model in arguments.models:
        with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as other:
            sides = list(zip((ours, other), checkouts, strict=True))
            for warm_up in [pool.submit(seconds, path, model, 256, 2) for pool, path in sides]:
                warm_up.result()
            for title, sizes in WORKLOADS.items():
                rounds = []
                for turn in (1, -1) * arguments.pairs:  # Each goes first as often as the other.
                    calls = (pool.submit(seconds, at, model, *sizes) for pool, at in sides[::turn])
                    rounds.append([call.result() for call in calls][::turn])
                times = map(statistics.median, zip(*rounds, strict=True))
                ratio = statistics.median(theirs / own for own, theirs in rounds)
                rates = (f"{max(sizes[:2]) * sizes[2] / each:.1f}" for each in times)
                table.add_row(Path(model).name, title, *rates, f"{ratio:.3f}x")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
