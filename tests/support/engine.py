"""Runs the real engine, each time in a fresh fork of a process that has vLLM imported."""

import contextlib
import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch

EXACT = {"dtype": "float32", "lowbit": {"activations": "float"}}
MODES = {"exact": (EXACT, 0.005), "default": ({}, 0.04)}  # With limits on the median.
WORST = 1e-4  # The limit on every position, in exact mode.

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


def errors_by_position(actual, expected):
    """The relative L2 error of each position's centred logits."""
    actual, expected = (
        x - x.mean(-1, keepdim=True) for x in map(torch.as_tensor, (actual, expected))
    )
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def error(actual, expected):
    """At the median position."""
    return float(errors_by_position(actual, expected).median())


def assert_close(actual, expected, mode="exact", limit=None, worst=WORST):
    """`limit` replaces the mode's limit on the median."""
    errors = errors_by_position(actual, expected)
    assert errors.median() < (limit or MODES[mode][1]), errors
    if mode == "exact":  # A fault at a window's or a block's edge touches few positions.
        assert errors.max() < worst, errors


def prefill_and_decode(model, tokens, **options):
    """The logprobs of a prefill, of decode steps, and of a prefill of what those steps chose."""
    llm = start(model, **options)
    try:
        (output,) = generate(llm, [tokens[:9]], max_tokens=12, logprobs=-1)
        decoded = output.outputs[0]
        again = prefill_logprobs(llm, [*tokens[:9], *decoded.token_ids[:-1]])[8:]
        runs = prefill_logprobs(llm, tokens), as_tensor(decoded.logprobs), again
        return [each.numpy() for each in runs]
    finally:
        if llm.llm_engine.vllm_config.parallel_config.world_size > 1:
            llm.llm_engine.engine_core.shutdown()


def assert_agrees(model, reference, mode, lowbit=None, limit=None, worst=WORST, **options):
    """A prefill must give the reference's logits, and decode steps those of a prefill."""
    settings = MODES[mode][0]
    settings = settings | options | {"lowbit": settings.get("lowbit", {}) | (lowbit or {})}
    tokens = reference["input_ids"].tolist()
    prefill, decoded, again = in_fork(prefill_and_decode, model, tokens, **settings)
    assert_close(prefill, reference["logits"], mode, limit, worst)
    assert_close(decoded, again, mode, limit, worst)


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
