"""Stops a chat template that runs for too long.

vLLM gives up waiting, but leaves the thread to spin, and Python then cannot exit. `LLM.chat` and
the warm-up have no limit at all.
"""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from jinja2 import TemplateError
from vllm import envs
from vllm.config import ModelConfig

from vllm_plugin_lowbit.serving.ownership import is_ours

TEMPLATE_FILE = "<template>"  # What Jinja calls the code that it compiles from a string.

_stopping = threading.Event()


def render_in_time(stock: Callable, model_config: ModelConfig, *args: Any, **kwargs: Any) -> Any:
    if not is_ours(model_config):
        return stock(model_config, *args, **kwargs)
    # Half of vLLM's limit, so that a request that waits behind this one is still served.
    seconds = envs.VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT / 2
    with _templates_limited_to(seconds if seconds > 0 else math.inf):
        return stock(model_config, *args, **kwargs)


@contextlib.contextmanager
def rendering_stopped() -> Iterator[None]:
    _stopping.set()
    try:
        yield
    finally:
        _stopping.clear()


@contextlib.contextmanager
def _templates_limited_to(seconds: float) -> Iterator[None]:
    """A trace function is the one way to raise inside a loop that calls nothing."""
    deadline = time.monotonic() + seconds

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename != TEMPLATE_FILE:
            return None
        if _stopping.is_set():
            raise TemplateError("The chat template was stopped, because the server is ending.")
        if time.monotonic() > deadline:
            raise TemplateError(
                f"The chat template was stopped after {seconds:g} seconds. If it is at fault, give "
                "another with --chat-template. VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT sets the limit."
            )
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)
