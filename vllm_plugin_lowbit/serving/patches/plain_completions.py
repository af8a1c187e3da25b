"""Holds a plain completion to its grammar from the first token, though the model can reason.

With a parser of reasoning, vLLM waits for the reasoning to end, and a plain text has none.
A user who names the parser gets vLLM's way. This can go when only chats wait.
"""

from collections.abc import AsyncGenerator, Callable
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM

from vllm_plugin_lowbit.serving.patching import patch
from vllm_plugin_lowbit.serving.server.settling import CHOSE_REASONING


@patch(AsyncLLM, where=lambda self: CHOSE_REASONING in vars(self.model_config))
def generate(stock: Callable, self: AsyncLLM, prompt: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(prompt, AsyncGenerator):
        kwargs.setdefault("reasoning_ended", True)  # The routes for chats always say.
    return stock(self, prompt, *args, **kwargs)
