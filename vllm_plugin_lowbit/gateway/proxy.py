"""Passes a request to the server of the model that it names, and the answer back as it comes."""

import asyncio
import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
from starlette._utils import get_route_path
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from vllm_plugin_lowbit.gateway.pool import Model, Pool, UnavailableError
from vllm_plugin_lowbit.serving.server.error_response import error_response

CHAT = "/v1/chat/completions"
# They describe one connection, or the port has dealt with them.
CONNECTION = {b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"te", b"expect"}
NOT_PASSED_ON = CONNECTION | {b"authorization", b"content-length", b"origin"}
NOT_PASSED_BACK = CONNECTION | {b"date", b"server"}
SHOWN_LETTERS = 200


def session_for(model: Model) -> aiohttp.ClientSession:
    """For one request. A connection that was kept might be closing as the next one is sent."""
    return aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(model.socket),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    )


class Proxy:
    def __init__(self, pool: Pool, by_name: Mapping[str, Model]) -> None:
        self._pool, self._by_name = pool, by_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await request.body()
        except ClientDisconnect:
            return
        answering = asyncio.create_task(self._answer(request, body, send))
        hanging_up = asyncio.ensure_future(receive())
        hanging_up.add_done_callback(lambda _: answering.cancel())
        try:
            await asyncio.wait([answering])
        finally:
            hanging_up.cancel()
        if not answering.cancelled() and (refusal := answering.result()):
            await refusal(scope, receive, send)

    async def _answer(self, request: Request, body: bytes, send: Send) -> Response | None:
        """Returns a refusal, unless it has sent the server's answer."""
        try:
            fields = await _fields_of(request, body)
        except (ValueError, RecursionError) as error:
            return error_response(f"The request is not valid JSON: {error}")
        name, models = fields.get("model") or request.query_params.get("model"), self._pool.models
        if not name and len(models) == 1:
            name = models[0].name
        if not (isinstance(name, str) and name in self._by_name):
            choices = f"Choose from: {', '.join(model.name for model in models)}."
            if not name:
                return error_response(f"The request must name its `model`. {choices}")
            problem = f"The model `{name!s:.{SHOWN_LETTERS}}` does not exist. {choices}"
            problem = problem.encode(errors="replace").decode()
            return error_response(problem, "NotFoundError", HTTPStatus.NOT_FOUND)
        model = self._by_name[name]
        is_chat = get_route_path(request.scope) == CHAT
        if is_chat and (chat := model.entry.completed(fields)) != fields:
            body = json.dumps(chat).encode()
        try:
            try:
                await self._pass_on(model, request, body, send)
            except aiohttp.ClientConnectorError:  # A dying server had closed, and has seen nothing.
                await self._pass_on(model, request, body, send)
        except UnavailableError as error:
            return error_response(str(error), "ServiceUnavailable", HTTPStatus.SERVICE_UNAVAILABLE)
        except aiohttp.ClientError:
            return _broken_off(model)
        return None

    async def _pass_on(self, model: Model, request: Request, body: bytes, send: Send) -> None:
        path, query = quote(get_route_path(request.scope)), request.url.query
        url = URL.build(scheme="http", host="model", path=path, query_string=query, encoded=True)
        headers = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in request.headers.raw
            if name not in NOT_PASSED_ON
        ]
        async with self._pool.using(model), session_for(model) as session:
            server = model.server
            try:
                answer = await session.request(
                    request.method, url, headers=headers, data=body or None, allow_redirects=False
                )
            except aiohttp.ClientConnectorError:
                if model.server is server:
                    self._pool.stop(model)
                raise
            async with answer:
                await _pass_back(model, answer, send)


async def _fields_of(request: Request, body: bytes) -> dict[str, Any]:
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        async with request.form() as form:
            return {"model": form.get("model")}
    fields = json.loads(body) if body else {}
    return fields if isinstance(fields, dict) else {}


async def _pass_back(model: Model, answer: aiohttp.ClientResponse, send: Send) -> None:
    is_stream = answer.content_type == "text/event-stream"
    last = b"" if is_stream else await answer.read()  # So that half an answer gets its own status.
    headers = [
        (name.lower(), value)
        for name, value in answer.raw_headers
        if name.lower() not in NOT_PASSED_BACK
    ]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    try:
        while is_stream and (piece := await answer.content.readany()):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    except aiohttp.ClientError:
        last = b"event: error\ndata: %s\n\n" % _broken_off(model).body
    await send({"type": "http.response.body", "body": last})


def _broken_off(model: Model) -> Response:
    problem = f"The server of the model {model.name} has died. The next request starts it again."
    return error_response(problem, "BadGateway", HTTPStatus.BAD_GATEWAY)
