"""Lets answers finish when the server is told to stop, and ends it once its engine is gone.

vLLM stops the engine first, so a request that is on its way there is lost. It can stop handing out
the engine's outputs before open requests have heard of the end, waits for clients without a limit,
and exits with 0 after a crash. It has no hook for its start or its shutdown. This can go when it
stops taking requests first, and does these three things itself.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI
from vllm.entrypoints.launchers import launcher
from vllm.entrypoints.launchers.api_server import entry
from vllm.entrypoints.launchers.launcher import NoSignalServer
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_plugin_lowbit.serving.ownership import runs_ours
from vllm_plugin_lowbit.serving.patches import worker_summary
from vllm_plugin_lowbit.serving.patches.template_deadline import rendering_stopped
from vllm_plugin_lowbit.serving.patching import patch
from vllm_plugin_lowbit.serving.server.draining import SECONDS_FOR_CLIENTS, drain
from vllm_plugin_lowbit.serving.server.summary import announce

SECONDS_FOR_ENGINE = 10  # To end its last step and exit, before it is killed.


@patch(entry)
async def serve_http(stock: Callable, app: FastAPI, *args: Any, **kwargs: Any) -> Awaitable[None]:
    engine: AsyncLLM = app.state.engine_client
    if not runs_ours(engine):
        return await stock(app, *args, **kwargs)
    kwargs.setdefault("timeout_graceful_shutdown", SECONDS_FOR_CLIENTS)
    stop, was_asked, loop = engine.shutdown, threading.Event(), asyncio.get_running_loop()

    # While it serves, only a signal makes vLLM call this. Ctrl-C may reach the engine first.
    def stop_on_signal(timeout: float | None = None) -> None:
        was_asked.set()
        draining = drain(app.state.server, engine, timeout or 0)
        asyncio.run_coroutine_threadsafe(draining, loop).result()
        stop(SECONDS_FOR_ENGINE)

    engine.shutdown = stop_on_signal  # type: ignore[method-assign]
    announcing = loop.create_task(announce(app, kwargs["sock"], worker_summary.CALL))
    try:
        last_step = await stock(app, *args, **kwargs)
    finally:
        announcing.cancel()
        del engine.shutdown
    return _fail_after(last_step) if engine.errored and not was_asked.is_set() else last_step


@patch(NoSignalServer)
async def shutdown(stock: Callable, self: NoSignalServer, *args: Any, **kwargs: Any) -> None:
    engine = getattr(getattr(self.config.app, "state", None), "engine_client", None)
    if engine is None or not runs_ours(engine) or not engine.errored:
        return await stock(self, *args, **kwargs)
    engine.output_processor.propagate_error(EngineDeadError())
    with rendering_stopped():
        await stock(self, *args, **kwargs)


@patch(launcher)
def find_process_using_port(stock: Callable, port: int) -> None:
    """As it ends, vLLM reports who holds its port, and crashes if that is its own dying engine."""


async def _fail_after(last_step: Awaitable[None]) -> None:
    await last_step
    raise SystemExit("lowbit: the server ends because its engine died. The cause is logged above.")
