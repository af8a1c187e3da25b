"""Leaves room for the answer when a request asks to have its prompt shortened to fit.

vLLM leaves one token, and cuts a chat in the middle of a message, from its system prompt on.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.config import ModelConfig
from vllm.renderers import TokenizeParams
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.renderers.online_renderer import OnlineRenderer

from vllm_plugin_lowbit.serving.ownership import is_ours

TO_FIT = -1
ANSWER_TOKENS = 1024  # For a request that sets no limit, or a quarter of a short context.
KEPT_ROLES = ("system", "developer")


def build_tok_params(stock: Callable, self: Any, model_config: ModelConfig) -> TokenizeParams:
    params, context = stock(self, model_config), model_config.max_model_len
    if params.truncate_prompt_tokens != TO_FIT or not is_ours(model_config):
        return params
    answer = params.max_output_tokens
    answer = min(ANSWER_TOKENS, context // 4) if answer is None else min(answer, context // 2)
    return replace(params, truncate_prompt_tokens=context - answer)


async def with_turns_that_fit(
    stock: Callable, self: OnlineRenderer, request: Any, messages: list, *args: Any, **kwargs: Any
) -> Any:
    asks = getattr(request, "truncate_prompt_tokens", None) == TO_FIT
    if not (asks or getattr(request, "truncation", None) == "auto"):
        return await stock(self, request, messages, *args, **kwargs)
    if getattr(request, "truncation_side", None) == "right":
        return await stock(self, request, messages, *args, **kwargs)
    room = request.build_tok_params(self.model_config).truncate_prompt_tokens
    roles = [message.get("role") if isinstance(message, dict) else None for message in messages]
    turns = [0, *[place for place, role in enumerate(roles) if role == "user"][1:]]

    def from_turn(turn: int) -> list:
        start = turns[turn]
        kept = [messages[place] for place in range(start) if roles[place] in KEPT_ROLES]
        return kept + messages[start:]

    low, high, turn = 0, len(turns) - 1, 0  # Most chats fit whole, so that is tried first.
    trial = kwargs | {"parser": None, "skip_mm_cache": True}  # A parser would change the request.
    while low < high:
        _, (prompt,) = await stock(self, request, from_turn(turn), *args, **trial)
        if extract_prompt_len(self.model_config, prompt) >= room:
            low = turn + 1
        else:
            high = turn
        turn = (low + high) // 2
    return await stock(self, request, from_turn(low), *args, **kwargs)
