"""Makes a server on a CPU fork its engine, which then need not import vLLM and hold it again."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import TMonitor
from vllm.config import ModelConfig
from vllm.renderers.hf import resolve_chat_template
from vllm.v1.engine.utils import CoreEngineProcManager

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.serving.server.quick_start import MAY_CHOOSE_START, START_METHOD

_unfilled_pools: list[tuple[Any, int]] = []  # Of tokenizers, with the copies that each should have.


def _run_in_subprocess(stock: Callable, fn: Callable[[], Any]) -> Any:
    """vLLM looks at a model's class in another Python, lest the class start CUDA in this one."""
    return fn()


def maybe_make_thread_pool(stock: Callable, tokenizer: Any, copies: int = 1) -> Any:
    """A copy of a large vocabulary takes a second, so they are made while the engine loads."""
    kind = type(tokenizer)
    result = stock(tokenizer, 0)
    if type(tokenizer) is not kind:  # It has become a pool.
        _unfilled_pools.append((tokenizer, copies))
    return result


def start_engines(stock: Callable, self: CoreEngineProcManager, *args: Any, **kwargs: Any) -> None:
    for thread in threading.enumerate():
        if isinstance(thread, TMonitor):  # It outlasts its progress bar. The next starts another.
            thread.exit()
    # A lock that another thread holds now would stay locked in the fork.
    if MAY_CHOOSE_START and threading.active_count() == 1:
        os.environ[START_METHOD] = "fork"
    host.settle_before_fork()
    stock(self, *args, **kwargs)
    # In a thread, since the engine loads nothing until this one has answered its greeting.
    model = kwargs["vllm_config"].model_config
    threading.Thread(target=_prepare_tokenizers, args=(model,), name="lowbit-tokenizers").start()


def _prepare_tokenizers(model: ModelConfig) -> None:
    while _unfilled_pools:
        pool, copies = _unfilled_pools.pop()
        _fill(pool, copies)
        with contextlib.suppress(Exception):  # The first chat asks again, and says what is wrong.
            # vLLM remembers this. To find it out, it loads the tokenizer once more.
            resolve_chat_template(pool, None, None, model_config=model)


def _fill(pool: Any, copies: int) -> None:
    """A pool makes a copy whenever all are in use, so this uses that many at once."""

    def no_ids() -> Iterator[int]:
        if copies > 1:
            _fill(pool, copies - 1)
        yield from ()

    pool.convert_ids_to_tokens(no_ids())
