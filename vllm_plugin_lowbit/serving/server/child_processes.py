"""Ends the engine when its parent is killed, or when a thread that it cannot do without dies.

vLLM's engine would live on and serve nobody. Plugins load too late in it: an engine whose parent is
gone first waits minutes for a handshake. So the process starts in a function of ours.
"""

import atexit
import logging
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from vllm.v1.engine.coordinator import DPCoordinatorProc
from vllm.v1.engine.core import EngineCoreProc

from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.ownership import is_ours
from vllm_plugin_lowbit.serving.server.temporary_files import remove_temporary_files

SECONDS_FOR_WORKERS = 10

_run_engine, _run_coordinator = EngineCoreProc.run_engine_core, DPCoordinatorProc.run_coordinator


def run_engine_core(*args: Any, **kwargs: Any) -> None:
    if is_ours(kwargs["vllm_config"].model_config):
        signal.set_wakeup_fd(-1)  # After a fork, the server would take our signals for its own.
        end_with_parent(remove_temporary_files)
        threading.excepthook = _end_if_vital
    _run_engine(*args, **kwargs)


def run_coordinator(*args: Any, **kwargs: Any) -> None:
    end_with_parent()
    _run_coordinator(*args, **kwargs)


def end_with_parent(clean_up: Callable[[], None] = lambda: None) -> None:
    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None:
            parent.join()
            _end_now(clean_up)

    threading.Thread(target=watch, name="lowbit-parent-watch", daemon=True).start()


def end_as_a_further_node() -> None:
    """vLLM would have to kill its workers, and would exit with 0 after one had died."""

    def fail_with_worker(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("Worker proc %s died unexpectedly"):
            raise SystemExit("lowbit: this node ends with its worker. The cause is logged above.")
        return True

    def stop_workers() -> None:
        for worker in multiprocessing.active_children():
            worker.terminate()
        for worker in multiprocessing.active_children():
            worker.join(SECONDS_FOR_WORKERS)

    logging.getLogger("vllm.v1.executor.multiproc_executor").addFilter(fail_with_worker)
    atexit.register(stop_workers)


def _end_if_vital(failure: threading.ExceptHookArgs) -> None:
    """The threads that run the engine's own code receive its requests and send its answers."""
    error = failure.exc_value
    for frame, _ in traceback.walk_tb(failure.exc_traceback):
        if (
            isinstance(error, Exception)
            and frame.f_globals["__name__"] == EngineCoreProc.__module__
        ):
            loop = frame.f_code.co_name
            logger.error("lowbit: the engine ends, because %s failed.", loop, exc_info=error)
            _end_now()
    threading.__excepthook__(failure)


def _end_now(clean_up: Callable[[], None] = lambda: None) -> NoReturn:
    """An orderly shutdown would wait for the main thread, which may be in a long step."""
    try:
        for worker in multiprocessing.active_children():
            worker.kill()
        clean_up()
    finally:
        os._exit(1)
