"""`lowbit serve`: its memory with three models, a stopped model's return, and a stream's speed.

python -m benchmarks.gateway CHAT_MODEL [--rounds 5]
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import httpx
import openai
import psutil

from benchmarks.everyday import IMPORT, SETTINGS, SHORT, prompt
from benchmarks.measure import machine
from tests.support.server import held_bytes, serve

EMBEDDER, RERANKER = "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
NO_DRAFTS = "--additional-config", '{"lowbit": {"speculation": "off"}}'
HELLO = [{"role": "user", "content": "What is the capital of France?"}]
STREAMED = 200


def gigabytes_of_three(model: str, log: Path) -> float:
    with serve([model, EMBEDDER, RERANKER], log) as client:
        client.chat.completions.create(model=model, messages=HELLO, max_tokens=50)
        client.embeddings.create(model=EMBEDDER, input=["Paris", "Onion soup"])
        ranking = {"model": RERANKER, "query": "France", "documents": ["Paris", "Onion soup"]}
        client.post("/rerank", body=ranking, cast_to=httpx.Response)
        return held_bytes(psutil.Process().children(recursive=True)) / 1e9


def returns_in_imports(model: str, log: Path, rounds: int) -> list[tuple[float, float]]:
    """The seconds to a stopped model's first token, each beside those of an import."""
    pairs = []
    with serve([model], log, "--idle-seconds", "0") as client:
        for _ in range(rounds + 1):
            while client.models.list().data[0].status != "stopped":
                time.sleep(0.1)
            unit = float(subprocess.check_output([sys.executable, "-c", IMPORT]).split()[-1])
            start = time.perf_counter()
            client.chat.completions.create(model=model, messages=HELLO, max_tokens=1)
            pairs.append((time.perf_counter() - start, unit))
    return pairs[1:]


def tokens_a_second(client: openai.OpenAI) -> float:
    chunks = client.completions.create(
        prompt=prompt(SHORT), max_tokens=STREAMED, stream=True, **SETTINGS
    )
    times = [time.perf_counter() for _ in chunks]
    return (STREAMED - 1) / (times[-1] - times[0])


def share_of_speed(model: str, log: Path, rounds: int) -> float:
    flags, shares = ("--served-model-name", "model", *NO_DRAFTS), []
    with serve([model], log, *flags) as port, serve(model, log.with_suffix(".2"), *flags) as alone:
        for turn in (1, -1) * 3 * rounds:
            rates = [tokens_a_second(client) for client in (port, alone)[::turn]][::turn]
            shares.append(rates[0] / rates[1])
    return median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # Of the completions endpoint.
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        print(f"Three models take {gigabytes_of_three(given.model, log):.2f} GB in all.")
        pairs = returns_in_imports(given.model, log, given.rounds)
        print(
            f"A stopped model gives its first token in {median(s for s, _ in pairs):.1f} s, or "
            f"{median(seconds / unit for seconds, unit in pairs):.2f} imports of vLLM's server."
        )
        print(f"A stream keeps {share_of_speed(given.model, log, given.rounds):.1%} of its speed.")


if __name__ == "__main__":
    main()
