"""Makes the server copy its tokenizer while the engine loads, instead of before it starts.

vLLM keeps a pool with a copy for each thread, and a large vocabulary takes a second for each. This
can go when vLLM starts its engine first.
"""

from collections.abc import Callable, Iterator
from typing import Any

from vllm.renderers import base

from vllm_plugin_lowbit.serving.patching import patch

_owed: list[tuple[Any, int]] = []


@patch(base)
def maybe_make_thread_pool(stock: Callable, tokenizer: Any, copies: int = 1) -> Any:
    kind, result = type(tokenizer), stock(tokenizer, 0)
    if type(tokenizer) is not kind:  # It has become a pool.
        _owed.append((tokenizer, copies))
    return result


def make_copies() -> None:
    while _owed:
        _borrow(*_owed.pop())


def _borrow(pool: Any, copies: int) -> None:
    """A pool makes a copy whenever all are in use, so this uses that many at once."""

    def no_ids() -> Iterator[int]:
        if copies > 1:
            _borrow(pool, copies - 1)
        yield from ()

    pool.convert_ids_to_tokens(no_ids())
