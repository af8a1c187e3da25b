"""Makes a server on a CPU fork its engine, which then need not import vLLM and hold it again.

vLLM's command always starts a fresh Python, for the sake of GPUs. This can go when it asks the
platform.
"""

import gc
import os
import socket
import threading
from collections.abc import Callable
from multiprocessing.util import register_after_fork
from typing import Any

from tqdm import TMonitor
from vllm.entrypoints.launchers import launcher
from vllm.v1.engine.utils import CoreEngineProcManager

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.serving.patches import tokenizer_copies
from vllm_plugin_lowbit.serving.patching import patch
from vllm_plugin_lowbit.serving.quick_start import MAY_CHOOSE_START, START_METHOD


@patch(CoreEngineProcManager)
def __init__(stock: Callable, self: CoreEngineProcManager, *args: Any, **kwargs: Any) -> None:
    for thread in threading.enumerate():
        if isinstance(thread, TMonitor):  # It outlasts its progress bar. The next starts another.
            thread.exit()
    # A lock that another thread holds now would stay locked in the fork.
    if MAY_CHOOSE_START and threading.active_count() == 1:
        os.environ[START_METHOD] = "fork"
    gc.collect()
    gc.freeze()  # A collection writes to every object, so the fork would copy their pages.
    host.release_freed_memory()
    stock(self, *args, **kwargs)
    tokenizer_copies.make_copies()


@patch(launcher)
def create_server_socket(stock: Callable, *args: Any, **kwargs: Any) -> socket.socket:
    return _not_inherited(stock(*args, **kwargs))


@patch(launcher)
def create_server_unix_socket(stock: Callable, *args: Any, **kwargs: Any) -> socket.socket:
    return _not_inherited(stock(*args, **kwargs))


def _not_inherited(listener: socket.socket) -> socket.socket:
    """Or it would still take connections once the server has closed it."""
    register_after_fork(listener, socket.socket.close)
    return listener
