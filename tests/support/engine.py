"""Runs the real engine, each time in a fresh fork of a process that has vLLM imported."""

import contextlib
import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

CHECKPOINTS = Path(__file__).resolve().parents[3] / "shared" / "checkpoints"
CASES = CHECKPOINTS.with_name("cases")
OWN_CHECKPOINTS = Path(__file__).resolve().parents[1] / "checkpoints"

EXACT = {"dtype": "float32", "lowbit": {"activations": "float"}}
MODES = {"exact": (EXACT, 0.005), "default": ({}, 0.04)}

PRELOAD = "tests.support.preload"
# CUDA does not survive a fork.
_context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
_context.set_forkserver_preload([PRELOAD])
if torch.cuda.is_available():
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"


def in_fork(function, *args, **kwargs):
    with ProcessPoolExecutor(1, _context, importlib.import_module, (PRELOAD,)) as pool:
        return pool.submit(function, *args, **kwargs).result()


def start(model, lowbit=None, **options):
    from vllm import LLM

    defaults = {
        "quantization": "lowbit",
        "skip_tokenizer_init": True,
        "max_logprobs": -1,
        "additional_config": {"lowbit": lowbit or {}},
    }
    return LLM(str(model), **defaults | options)


def runner_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker.model_runner


@contextlib.contextmanager
def model_context(model, **options):
    """What a worker sets up before it builds a model. Yields vLLM's config."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    arguments = EngineArgs(str(model), quantization="lowbit", skip_tokenizer_init=True, **options)
    config = arguments.create_engine_config()
    with (
        tempfile.TemporaryDirectory() as folder,
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
    ):
        init_worker_distributed_environment(config, 0, f"file://{folder}/ranks", 0, "gloo")
        yield config


def load_model(model, **options):
    from vllm.model_executor.model_loader import get_model

    with model_context(model, **options) as config:
        return get_model(vllm_config=config)


def generate(llm, prompts, adapters=None, **sampling):
    from vllm import SamplingParams

    settings = SamplingParams(
        **{"temperature": 0, "ignore_eos": True, "detokenize": False} | sampling
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(requests, settings, lora_request=adapters, use_tqdm=False)


def as_tensor(logprobs):
    return torch.tensor([[row[token].logprob for token in range(len(row))] for row in logprobs])


def prefill_logprobs(llm, tokens):
    """The distribution that follows each of `tokens`."""
    (output,) = generate(llm, [[*tokens, 0]], max_tokens=1, prompt_logprobs=-1)
    return as_tensor(output.prompt_logprobs[1:])


def error(actual, expected):
    """The median over positions of the relative L2 error of centred logits."""
    actual, expected = (x - x.mean(-1, keepdim=True) for x in (actual, expected))
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def measure_errors(model, tokens, logits, **options):
    """Of a prefill against `logits`, and of decode steps against a prefill of the same tokens."""
    llm = start(model, **options)
    try:
        (output,) = generate(llm, [tokens[:9]], max_tokens=12, logprobs=-1)
        decoded = output.outputs[0]
        again = prefill_logprobs(llm, [*tokens[:9], *decoded.token_ids[:-1]])[8:]
        prefill = prefill_logprobs(llm, tokens)
        return error(prefill, logits), error(as_tensor(decoded.logprobs), again)
    finally:
        if llm.llm_engine.vllm_config.parallel_config.world_size > 1:
            llm.llm_engine.engine_core.shutdown()


def assert_agrees(model, reference, mode, lowbit=None, limit=None, **options):
    settings, limit = MODES[mode][0], limit or MODES[mode][1]
    settings = settings | options | {"lowbit": settings.get("lowbit", {}) | (lowbit or {})}
    tokens, logits = reference["input_ids"].tolist(), reference["logits"]
    prefill, decode = in_fork(measure_errors, model, tokens, logits, **settings)
    assert prefill < limit
    assert decode < limit


def shared_checkpoint(name):
    """What to serve, which is a file if there is one or else the folder, and its reference."""
    places = (root / name for root in (OWN_CHECKPOINTS, CHECKPOINTS, CASES))
    if (folder := next(filter(Path.is_dir, places), None)) is None:
        pytest.skip(f"the reference checkpoint {name} is not in ../shared")
    model = next(
        (file for file in folder.glob("model.*") if file.suffix in (".gguf", ".pt")), folder
    )
    return model, load_file(folder / "reference/expected.safetensors")


def assert_shared_agrees(name, mode, **options):
    assert_agrees(*shared_checkpoint(name), mode, **options)


def refusal(model, **options):
    """The message with which the engine refuses to start."""
    return in_fork(_refusal, model, **options)


def _refusal(model, **options):
    try:
        start(model, **options)
    except Exception as problem:
        return str(problem)
    return "The engine started."


def dummy_logprobs(folder):
    return prefill_logprobs(start(folder, load_format="dummy"), [5, 6, 7]).numpy()
