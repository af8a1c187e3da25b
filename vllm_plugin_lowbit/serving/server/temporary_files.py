"""Marks the sockets and rendezvous files of one server, so that any of its processes can find them.

vLLM names each by a random UUID and leaves it in TMPDIR. Here they all share their first digits. A
folder would do too, but a socket's whole path must fit in 107 bytes.
"""

import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from multiprocessing.util import Finalize
from pathlib import Path

from vllm import envs

# In the environment, which the engine and its workers inherit.
MARK, METRICS_FOLDER = "LOWBIT_FILE_MARK", "LOWBIT_METRICS_FOLDER"
MARK_LENGTH = 8


def own_temporary_files() -> None:
    """For the process that starts an engine. It removes the files when it exits."""
    from vllm.v1.metrics import prometheus

    os.environ[MARK] = _mark_of(os.getpid())
    if metrics := prometheus._prometheus_multiproc_dir:  # Made for several API servers.
        os.environ[METRICS_FOLDER] = metrics.name


def uuid4(stock: Callable[[], uuid.UUID]) -> uuid.UUID:
    mark = os.environ.get(MARK, "")
    return uuid.UUID(mark + stock().hex[len(mark) :])


def remove_temporary_files() -> None:
    """For an engine whose parent was killed."""
    _remove_marked(os.environ[MARK])
    if METRICS_FOLDER in os.environ:
        shutil.rmtree(os.environ[METRICS_FOLDER], ignore_errors=True)


def _remove_marked(mark: str) -> None:
    sockets = Path(envs.VLLM_RPC_BASE_PATH).glob(f"{mark}-????-????-????-????????????")
    for file in (*sockets, *Path(tempfile.gettempdir()).glob(f"vllm_dist_{mark}*")):
        file.unlink(missing_ok=True)


@functools.cache
def _mark_of(process_id: int) -> str:
    mark = uuid.uuid4().hex[:MARK_LENGTH]
    # Unlike atexit, this also runs in a child of multiprocessing, and after its own children end.
    Finalize(None, _remove_marked, (mark,), exitpriority=-1)
    return mark
