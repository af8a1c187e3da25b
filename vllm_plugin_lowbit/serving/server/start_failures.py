"""Gives the cause when an engine cannot start, and makes `vllm serve` print little else.

vLLM logs a traceback in the engine's process, prints it again as that ends, and tells the first
process only that it failed. So a log filter leaves the cause in a file.
"""

import contextlib
import functools
import logging
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

from pydantic import ValidationError

from vllm_plugin_lowbit.text import printable

CAUSE_FILE = "LOWBIT_CAUSE_FILE"  # Set only for the processes of an engine that lowbit runs.
ENGINE_LOG = "vllm.v1.engine.core"
FAILURES = {
    ENGINE_LOG: "EngineCore failed to start.",
    "vllm.v1.executor.multiproc_executor": "WorkerProc failed to start.",
}


class EngineStartError(RuntimeError):
    """What stopped the engine, in another process."""


# Any other kind is a fault in the code, whose traceback is needed.
REFUSALS = (ValueError, NotImplementedError, OSError, EngineStartError)


def pass_on_causes() -> None:
    for name in FAILURES:
        logging.getLogger(name).addFilter(_leave_cause)


def expect_cause() -> None:
    """Call it before an engine's processes start."""
    os.environ[CAUSE_FILE] = str(Path(tempfile.gettempdir(), f"lowbit-{uuid.uuid4().hex}"))


def wait_for_engine_startup(stock: Callable, *args: Any, **kwargs: Any) -> None:
    try:
        stock(*args, **kwargs)
    except RuntimeError:
        with contextlib.suppress(KeyError, FileNotFoundError):
            file = Path(os.environ[CAUSE_FILE])
            cause = file.read_text()
            file.unlink()
            raise EngineStartError(cause) from None
        raise


@functools.cache
def print_refusals_briefly() -> None:
    usual = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        is_refusal = isinstance(error, REFUSALS)
        if not is_refusal or _wants_tracebacks():
            usual(kind, error, trace)
        if is_refusal:
            heading = "lowbit cannot serve this. VLLM_LOGGING_LEVEL=DEBUG adds the traceback."
            lines = filter(str.strip, cause_of(error).splitlines())
            print(heading, *map(printable, lines), sep="\n", file=sys.stderr)

    sys.excepthook = hook


def cause_of(error: BaseException) -> str:
    if isinstance(error, ValidationError):  # Its own text ends in the arguments and a link.
        text = "\n".join(
            ": ".join([*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")])
            for fault in error.errors()
        )
    else:
        text = str(error) if isinstance(error, REFUSALS) else f"{type(error).__name__}: {error}"
    return re.sub(r" Supported architectures: .*", "", text)  # Hundreds of them.


def _wants_tracebacks() -> bool:
    return logging.getLogger("vllm").isEnabledFor(logging.DEBUG)


def _leave_cause(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if record.msg != FAILURES[record.name] or error is None or CAUSE_FILE not in os.environ:
        return True
    try:
        with Path(os.environ[CAUSE_FILE]).open("x", errors="backslashreplace") as file:
            file.write(cause_of(error))
    except FileExistsError:  # The engine follows its workers, and one worker another.
        is_explained = record.name == ENGINE_LOG or isinstance(error, REFUSALS)
    except OSError:
        is_explained = False
    else:
        is_explained = isinstance(error, REFUSALS)
    if not is_explained or _wants_tracebacks():
        return True
    if record.name == ENGINE_LOG:
        sys.exit(1)  # vLLM would raise the error again, and Python would print it.
    return False
