"""Starts engines one after another, as a user restarts a server. Call all of it in a fork."""

import contextlib
import ctypes
import random
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support import engine

M_PERTURB = -6


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 200), k=count)


def both_caches(folder, **more):
    return {"weight_cache": str(folder / "weights"), "prompt_cache": str(folder / "prompts")} | more


def weight_files(folder):
    return sorted(Path(folder).rglob("*.lowbit-weights"))


def block_files(folder):
    return sorted(Path(folder).rglob("*.block"))


class Answer(NamedTuple):
    bits: list  # The tokens, and the logprobs at each.
    reused: int


class Running:
    def __init__(self, llm, converted):
        self.llm, self.converted = llm, converted

    def ask(self, prompt, adapter=None, length=4):
        from vllm import SamplingParams

        prompt = {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt
        settings = SamplingParams(
            temperature=0, max_tokens=length, logprobs=20, ignore_eos=True, detokenize=False
        )
        (output,) = self.llm.generate(prompt, settings, lora_request=adapter, use_tqdm=False)
        answer = output.outputs[0]
        logprobs = [{token: row[token].logprob for token in row} for row in answer.logprobs]
        return Answer([list(answer.token_ids), logprobs], output.num_cached_tokens)

    def flush(self):
        self.llm.collective_rpc("move_blocks", args=("flush",))


@contextlib.contextmanager
def running(model, lowbit=None, **options):
    """`converted` counts the matrices that this process has read from the model's files."""
    from vllm_plugin_lowbit.serving.loading.matrix_loader import MatrixLoader

    # Memory that nobody has written then differs between starts, and no key may depend on it.
    ctypes.CDLL(None).mallopt(M_PERTURB, random.SystemRandom().randrange(1, 255))
    options = {"kv_cache_memory_bytes": 32 << 20, "max_num_batched_tokens": 256} | options
    with mock.patch.object(
        MatrixLoader, "_load", autospec=True, side_effect=MatrixLoader._load
    ) as load:
        llm = engine.start(model, lowbit, **options)
    try:
        yield Running(llm, load.call_count)
    finally:
        llm.llm_engine.engine_core.shutdown()


def uncached(model, *prompts, lowbit=None, **options):
    with running(model, lowbit, enable_prefix_caching=False, **options) as plain:
        return [plain.ask(prompt).bits for prompt in prompts]
