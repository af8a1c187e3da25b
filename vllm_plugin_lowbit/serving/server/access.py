"""Who may reach a server: by default this machine, and no foreign page in its browser."""

from argparse import Namespace
from http import HTTPStatus
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs

from vllm_plugin_lowbit.serving.requests.addresses import is_loopback
from vllm_plugin_lowbit.serving.server.error_response import error_response

ANY = "*"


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
