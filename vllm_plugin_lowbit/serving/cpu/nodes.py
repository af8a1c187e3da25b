"""Ends the nodes of one server together. vLLM's would each wait for the others without end."""

import multiprocessing
import os
import signal
import threading
from datetime import timedelta
from typing import Any, NoReturn

import torch
from vllm.config import ParallelConfig

from vllm_plugin_lowbit.serving.log_lines import logger

SECONDS_BETWEEN_BEATS, SECONDS_OF_SILENCE, SECONDS_TO_TAKE_LEAVE = 0.5, 120, 3


class Heartbeat:
    """Every worker has one. Each beat tells all of them which nodes are ending."""

    def __init__(self, parallel: ParallelConfig) -> None:
        self._node, self._nodes = parallel.node_rank, parallel.nnodes
        silence = timedelta(seconds=SECONDS_OF_SILENCE)
        self._group: Any = torch.distributed.new_group(backend="gloo", timeout=silence)
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="lowbit-heartbeat", daemon=True)
        self._thread.start()

    def take_leave(self) -> None:
        self._is_ending.set()
        self._thread.join(SECONDS_TO_TAKE_LEAVE)

    def _beat(self) -> None:
        ending, parent = torch.zeros(self._nodes), multiprocessing.parent_process()
        while not ending.any():
            if parent and not parent.is_alive():
                self._fail("its first process has died")
            ending[self._node] = self._is_ending.wait(SECONDS_BETWEEN_BEATS)
            try:
                torch.distributed.all_reduce(ending, group=self._group)
            except RuntimeError as error:
                if self._is_ending.is_set():
                    return
                self._fail(f"it has lost another node ({error})")
        if ending[self._node]:
            return
        if not ending[0]:
            self._fail(f"node {int(ending.argmax())} has stopped")
        logger.info("lowbit: node %d stops, because node 0 has.", self._node)
        if parent and parent.pid:
            os.kill(parent.pid, signal.SIGTERM)

    def _fail(self, reason: str) -> NoReturn:
        logger.error("lowbit: node %d ends, because %s.", self._node, reason)
        os._exit(1)  # The worker's main thread may be waiting for that node.
