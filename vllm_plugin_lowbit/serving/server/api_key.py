"""Asks for the API key on every route but those that monitors call."""

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

OPEN_PATHS = frozenset({"/health", "/ping", "/metrics"})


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
