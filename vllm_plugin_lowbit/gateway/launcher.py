"""The process that forks the servers. It has imported vLLM, and has no thread and no client.

Each start has a channel to the gateway, with lines of JSON: the server's process id, the bytes that
it needs (answered once there is room), any cause of its failure, and last its exit status.
"""

import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from vllm_plugin_lowbit.host import C_LIBRARY
from vllm_plugin_lowbit.serving.server.command import serve_privately
from vllm_plugin_lowbit.serving.server.start_failures import REFUSALS, cause_of
from vllm_plugin_lowbit.serving.setup.shared_memory import SharedMemory
from vllm_plugin_lowbit.tools.signals import ENDING

FORKS = multiprocessing.get_context("fork")
SET_PARENT_DEATH_SIGNAL = 1
SECONDS_TO_CLEAN_UP = 5


class Launcher:
    """When its maker ends, in any way, so do all servers."""

    def __init__(self, models: Sequence[Namespace], budget: int | None) -> None:
        """Without a budget, a server sizes itself as if it were alone."""
        self._models, self._budget = models, budget
        self._folder = Path(tempfile.mkdtemp(prefix="lowbit-"))  # Only its owner can enter.
        self._orders, self._inbox = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._servers: dict[BaseProcess, socket.socket] = {}
        self.process = FORKS.Process(target=self._take_orders, name="lowbit-launcher")
        self.process.start()
        self._inbox.close()

    def socket_of(self, index: int) -> str:
        return str(self._folder / str(index))

    def start(self, index: int) -> socket.socket:
        """Returns the channel."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._orders, [b"%d" % index], [theirs.fileno()])
        return ours

    def close(self) -> None:
        self._orders.close()
        self.process.join()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _take_orders(self) -> None:
        self._orders.close()
        os.setsid()  # Ctrl-C is for the first process alone.
        for number in ENDING:
            signal.signal(number, signal.SIG_IGN)
        while True:
            # A server's sentinel waits for its engine too, so its memory is free by then.
            ready = wait([self._inbox, *(server.sentinel for server in self._servers)])
            for server in [server for server in self._servers if server.sentinel in ready]:
                server.join()
                with self._servers.pop(server) as channel:
                    _tell(channel, "status", server.exitcode)
            if self._inbox in ready:
                index, descriptors, _, _ = socket.recv_fds(self._inbox, 20, 1)
                if not index:
                    return self._end_servers()
                channel = socket.socket(fileno=descriptors[0])
                server = FORKS.Process(target=self._serve, args=(int(index), channel))
                server.start()
                self._servers[server] = channel

    def _end_servers(self) -> None:
        for server in self._servers:
            server.kill()  # Its engine then removes their temporary files, and ends.
        for server in self._servers:
            if not wait([server.sentinel], SECONDS_TO_CLEAN_UP) and server.pid:
                os.killpg(server.pid, signal.SIGKILL)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _serve(self, index: int, channel: socket.socket) -> None:
        def wait_for_room(size: int) -> None:
            _tell(channel, "need", size)
            channel.recv(1)

        os.setpgrp()
        C_LIBRARY.prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        for number in ENDING:
            signal.signal(number, signal.SIG_DFL)
        for other in (self._inbox, *self._servers.values()):
            other.close()
        _tell(channel, "process", os.getpid())
        if self._budget is not None:
            has_company = len(self._models) > 1
            SharedMemory.of_this_server = SharedMemory(self._budget, has_company, wait_for_room)
        Path(self.socket_of(index)).unlink(missing_ok=True)
        try:
            serve_privately(self._models[index], self.socket_of(index))
        except KeyboardInterrupt:  # vLLM's way to stop a server that is still starting.
            sys.exit(1)
        except Exception as error:
            _tell(channel, "cause", cause_of(error))
            if isinstance(error, REFUSALS):
                sys.exit(1)
            raise


def _tell(channel: socket.socket, kind: str, value: Any) -> None:
    with contextlib.suppress(ConnectionError):  # The gateway has ended, and so will we.
        channel.sendall(json.dumps([kind, value]).encode() + b"\n")
