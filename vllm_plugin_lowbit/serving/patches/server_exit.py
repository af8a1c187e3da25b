"""Ends the server within seconds once its engine is gone, with a status that tells why.

vLLM can stop handing out the engine's outputs before open requests have heard of the end, waits for
clients without a limit, and exits with 0 after a crash. It has no hook for its shutdown. This can
go when it does these three things itself.
"""

import functools
import threading
from collections.abc import Awaitable
from typing import Any

from fastapi import FastAPI
from vllm.entrypoints.launchers import launcher
from vllm.entrypoints.launchers.api_server import entry
from vllm.entrypoints.launchers.launcher import NoSignalServer
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_plugin_lowbit.serving.ownership import is_ours
from vllm_plugin_lowbit.serving.patches.template_deadline import rendering_stopped

SECONDS_FOR_CLIENTS = 3  # To read the last of an answer. The engine has stopped by then.


@functools.cache
def end_with_the_engine() -> None:
    serve, close = entry.serve_http, NoSignalServer.shutdown

    @functools.wraps(serve)
    async def serve_http(app: FastAPI, *args: Any, **kwargs: Any) -> Awaitable[None]:
        engine: AsyncLLM = app.state.engine_client
        if not is_ours(engine.model_config):
            return await serve(app, *args, **kwargs)
        kwargs.setdefault("timeout_graceful_shutdown", SECONDS_FOR_CLIENTS)
        stop, was_asked = engine.shutdown, threading.Event()

        # While it serves, only a signal makes vLLM call this. Ctrl-C may reach the engine first.
        def stop_on_signal(timeout: float | None = None) -> None:
            was_asked.set()
            stop(timeout)

        engine.shutdown = stop_on_signal  # type: ignore[method-assign]
        last_step = await serve(app, *args, **kwargs)
        return _fail_after(last_step) if engine.errored and not was_asked.is_set() else last_step

    @functools.wraps(close)
    async def shutdown(self: NoSignalServer, *args: Any, **kwargs: Any) -> None:
        engine = getattr(getattr(self.config.app, "state", None), "engine_client", None)
        if engine is None or not is_ours(engine.model_config) or not engine.errored:
            return await close(self, *args, **kwargs)
        engine.output_processor.propagate_error(EngineDeadError())
        with rendering_stopped():
            await close(self, *args, **kwargs)

    entry.serve_http = serve_http
    # As it ends, vLLM reports who else holds its port, and crashes if that is its own dying engine.
    launcher.find_process_using_port = lambda port: None
    NoSignalServer.shutdown = shutdown  # type: ignore[method-assign]


async def _fail_after(last_step: Awaitable[None]) -> None:
    await last_step
    raise SystemExit("lowbit: the server ends because its engine died. The cause is logged above.")
