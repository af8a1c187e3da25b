"""`lowbit serve`: the port in front of all models."""

import asyncio
import contextlib
import os
import socket
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import uvicorn
import uvloop
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.routing import Route

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.gateway.entry import Entry
from vllm_plugin_lowbit.gateway.launcher import Launcher
from vllm_plugin_lowbit.gateway.metrics import metrics_of
from vllm_plugin_lowbit.gateway.pool import Model, Pool
from vllm_plugin_lowbit.gateway.proxy import Proxy
from vllm_plugin_lowbit.gateway.server import Server
from vllm_plugin_lowbit.gateway.settings import names_of, read_flags
from vllm_plugin_lowbit.serving.ownership import options_in
from vllm_plugin_lowbit.serving.server import command, summary
from vllm_plugin_lowbit.serving.server.access import OPEN_PATHS, check_key_is_needed
from vllm_plugin_lowbit.serving.setup.shared_memory import room_on_device
from vllm_plugin_lowbit.tools.signals import handling


def serve(
    entries: Sequence[Entry],
    words: Sequence[str],
    memory_gb: float | None,
    idle_seconds: float | None,
) -> None:
    port, each_flags = read_flags(entries, words)
    command.prepare_to_fork(port)
    budget = int(memory_gb * 1e9) if memory_gb else room_on_device()
    # It is forked first, so that no server holds the port open.
    with contextlib.closing(Launcher(each_flags, budget)) as launcher:
        models: list[Model] = []
        by_name: dict[str, Model] = {}
        for index, (entry, flags) in enumerate(zip(entries, each_flags, strict=True)):
            models.append(Model(entry, launcher.socket_of(index), partial(Server, launcher, index)))
            by_name |= dict.fromkeys(names_of(entry, flags), models[-1])
        pool = Pool(models, budget, room_on_device, idle_seconds)
        app = _new_app(pool, by_name)
        megabytes = max(options_in(flags.additional_config).request_mb for flags in each_flags)
        command.guard_as_a_server(app, port, megabytes)
        rows = {
            "Models": ", ".join(model.name for model in models),
            "Memory": f"{host.size_text(budget)} for all; each starts at its first request",
        }
        with _listening(port) as listener:
            uvloop.run(_run(app, listener, pool, launcher, rows))


def _new_app(pool: Pool, by_name: Mapping[str, Model]) -> FastAPI:
    app, created = FastAPI(openapi_url=None, redirect_slashes=False), int(time.time())

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        cards = [
            {"id": name, "object": "model", "created": created, "owned_by": "lowbit"}
            | {"root": model.name, "status": model.state}
            for name, model in by_name.items()
        ]
        return {"object": "list", "data": cards}

    @app.get("/health")
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health() -> dict[str, Any]:
        return {"models": {model.name: model.state for model in pool.models}}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await metrics_of(pool.models), media_type=CONTENT_TYPE_LATEST)

    for path in OPEN_PATHS:  # By another method, a request without the key could start a model.
        app.router.routes.append(Route(path, Response(status_code=405)))
    app.router.routes.append(Route("/{path:path}", Proxy(pool, by_name)))
    return app


@contextlib.contextmanager
def _listening(flags: Namespace) -> Iterator[socket.socket]:
    with command.bind(flags) as listener:
        try:
            listener.listen()
            yield listener
        finally:
            if flags.uds:
                os.unlink(flags.uds)  # noqa: PTH108


class _HttpServer(uvicorn.Server):
    def capture_signals(self) -> Any:
        """uvicorn's own would raise the signal again, before the models have stopped."""
        return handling(self.handle_exit)

    def handle_exit(self, *_: Any) -> None:
        if self.should_exit:  # For the second time.
            for task in self.server_state.tasks:
                task.cancel()
        self.should_exit = True


async def _run(
    app: FastAPI, listener: socket.socket, pool: Pool, launcher: Launcher, rows: dict[str, str]
) -> None:
    flags, loop = app.state.args, asyncio.get_running_loop()
    await check_key_is_needed(app)
    server = _HttpServer(uvicorn.Config(app, **command.http_settings(flags)))

    def end_without_launcher() -> None:
        loop.remove_reader(launcher.process.sentinel)
        server.should_exit = True

    loop.add_reader(launcher.process.sentinel, end_without_launcher)
    summary.say_ready(rows | summary.ways_in(flags, listener))
    try:
        await server.serve([listener])
    finally:
        await pool.close()
    if not launcher.process.is_alive():
        raise RuntimeError("The port closes, because the process that starts its models has died.")
