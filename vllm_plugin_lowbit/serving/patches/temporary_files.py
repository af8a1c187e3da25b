"""Marks the sockets and rendezvous files of one server, so that any of its processes can find them.

vLLM names each by a random UUID and leaves it in TMPDIR. Here they all share their first digits. A
folder would do too, but a socket's whole path must fit in 107 bytes. This can go when vLLM removes
its files.
"""

import functools
import os
import shutil
import tempfile
import uuid
from multiprocessing.util import Finalize
from pathlib import Path

from vllm import envs
from vllm.utils import network_utils

MARK = "LOWBIT_FILE_MARK"  # In the environment, which workers inherit.
MARK_LENGTH = 8


def own_temporary_files() -> None:
    """For the process that starts an engine. It removes the files when it exits."""
    os.environ[MARK] = _mark_of(os.getpid())
    mark_temporary_files()


def mark_temporary_files() -> None:
    if mark := os.environ.get(MARK):
        network_utils.uuid4 = lambda: uuid.UUID(mark + uuid.uuid4().hex[MARK_LENGTH:])


def remove_temporary_files(mark: str, *folders: str) -> None:
    sockets = Path(envs.VLLM_RPC_BASE_PATH).glob(f"{mark}-????-????-????-????????????")
    for file in (*sockets, *Path(tempfile.gettempdir()).glob(f"vllm_dist_{mark}*")):
        file.unlink(missing_ok=True)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _mark_of(process_id: int) -> str:
    mark = uuid.uuid4().hex[:MARK_LENGTH]
    # Unlike atexit, this also runs in a child of multiprocessing, and after its own children end.
    Finalize(None, remove_temporary_files, (mark,), exitpriority=-1)
    return mark
