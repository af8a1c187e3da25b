"""The fields that llama-server adds to a request. vLLM itself would ignore them."""

import json
from collections.abc import Callable, Collection
from typing import Any

from vllm.exceptions import VLLMValidationError

Body = dict[str, Any]

LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
RANDOM_SEED = 2**32 - 1  # Its -1, as it reports that and clients then send it back.
BANNED = -100  # The lowest bias that vLLM's server takes.
USUAL_SAMPLERS = [
    *("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
]
RENAMED = {
    "repeat_penalty": "repetition_penalty",
    "n_cmpl": "n",
    "reasoning_budget_tokens": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
}


def _at_most(limit: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, int | float) and value <= limit


def _at_least(limit: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, int | float) and value >= limit


def _is_empty(value: Any) -> bool:
    return not value


# What vLLM has no match for, with a test of the values that turn it off. Clients often send those.
UNMATCHED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), _at_least(1)),
    **dict.fromkeys(("dynatemp_range", "top_n_sigma", "xtc_probability"), _at_most(0)),
    **dict.fromkeys(("n_indent", "t_max_predict_ms"), _at_most(0)),
    **dict.fromkeys(("dry_multiplier", "mirostat", "lora", "post_sampling_probs"), _is_empty),
    **dict.fromkeys(("grammar_lazy", "reasoning_control", "reasoning_budget_message"), _is_empty),
    "response_fields": _is_empty,
    "adaptive_target": _at_most(-1e-9),
    "min_keep": _at_most(1),
    "reasoning_format": lambda value: value in ("auto", "deepseek"),
    "samplers": lambda value: value == USUAL_SAMPLERS,
}


def translated(given: Body, known: Collection[str], context: int) -> Body:
    """`known` are the fields of the route's request. Whatever else is wrong is left to vLLM."""
    body = dict(given)

    def put(field: str, value: Any, source: str) -> None:
        if field not in known:
            raise _refusal(source, "has no match on this route. Use /v1/chat/completions")
        body[field] = value

    for field, is_off in UNMATCHED.items():
        if (value := body.pop(field, None)) is not None and not is_off(value):
            raise _refusal(field, "asks for something that only llama-server does. Leave it out")
    for source, field in RENAMED.items():
        if (value := body.pop(source, None)) not in (None, -1):
            put(field, value, source)
    if body.get("seed") in (-1, RANDOM_SEED):
        del body["seed"]
    _limit_the_answer(body, known)
    _apply_penalty_window(body, context)
    if constraint := _constraint(body):
        put("structured_outputs", constraint[1], constraint[0])
    if count := body.pop("n_probs", None):
        put("top_logprobs" if "top_logprobs" in known else "logprobs", count, "n_probs")
        if "top_logprobs" in known:
            put("logprobs", True, "n_probs")
    if "truncation" not in known and body.pop("truncation", None) == "auto":
        put("truncate_prompt_tokens", -1, "truncation")
    if (biases := _biases(body.get("logit_bias"))) is not None and "logit_bias" in known:
        body["logit_bias"] = biases
    return body


def _limit_the_answer(body: Body, known: Collection[str]) -> None:
    """For llama-server, a negative limit is none."""
    if (limit := body.pop("n_predict", None)) is not None:
        body |= dict.fromkeys(body.keys() & LIMITS)
        body[next(field for field in LIMITS if field in known)] = limit
    body |= {field: None for field in LIMITS if body.get(field) in (-1, -2)}


def _apply_penalty_window(body: Body, context: int) -> None:
    window = body.pop("repeat_last_n", None)
    neutral = dict(zip(PENALTIES, (1, 0, 0), strict=True))
    is_penalized = any(body.get(field) not in (None, off) for field, off in neutral.items())
    if window == 0:
        body |= neutral
    elif is_penalized and window not in (None, -1) and not _at_least(context)(window):
        raise _refusal("repeat_last_n", "must be -1 or 0, since a penalty here has no window")


def _constraint(body: Body) -> tuple[str, Body] | None:
    """The field that constrains the answer, and what vLLM would call its value."""
    found = {}
    if grammar := body.pop("grammar", None):
        found["grammar"] = {"grammar": grammar}
    if (schema := body.pop("json_schema", None)) is not None:
        found["json_schema"] = {"json": json.dumps(schema)}
    wanted = body.get("response_format")
    if isinstance(wanted, dict) and wanted.get("schema") and "json_schema" not in wanted:
        found["response_format"] = {"json": json.dumps(body.pop("response_format")["schema"])}
    elif wanted and wanted != {"type": "text"} and found:
        found["response_format"] = {}
    if found and body.get("structured_outputs"):
        found["structured_outputs"] = {}
    first, *others = [*found] or [""]
    if others:
        raise _refusal(first, f"cannot be used together with {others[0]}")
    return (first, found[first]) if found else None


def _biases(given: Any) -> Body | None:
    """llama-server also takes a list of pairs, and `false` for a token that may never come."""
    is_pairs = isinstance(given, list) and all(isinstance(e, list) and len(e) == 2 for e in given)
    if not (is_pairs or isinstance(given, dict)):
        return None
    pairs = given if is_pairs else given.items()
    return {str(token): BANNED if bias is False else bias for token, bias in pairs}


def _refusal(field: str, problem: str) -> VLLMValidationError:
    return VLLMValidationError(f"{field} {problem}.", parameter=field)
