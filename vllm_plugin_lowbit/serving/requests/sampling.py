"""The limits of vLLM's model runners, which raise in the engine, or sample token 0, past them."""

import importlib
import math
from collections.abc import Collection

import numpy as np
from vllm import envs
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams

from vllm_plugin_lowbit.checkpoint.model_config import SUPPRESSED

CPU_TABLES = "vllm.v1.worker.cpu.logits_processors"
GPU_TABLES = "vllm.v1.worker.gpu.sample.logit_bias"
INT32, INT64, FLOAT32 = np.iinfo(np.int32), np.iinfo(np.int64), np.finfo(np.float32)
# The sampler adds a bias, scales by the penalty and divides by a temperature of 0.01 or more.
# With bias and penalty both this large, the logit still fits in float32.
LARGEST_FACTOR = 1e16


def check_sampling(params: SamplingParams, prompt_length: int, model: ModelConfig) -> None:
    """`params` must be complete, with the model's end tokens and the tokens of its bad words."""
    _check_counts(params)
    _check_integers(params, prompt_length)
    _check_floats(params)
    _check_a_token_is_left(params, model)


def _check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise VLLMValidationError(
            f"{field} must be from {low} to {high}, but is {value}.", parameter=field
        )


def _check_counts(params: SamplingParams) -> None:
    tables = importlib.import_module(CPU_TABLES if current_platform.is_cpu() else GPU_TABLES)

    def check(field: str, entries: Collection[int] | None, limit: int, note: str = "") -> None:
        if entries and len(entries) > limit:
            raise VLLMValidationError(
                f"{field} has {len(entries)} entries{note}, but at most {limit} fit.",
                parameter=field,
            )

    check("allowed_token_ids", params.allowed_token_ids, tables.MAX_NUM_ALLOWED_TOKEN_IDS)
    check("logit_bias", params.logit_bias, tables.MAX_NUM_LOGIT_BIAS_TOKENS)
    with_own = " with the model's own end tokens"
    check("stop_token_ids", params.stop_token_ids, envs.VLLM_MAX_STOP_TOKEN_IDS, with_own)
    if params.min_tokens:  # Only then does the runner hold them.
        check("stop_token_ids", params.all_stop_token_ids, tables.MAX_NUM_STOP_TOKEN_IDS, with_own)


def _check_integers(params: SamplingParams, prompt_length: int) -> None:
    if params.seed is not None:  # Each of n answers takes the next seed.
        _check_range("seed", params.seed, INT64.min, INT64.max - (params.n - 1))
    if params.max_tokens is not None:
        _check_range("max_tokens", params.max_tokens, 1, INT32.max - prompt_length)


def _check_floats(params: SamplingParams) -> None:
    penalty = params.repetition_penalty
    _check_range("repetition_penalty", penalty, 1 / LARGEST_FACTOR, LARGEST_FACTOR)
    for field in ("top_p", "min_p", "presence_penalty", "frequency_penalty"):
        if 0 < abs(value := getattr(params, field)) < float(FLOAT32.smallest_normal):
            raise VLLMValidationError(
                f"{field} is {value}, which is too close to zero for the sampler's float32.",
                parameter=field,
            )
    for bias in (params.logit_bias or {}).values():
        if bias != -math.inf:  # That bans a token.
            _check_range("logit_bias", bias, float(FLOAT32.min), LARGEST_FACTOR)


def _check_a_token_is_left(params: SamplingParams, model: ModelConfig) -> None:
    """At the start of the answer, and after each unfinished bad word that it may write."""
    vocabulary, suppressed = model.get_vocab_size(), getattr(model.hf_config, SUPPRESSED, None)
    allowed = set(params.allowed_token_ids) if params.allowed_token_ids else range(vocabulary)
    banned = {token for token, bias in (params.logit_bias or {}).items() if bias < -LARGEST_FACTOR}
    last_tokens: dict[tuple[int, ...], set[int]] = {(): set()}
    for *start, last in params.bad_words_token_ids or ():
        last_tokens.setdefault(tuple(start), set()).add(last)

    for written in last_tokens:
        is_too_long = len(written) >= (params.max_tokens or math.inf)
        if is_too_long or not all(token in allowed for token in written):
            continue
        endings = (written[first:] for first in range(len(written) + 1))
        excluded = {
            "logit_bias": banned,
            "bad_words": {token for ending in endings for token in last_tokens.get(ending, ())},
            "min_tokens": params.all_stop_token_ids if len(written) < params.min_tokens else set(),
            "the model's suppress_tokens": set(suppressed or ()),
        }
        closed = set().union(*excluded.values())
        if all(token in closed for token in allowed):
            fields = ["allowed_token_ids"] if params.allowed_token_ids else []
            fields += [field for field, tokens in excluded.items() if tokens.intersection(allowed)]
            where = f"after the tokens {list(written)}" if written else "at the start of the answer"
            raise VLLMValidationError(
                f"No token is possible {where} under {' and '.join(fields)}. Allow more tokens.",
                parameter=fields[0],
            )
