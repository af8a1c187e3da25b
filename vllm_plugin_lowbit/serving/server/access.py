"""Who may reach a server: by default this machine and no foreign web page, or who has the key."""

from argparse import Namespace
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

import httpx
from fastapi import FastAPI
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from vllm_plugin_lowbit.serving.requests.addresses import is_loopback
from vllm_plugin_lowbit.serving.server.body_limit import BodyLimit
from vllm_plugin_lowbit.serving.server.error_response import error_response

ANY = "*"
OPEN_PATHS = frozenset({"/health", "/ping", "/metrics"})  # Monitors call these without a key.
TRIED_PATHS = ("/v1/models", "/version")  # vLLM's own guard covers only the first.


def keys_of(flags: Namespace) -> list[str]:
    return [key for key in flags.api_key or [envs.VLLM_API_KEY] if key]


def close_by_default(flags: Namespace) -> None:
    if flags.host is None and not keys_of(flags):
        flags.host = "127.0.0.1"
    if (guard := f"{__name__}.{PageGuard.__name__}") not in flags.middleware:
        flags.middleware = [*flags.middleware, guard]  # The last is the outermost.


def listens_on_loopback(flags: Namespace) -> bool:
    return not flags.uds and is_loopback(flags.host or "")


class PageGuard:
    """CORS only hides an answer from a page. The request would still be carried out."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan":
            headers, flags = Headers(scope=scope), scope["app"].state.args
            if problem := obstacle(headers.get("origin"), headers.get("host"), flags):
                app = error_response(problem, "Forbidden", HTTPStatus.FORBIDDEN)
        await app(scope, receive, send)


def obstacle(origin: str | None, host: str | None, flags: Namespace) -> str | None:
    """A page's owner can point its name at this machine, and the page then looks like our own."""
    allowed, has_key, name = flags.allowed_origins, bool(keys_of(flags)), _name_in(f"//{host}")
    if ANY in allowed:
        return None
    is_known = _is_local(name) or name in map(_name_in, allowed)
    if host and not (is_known or has_key) and listens_on_loopback(flags):
        return (
            f"This server has no key, so it answers only to local names, and not to {host}. Give "
            "it a key, or name that host in its --allowed-origins."
        )
    if origin is None or origin in allowed or _is_local(_name_in(origin)):
        return None
    if origin.partition("://")[2] == host and (has_key or _is_an_address(name)):
        return None  # A page of the server's own, such as /docs.
    return f"This server does not answer pages of {origin}. Name that in its --allowed-origins."


def _name_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_local(name: str) -> bool:
    return is_loopback(name) or name in ("0.0.0.0", "::")


def _is_an_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


class KeyGuard(AuthenticationMiddleware):
    """Belongs inside the CORS middleware, which answers a browser's keyless preflight itself."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if not (
            scope["type"] == "lifespan"
            or get_route_path(scope) in OPEN_PATHS  # As the router reads it, under any root path.
            or self.verify_token(Headers(scope=scope))
        ):
            app = JSONResponse({"error": "Unauthorized"}, status_code=401)
        await app(scope, receive, send)


def add_guards(app: FastAPI, flags: Namespace, megabytes: int) -> None:
    app.add_middleware(BodyLimit, megabytes=megabytes)
    if keys := keys_of(flags):
        app.add_middleware(KeyGuard, tokens=keys)


async def check_key_is_needed(app: FastAPI) -> None:
    """Asks the finished application, without a key and without a socket, before anyone else can."""
    if not keys_of(app.state.args):
        return
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
        for path in TRIED_PATHS:
            status = (await client.get(f"http://127.0.0.1{path}")).status_code
            # A user's own middleware may turn the request away first, with any other status.
            if status < HTTPStatus.MULTIPLE_CHOICES or status == HTTPStatus.NOT_FOUND:
                raise PermissionError(
                    f"The server has an API key, but let a request for {path} pass without it. "
                    "Run `lowbit doctor`, and check any --middleware."
                )
