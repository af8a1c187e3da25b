"""Makes ranks that share one host listen on loopback only.

Their ports take no key, and some carry pickles. Yet gloo and NCCL listen on an outside address
even for a single rank, and torch's TCPStore on every address, whatever host it is given.
"""

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

from torch.distributed import TCPStore
from vllm.config import VllmConfig

from vllm_plugin_lowbit.serving.requests.addresses import is_loopback

_wanted: dict[str, str] = {}
_set_by_us: set[str] = set()


def variables_for(config: VllmConfig) -> dict[str, str]:
    """None if the ranks may be on several hosts."""
    parallel = config.parallel_config
    is_on_one_host = (
        (parallel.nnodes == 1 or is_loopback(parallel.master_addr))
        and parallel.distributed_executor_backend in ("uni", "mp")
        and parallel.data_parallel_backend == "mp"
        and is_loopback(parallel.data_parallel_master_ip)
    )
    if not is_on_one_host:
        return {}
    # Each of these may reach another machine, over NCCL or at the address that vLLM announces.
    links = (
        config.kv_transfer_config,
        config.ec_transfer_config,
        config.kv_events_config,
        config.weight_transfer_config,
        parallel.worker_extension_cls,
    )
    if any(links):
        return {"GLOO_SOCKET_IFNAME": "lo"}
    return {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}


def use_variables(variables: dict[str, str]) -> None:
    """In place of an earlier engine's. One that the user has set stays as it is."""
    while _set_by_us:
        name = _set_by_us.pop()
        if os.environ.get(name) == _wanted[name]:
            del os.environ[name]
    _wanted.clear()
    _wanted.update(variables)
    for name, value in variables.items():
        if not os.environ.get(name):
            os.environ[name] = value
            _set_by_us.add(name)


def open_store(
    stock: Callable, self: TCPStore, host_name: str, port: int, *args: Any, **options: Any
) -> None:
    listens = options.get("is_master") and "master_listen_fd" not in options
    if _wanted and listens and is_loopback(host_name):
        family = socket.AF_INET6 if ":" in host_name else socket.AF_INET
        # A port that is taken is left to torch, whose error vLLM knows and tries again after.
        with contextlib.suppress(OSError):
            listener = socket.create_server((host_name, port), family=family)
            port = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
    stock(self, host_name, port, *args, **options)
