"""Starts a model at its first request, and stops idle ones to make room."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from vllm_plugin_lowbit.gateway.entry import Entry
from vllm_plugin_lowbit.gateway.server import Server
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.text import printable

FIRST_PAUSE, LONGEST_PAUSE = 2, 60  # Seconds, before a start that has failed is tried again.

State = Literal["stopped", "starting", "running", "stopping", "failed"]


class UnavailableError(Exception):
    pass


@dataclass(eq=False)
class Model:
    entry: Entry
    socket: str
    new_server: Callable[[], Server]
    state: State = "stopped"
    server: Server | None = None
    claim: int = 0  # The bytes of the budget that it holds.
    requests: int = 0  # Those that it answers, or will once it has started.
    last_used: float = 0
    idle_timer: asyncio.TimerHandle | None = None
    starts: int = 0
    cause: str = ""  # Of its last end.
    pause: float = 0
    next_try: float = 0

    @property
    def name(self) -> str:
        return self.entry.names[0]

    @property
    def is_busy(self) -> bool:
        return self.state == "starting" or (self.state == "running" and self.requests > 0)


class Pool:
    def __init__(
        self,
        models: Sequence[Model],
        budget: int,
        free_bytes: Callable[[], int],
        idle_seconds: float | None,
    ) -> None:
        self.models, self._budget, self._free_bytes = models, budget, free_bytes
        self._idle_seconds = idle_seconds
        self._leaving: set[Model] = set()  # They take no new request, or they might never be idle.
        self._turn_for_room, self._changed = asyncio.Lock(), asyncio.Event()
        self._lives: set[asyncio.Task] = set()

    @contextlib.asynccontextmanager
    async def using(self, model: Model) -> AsyncIterator[None]:
        """It runs when this is entered, and is not stopped before this is left."""
        while model in self._leaving or model.state == "stopping":
            await self._changed.wait()
        model.requests += 1
        try:
            if model.state in ("stopped", "failed") and time.monotonic() >= model.next_try:
                self._start(model)
            while model.state == "starting":
                await self._changed.wait()
            if model.state != "running":
                raise UnavailableError(f"The model {model.name} cannot be served. {model.cause}")
            yield
        finally:
            model.requests -= 1
            self._note_use(model)

    def stop(self, model: Model) -> None:
        if model.server:
            model.state = "stopping"
            model.server.stop()
            self._notify()

    async def close(self) -> None:
        for model in self.models:
            self.stop(model)
        await asyncio.gather(*self._lives)

    def _start(self, model: Model) -> None:
        model.state, model.server = "starting", model.new_server()
        model.starts += 1
        life = asyncio.create_task(self._live(model, model.server))
        self._lives.add(life)
        life.add_done_callback(self._lives.discard)

    async def _live(self, model: Model, server: Server) -> None:
        try:
            cause = await server.run(partial(self._make_room, model), partial(self._ready, model))
        except OSError as error:
            cause = f"Its server could not be started: {error}"
        if model.state == "starting":
            model.pause = min(2 * model.pause or FIRST_PAUSE, LONGEST_PAUSE)
            model.next_try = time.monotonic() + model.pause
        model.state = "stopped" if server.was_stopped else "failed"
        model.server, model.claim, model.cause = None, 0, cause
        if server.was_stopped:
            logger.info("lowbit: %s has stopped.", printable(model.name))
        else:
            logger.error("lowbit: %s has failed. %s", printable(model.name), printable(cause))
        self._notify()

    def _ready(self, model: Model) -> None:
        if model.state == "starting":
            model.state, model.pause = "running", 0
            self._note_use(model)

    def _note_use(self, model: Model) -> None:
        model.last_used = time.monotonic()
        if model.idle_timer:
            model.idle_timer.cancel()
        if self._idle_seconds is not None and model.state == "running":
            loop = asyncio.get_running_loop()
            model.idle_timer = loop.call_later(self._idle_seconds, self._stop_if_idle, model)
        self._notify()

    def _stop_if_idle(self, model: Model) -> None:
        if not model.is_busy:
            self.stop(model)

    async def _make_room(self, model: Model, size: int) -> None:
        async with self._turn_for_room:
            try:
                while chosen := self._in_the_way(size):
                    busy = [other for other in chosen if other.is_busy]
                    self._leaving.update(busy)
                    for other in () if busy else chosen:
                        if other.state == "running":
                            self.stop(other)
                    await self._changed.wait()
                model.claim = size
            finally:
                self._leaving.clear()
                self._notify()

    def _in_the_way(self, size: int) -> list[Model]:
        """Idle ones before busy ones, the least recently used first, and none needlessly."""
        holders = [model for model in self.models if model.claim]
        holders.sort(key=lambda model: (model.state != "stopping", model.is_busy, model.last_used))
        held = sum(model.claim for model in holders)
        # Other programs may have taken what was free when the budget was set.
        spare = held - (size - min(self._budget - held, self._free_bytes()))
        chosen = []
        for model in reversed(holders):
            if model.claim <= spare:
                spare -= model.claim
            else:
                chosen.append(model)
        return chosen

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
