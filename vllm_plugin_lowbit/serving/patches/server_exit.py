"""Ends the server within seconds once its engine is gone, with a status that tells why.

vLLM can stop handing out the engine's outputs before open requests have heard of the end, waits for
clients without a limit, and exits with 0 after a crash. It has no hook for its shutdown. This can
go when it does these three things itself.
"""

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
from vllm_plugin_lowbit.serving.patches.template_deadline import rendering_stopped
from vllm_plugin_lowbit.serving.patching import patch

SECONDS_FOR_CLIENTS = 3  # To read the last of an answer. The engine has stopped by then.


@patch(entry)
async def serve_http(stock: Callable, app: FastAPI, *args: Any, **kwargs: Any) -> Awaitable[None]:
    engine: AsyncLLM = app.state.engine_client
    if not runs_ours(engine):
        return await stock(app, *args, **kwargs)
    kwargs.setdefault("timeout_graceful_shutdown", SECONDS_FOR_CLIENTS)
    stop, was_asked = engine.shutdown, threading.Event()

    # While it serves, only a signal makes vLLM call this. Ctrl-C may reach the engine first.
    def stop_on_signal(timeout: float | None = None) -> None:
        was_asked.set()
        stop(timeout)

    engine.shutdown = stop_on_signal  # type: ignore[method-assign]
    last_step = await stock(app, *args, **kwargs)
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
