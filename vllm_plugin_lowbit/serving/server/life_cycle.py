"""Starts a server, lets its answers finish when it is told to stop, and ends it with its engine.

vLLM stops the engine first, so a request that is on its way there is lost. It can stop handing out
the engine's outputs before open requests have heard of the end, waits for clients without a limit,
and exits with 0 after a crash.
"""

import asyncio
import contextlib
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from vllm.entrypoints.launchers.launcher import NoSignalServer
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.ownership import runs_ours
from vllm_plugin_lowbit.serving.requests.template_deadline import rendering_stopped
from vllm_plugin_lowbit.serving.server.access import check_key_is_needed
from vllm_plugin_lowbit.serving.server.summary import announce

SECONDS_FOR_CLIENTS = 3  # To send the last of a request, or to read the last of an answer.
SECONDS_FOR_ENGINE = 10  # To end its last step and exit, before it is killed.
POLL_SECONDS = 0.1


async def serve_http(
    stock: Callable, app: FastAPI, sock: socket.socket, *args: Any, **kwargs: Any
) -> Awaitable[None]:
    engine: AsyncLLM = app.state.engine_client
    if not runs_ours(engine):
        return await stock(app, sock, *args, **kwargs)
    await check_key_is_needed(app)
    kwargs.setdefault("timeout_graceful_shutdown", SECONDS_FOR_CLIENTS)
    # With a socket, the port only tells vLLM whose process to report as it ends. It would crash on
    # a sibling that is ending too.
    kwargs["port"] = 0
    loop = asyncio.get_running_loop()
    stop_engine, was_signalled = engine.shutdown, threading.Event()

    # While it serves, only a signal makes vLLM call this. Ctrl-C may reach the engine first.
    def stop_on_signal(timeout: float | None = None) -> None:
        was_signalled.set()
        draining = _drain(app.state.server, sock, engine, timeout or 0)
        asyncio.run_coroutine_threadsafe(draining, loop).result()
        stop_engine(SECONDS_FOR_ENGINE)

    engine.shutdown = stop_on_signal  # type: ignore[method-assign]
    announcing = loop.create_task(announce(app, sock))
    watching = loop.create_task(_fail_open_requests_at_the_end(app, engine))
    try:
        last_step = await stock(app, sock, *args, **kwargs)
    finally:
        announcing.cancel()
        del engine.shutdown
    return _finish(last_step, watching, has_crashed=engine.errored and not was_signalled.is_set())


async def _fail_open_requests_at_the_end(app: FastAPI, engine: AsyncLLM) -> None:
    while not (engine.errored and app.state.server.should_exit):
        await asyncio.sleep(POLL_SECONDS)
    engine.output_processor.propagate_error(EngineDeadError())
    with rendering_stopped():
        await asyncio.Event().wait()  # Until it is cancelled.


async def _finish(last_step: Awaitable[None], watching: asyncio.Task, has_crashed: bool) -> None:
    await last_step
    watching.cancel()
    if has_crashed:
        raise SystemExit(
            "lowbit: the server ends because its engine died. The cause is logged above."
        )


async def _drain(
    server: NoSignalServer, listener: socket.socket, engine: AsyncLLM, seconds: float
) -> None:
    """Afterwards the engine has nothing to do. A second signal ends the wait."""
    hurry = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, hurry.set)
    _take_no_more_requests(server, listener)
    if count := engine.get_num_unfinished_requests():
        logger.info(
            "lowbit: stopping once the open answers (%d) have ended, in at most %g s. Another "
            "signal stops it now.",
            count,
            seconds,
        )
    start = last_busy = time.monotonic()
    while (now := time.monotonic()) < start + seconds and not (hurry.is_set() or engine.errored):
        if engine.get_num_unfinished_requests():
            last_busy = now
        elif not server.server_state.tasks or now > last_busy + SECONDS_FOR_CLIENTS:
            break
        # An engine that got the signal too exits once it is idle, which vLLM logs as a crash.
        await asyncio.sleep(POLL_SECONDS / 20)
    if unfinished := list(engine.output_processor.request_states):
        logger.warning("lowbit: unfinished answers (%d) end with an error.", len(unfinished))
        await engine.engine_core.abort_requests_async(unfinished)


def _take_no_more_requests(server: NoSignalServer, listener: socket.socket) -> None:
    if server.peer_loads is None:  # Otherwise other HTTP processes may still accept on it.
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RD)  # A forked engine would keep it open.
    for accepting in getattr(server, "servers", ()):
        accepting.close()
    for task in server._accept_tasks:  # Those of several HTTP processes.
        task.cancel()
    for connection in list(server.server_state.connections):
        connection.shutdown()  # One that is busy closes after its answer.
