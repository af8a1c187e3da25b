"""Every engine as a real server on loopback, asked through the same client."""

import contextlib
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx
import openai

from tests.support.server import free_port, serve
from vllm_plugin_lowbit.host import usable_cores

CONTEXT = 1024
# A lookup and a use of the draft model for each peer, chosen from short trials on a Zen 4.
PEER_FLAGS = {
    "llama.cpp": {
        "default": "",
        "lookup": "--spec-type ngram-simple --spec-ngram-simple-size-n 4 "
        "--spec-ngram-simple-size-m 15",
        "draft": "--spec-type draft-simple --spec-draft-n-max 3",
    },
    "ik_llama.cpp": {
        "default": "",
        "lookup": "-rtr --spec-type suffix:n_max=7,n_min=1,suffix_min_match_len=3",
        "draft": "-rtr --spec-type draft:n_max=3,p_min=0.5",
    },
}


class Answer(NamedTuple):
    text: str
    tokens: int  # After the first, which the prompt's own step gives.
    seconds: float


def ask(client: openai.OpenAI, prompt: str, temperature: float, tokens: int) -> Answer:
    chunks = client.chat.completions.create(
        model="model",
        messages=[{"role": "user", "content": prompt}],
        temperature=temperature,
        seed=1,
        max_tokens=tokens,
        stream=True,
        stream_options={"include_usage": True},
    )
    timed = [(time.perf_counter(), chunk) for chunk in chunks]
    pieces = [(when, each.delta.content) for when, chunk in timed for each in chunk.choices]
    start = next(when for when, text in pieces if text)
    text = "".join(text or "" for _, text in pieces)
    return Answer(text, timed[-1][1].usage.completion_tokens - 1, pieces[-1][0] - start)


def lowbit_server(
    model: Path, log: Path, **options: str
) -> contextlib.AbstractContextManager[openai.OpenAI]:
    flags = ["--served-model-name=model", f"--max-model-len={CONTEXT}"]
    flags += ["--kv-cache-memory-bytes=512M"]  # All the servers must fit in memory together.
    return serve(model, log, *flags, "--additional-config", json.dumps({"lowbit": options}))


@contextlib.contextmanager
def peer_server(program: Path, model: Path, log: Path, *flags: str) -> Iterator[openai.OpenAI]:
    address = f"http://127.0.0.1:{(port := free_port())}"
    command = [program.absolute(), "-m", model.absolute()]
    command += f"-t {usable_cores()} -c {CONTEXT} -np 1 --host 127.0.0.1 --port {port}".split()
    command += flags  # Of two that differ, the later counts.
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent) as server,
    ):
        try:
            while not _is_healthy(address):
                if server.poll() is not None:
                    raise SystemExit(f"{program} failed:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)
        finally:
            server.kill()


def _is_healthy(address: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{address}/health", trust_env=False).is_success
    return False
