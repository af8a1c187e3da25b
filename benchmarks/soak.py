"""Loads a real server with mixed requests and faults, and exits with 1 if it does not hold up.

python -m benchmarks.soak MODEL [--requests 2000] [--callers 64] [--restarts 3]
"""

import argparse
import random
import re
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, product
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import httpx
import openai
import psutil
from tqdm import tqdm

from tests.support.server import free_port, serve
from vllm_plugin_lowbit.host import anonymous_bytes

CONTEXT, CACHE_BLOCKS = 512, 96  # Room for six sequences of full length.
KINDS = {"greedy": 4, "streamed": 2, "sampled": 2, "disconnected": 1, "too long": 1}
PROMPTS = 48
MAX_DRIFT = 0.05
RIGHT, TURNED_AWAY = "right", "turned away"
PROMPTLY = 3  # Seconds. A connection that fails later had been taken.
TEXT = topics["types"]

Answers = dict[tuple[str, int], list[tuple]]  # By the kind of request and its prompt.


class CutShort(Exception):
    pass


class Load:
    def __init__(self, client: openai.OpenAI, model: str) -> None:
        self._client, self._model = client.with_options(timeout=600), model

    def answer(self, kind: str, index: int) -> list[tuple]:
        """Each choice's text and logprobs."""
        sampling = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5, "n": 2}
        options = sampling | {"seed": index} if kind == "sampled" else {}
        choices = self._ask(index, logprobs=2, **options).choices
        return [(each.text, each.logprobs.top_logprobs) for each in choices]

    def _ask(self, index: int, **options: object) -> openai.types.Completion | openai.Stream:
        draw = random.Random(index)
        start = draw.randrange(len(TEXT) - 600)
        settings = {"prompt": TEXT[start : start + draw.randint(10, 600)], "temperature": 0}
        settings |= {"model": self._model, "max_tokens": draw.randint(4, 64)}
        return self._client.completions.create(**settings | options)

    def _streamed(self, index: int) -> str:
        stream = self._ask(index, stream=True)
        try:
            choices = [chunk.choices[0] for chunk in stream]
        except Exception as error:
            raise CutShort(f"the stream broke ({error!r})") from error
        if not choices or choices[-1].finish_reason not in ("stop", "length"):
            raise CutShort("the stream has no proper end")
        return "".join(each.text for each in choices)

    def send(self, solo: Answers, number: int) -> tuple[str, str]:
        """The kind of request, and what came of it."""
        draw = random.Random(number)
        (kind,), index = draw.choices(list(KINDS), KINDS.values()), draw.randrange(PROMPTS)
        start = time.monotonic()
        try:
            is_right = self._is_right(kind, index, solo)
        except openai.APIConnectionError as error:
            return kind, TURNED_AWAY if time.monotonic() < start + PROMPTLY else f"failed: {error}"
        except (openai.APIError, CutShort) as error:
            is_refused = isinstance(error, openai.BadRequestError) and str(CONTEXT) in str(error)
            return kind, RIGHT if kind == "too long" and is_refused else f"failed: {error}"
        return kind, RIGHT if is_right else "wrong"

    def _is_right(self, kind: str, index: int, solo: Answers) -> bool:
        match kind:
            case "greedy" | "sampled":
                return self.answer(kind, index) == solo[kind, index]
            case "streamed":
                return self._streamed(index) == solo["greedy", index][0][0]
            case "disconnected":
                with self._ask(index, stream=True, max_tokens=200) as stream:
                    return bool(next(stream).choices)
        self._ask(index, prompt=[5] * (CONTEXT + 1))
        return False


def answers_alone(model: str, log: Path) -> Answers:
    """From a server that does not speculate, one request at a time."""
    off = '--additional-config={"lowbit": {"speculation": "off"}}'
    with serve(model, log, f"--max-model-len={CONTEXT}", off) as client:
        load, keys = Load(client, model), product(("greedy", "sampled"), range(PROMPTS))
        return {key: load.answer(*key) for key in keys}


def through_restarts(start_server: Callable, load: Load, solo: Answers, given: Any) -> Counter:
    """The callers never pause, and each server gets SIGTERM while all of them wait for it."""
    outcomes, numbers, is_over = [], count(given.requests), threading.Event()

    def keep_calling() -> None:
        while not is_over.is_set():
            kind, outcome = load.send(solo, next(numbers))
            if outcome == TURNED_AWAY:
                time.sleep(2)
            else:
                outcomes.append((f"{kind}, across restarts", outcome))

    with ThreadPoolExecutor(given.callers) as callers:
        running = [callers.submit(keep_calling) for _ in range(given.callers)]
        try:
            for _ in range(given.restarts):
                with start_server():
                    enough = len(outcomes) + given.callers
                    while len(outcomes) < enough and not any(each.done() for each in running):
                        time.sleep(0.1)
        finally:
            is_over.set()
    for each in running:
        each.result()
    return Counter(outcomes)


def server_bytes() -> int:
    return sum(anonymous_bytes(child.pid) for child in psutil.Process().children(recursive=True))


def counted(client: openai.OpenAI, name: str) -> int:
    metrics = httpx.get(str(client.base_url.join("/metrics")), trust_env=False).text
    return int(sum(map(float, re.findall(rf"^vllm:{name}_total\S* (.+)", metrics, re.M))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--callers", type=int, default=64)
    parser.add_argument("--restarts", type=int, default=3)
    given = parser.parse_args()
    if given.requests < 100 or given.callers < 1:
        parser.error("a soak needs at least 100 requests and one caller")
    warnings.simplefilter("ignore", DeprecationWarning)  # The client's, about plain completions.
    flags = f"--max-model-len={CONTEXT}", f"--num-gpu-blocks-override={CACHE_BLOCKS}"
    outcomes, memory = Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        solo = answers_alone(given.model, log)
        start_server = partial(serve, given.model, log, *flags, port=free_port())
        with start_server() as client, ThreadPoolExecutor(given.callers) as callers:
            load = Load(client, given.model)
            answers = callers.map(partial(load.send, solo), range(given.requests))
            for outcome in tqdm(answers, total=given.requests, unit=" requests"):
                outcomes[outcome] += 1
                memory.append(server_bytes())
            preempted = counted(client, "num_preemptions")
            guessed = counted(client, "spec_decode_num_accepted_tokens")
        outcomes += through_restarts(start_server, load, solo, given)
    tenth = len(memory) // 10  # The first warms the server up.
    early, late = median(memory[tenth : 2 * tenth]), median(memory[-tenth:])
    for (kind, outcome), number in sorted(outcomes.items()):
        print(f"{number:6} {kind}: {outcome}")
    print(f"{preempted} preemptions, and {guessed} drafts kept.")
    print(f"Memory went from {early / 1e6:.0f} to {late / 1e6:.0f} MB.")
    are_right = all(outcome == RIGHT for _, outcome in outcomes)
    return int(not (are_right and preempted and abs(late / early - 1) < MAX_DRIFT))


if __name__ == "__main__":
    raise SystemExit(main())
