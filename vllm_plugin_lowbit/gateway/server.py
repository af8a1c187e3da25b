"""One life of a model's server, as the gateway sees it."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from vllm_plugin_lowbit.gateway.launcher import Launcher

POLL_SECONDS, SECONDS_TO_STOP = 0.01, 20
LONGEST_LINE = 1 << 24


def reason_in(facts: Mapping[str, Any]) -> str:
    """Why a server has ended, from all that its channel has said."""
    if (status := facts.get("status", 0)) < 0:
        return f"Its server got the signal {signal.strsignal(-status)!r}."
    return facts.get("cause", "Its engine has ended. The log says why.")


class Server:
    def __init__(self, launcher: Launcher, index: int) -> None:
        self._launcher, self._index = launcher, index
        self._process: int | None = None  # Its id, while it lives.
        self.was_stopped = False

    async def run(
        self, make_room: Callable[[int], Awaitable[None]], on_ready: Callable[[], None]
    ) -> str:
        """Returns why it has ended, once all of its processes have."""
        channel = self._launcher.start(self._index)
        reader, writer = await asyncio.open_unix_connection(sock=channel, limit=LONGEST_LINE)

        async def grant(size: int) -> None:
            await make_room(size)
            writer.write(b"\n")

        facts, tasks = {}, [asyncio.create_task(self._await_listening(on_ready))]
        try:
            async for line in reader:
                kind, facts[kind] = json.loads(line)
                if kind == "need":
                    tasks.append(asyncio.create_task(grant(facts[kind])))
                elif kind == "process":
                    self._process = facts[kind]
                    if self.was_stopped:
                        self._signal(signal.SIGTERM)
        except ConnectionError:
            pass  # It has ended without reading our answer.
        finally:
            self._process = None
            writer.close()
            for task in tasks:
                task.cancel()
        return reason_in(facts)

    def stop(self) -> None:
        if not self.was_stopped:
            self.was_stopped = True
            self._signal(signal.SIGTERM)
            asyncio.get_running_loop().call_later(SECONDS_TO_STOP, self._signal, signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if number == signal.SIGKILL else os.kill)(self._process, number)

    async def _await_listening(self, on_ready: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with contextlib.suppress(OSError):
                path = self._launcher.socket_of(self._index)
                _, writer = await asyncio.open_unix_connection(path)
                writer.close()
                return on_ready()
