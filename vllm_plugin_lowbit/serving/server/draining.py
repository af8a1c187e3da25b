"""Lets the answers that have begun come to their end, once a server has been told to stop."""

import asyncio
import signal
import time
from typing import Any

from vllm.logger import init_logger
from vllm.v1.engine.async_llm import AsyncLLM

logger = init_logger("vllm.lowbit")

SECONDS_FOR_CLIENTS = 3  # To send the last of a request, or to read the last of an answer.
POLL_SECONDS = 0.05


async def drain(server: Any, engine: AsyncLLM, seconds: float) -> None:
    """Afterwards the engine has nothing to do. A second signal ends the wait."""
    hurry, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, hurry.set)
    _take_no_more_requests(server)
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
        await asyncio.sleep(POLL_SECONDS)
    if unfinished := list(engine.output_processor.request_states):
        logger.warning("lowbit: unfinished answers (%d) end with an error.", len(unfinished))
        await engine.engine_core.abort_requests_async(unfinished)


def _take_no_more_requests(server: Any) -> None:
    for listener in getattr(server, "servers", ()):
        listener.close()
    for accepting in server._accept_tasks:  # Those of several HTTP processes.
        accepting.cancel()
    for connection in list(server.server_state.connections):
        connection.shutdown()  # One that is busy closes after its answer.
