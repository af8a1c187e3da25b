"""Drops vLLM's warning, once a tensor, that a parameter's dtype is not the stored one.

A placeholder takes any dtype. This can go when a parameter can say so.
"""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def without_dtype_warnings() -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Attempted to load weight %s with dtype")

    log = logging.getLogger("vllm.model_executor.models.utils")
    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)
