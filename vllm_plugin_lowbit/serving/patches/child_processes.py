"""Ends the engine when its parent is killed, or when a thread that it cannot do without dies.

vLLM's engine watches neither, so it lives on and serves nobody. Plugins load too late in it: an
engine whose parent is gone first waits minutes for a handshake. So the process starts in a function
of ours. This can go when vLLM watches both.
"""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from vllm.logger import init_logger
from vllm.v1.engine.coordinator import DPCoordinatorProc
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.metrics import prometheus

from vllm_plugin_lowbit.serving.ownership import is_ours
from vllm_plugin_lowbit.serving.patches import temporary_files
from vllm_plugin_lowbit.serving.patching import install

logger = init_logger("vllm.lowbit")

_run_engine, _run_coordinator = EngineCoreProc.run_engine_core, DPCoordinatorProc.run_coordinator


def tie_children_to_this_process() -> None:
    metrics = prometheus._prometheus_multiproc_dir  # Made for several API servers.
    folders = [] if metrics is None else [metrics.name]
    run = functools.partial(run_engine, folders)
    EngineCoreProc.run_engine_core = staticmethod(run)
    DPCoordinatorProc.run_coordinator = staticmethod(run_coordinator)  # type: ignore[method-assign]


def run_engine(folders: list[str], *args: Any, **kwargs: Any) -> None:
    if is_ours(kwargs["vllm_config"].model_config):
        signal.set_wakeup_fd(-1)  # After a fork, the server would take our signals for its own.
        mark = os.environ[temporary_files.MARK]
        end_with_parent(lambda: temporary_files.remove_temporary_files(mark, *folders))
        for name in ("process_input_sockets", "process_output_sockets"):
            setattr(EngineCoreProc, name, _vital(getattr(EngineCoreProc, name)))
        install("grammar_dead_end")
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


def _vital(loop: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(loop)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            loop(*args, **kwargs)
        except Exception:
            logger.exception("lowbit: the engine ends, because %s failed.", loop.__name__)
            _end_now()

    return run


def _end_now(clean_up: Callable[[], None] = lambda: None) -> NoReturn:
    """An orderly shutdown would wait for the main thread, which may be in a long step."""
    try:
        for worker in multiprocessing.active_children():
            worker.kill()
        clean_up()
    finally:
        os._exit(1)
