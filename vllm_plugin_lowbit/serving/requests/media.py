"""Fetches the media that a request names, but not from the server's own network."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, ImageMediaIO, MediaConnector

from vllm_plugin_lowbit.serving.requests.addresses import is_public
from vllm_plugin_lowbit.serving.requests.images import LateImageIO


# For the whole process. A connector that VLLM_MEDIA_CONNECTOR names is still used instead.
@MEDIA_CONNECTOR_REGISTRY.register("http")
class GuardedConnector(MediaConnector):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.connection = PublicConnection(self.allowed_media_domains)

    def _image_io(self, *args: Any, **kwargs: Any) -> ImageMediaIO:
        return LateImageIO(super()._image_io(*args, **kwargs))


class PublicConnection(HTTPConnection):
    def __init__(self, named_hosts: Collection[str]) -> None:
        super().__init__()
        self._named_hosts = {host.strip("[]").lower() for host in named_hosts}

    async def async_get_bytes(self, url: str, **options: Any) -> bytes:
        fetch = _Fetch(self._named_hosts)
        async with fetch.session:
            return await fetch.async_get_bytes(url, **options)

    def get_bytes(self, url: str, *, deadline: float | None = None, **options: Any) -> bytes:
        seconds = None if deadline is None else deadline - time.monotonic()
        fetching = asyncio.wait_for(self.async_get_bytes(url, **options), seconds)
        with ThreadPoolExecutor(1) as thread:  # The caller's own may be running a loop.
            return thread.submit(asyncio.run, fetching).result()


class _Fetch(HTTPConnection):
    """One URL and its redirects. The socket is judged, since a name may resolve anew each time."""

    def __init__(self, named_hosts: Collection[str]) -> None:
        super().__init__()
        self._named_hosts = named_hosts
        self._may_be_private = self._has_refused = False
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=self._open_socket),
            middlewares=[self._send],
            trust_env=True,
        )

    async def get_async_client(self) -> aiohttp.ClientSession:
        return self.session

    async def _send(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        host = request.url.raw_host or ""
        is_named = host in self._named_hosts
        self._may_be_private = is_named or request.proxy is not None
        if request.proxy and not is_named and await _resolves_to_private(host):
            raise _refusal(host)
        try:
            return await send(request)
        except aiohttp.ClientConnectorError:
            if self._has_refused:
                raise _refusal(host) from None
            raise

    def _open_socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = target
        if not (self._may_be_private or is_public(str(address[0]))):
            self._has_refused = True
            raise PermissionError  # aiohttp goes on to the name's next address.
        return socket.socket(family, kind, protocol)


async def _resolves_to_private(host: str) -> bool:
    """A proxy makes the connection, and may know names that this machine does not."""
    with contextlib.suppress(socket.gaierror):
        targets = await asyncio.get_running_loop().getaddrinfo(host, None)
        return not all(is_public(str(address[0])) for *_, address in targets)
    return False


def _refusal(host: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"Media are not fetched from {host}, which is a private address. Send them in a data: "
        "URL, or name that host in the server's --allowed-media-domains."
    )
