"""Makes ranks that share one host listen on loopback only.

Their ports take no key, and some carry pickles. Yet gloo and NCCL listen on an outside address
even for a single rank, and torch's TCPStore on every address, whatever host it is given. vLLM has
no setting for the store. This can go once vLLM itself keeps a single host on loopback.
"""

import contextlib
import importlib
import os
import socket
from typing import Any

from torch.distributed import TCPStore
from vllm.config import VllmConfig

from vllm_plugin_lowbit.serving.ownership import is_ours
from vllm_plugin_lowbit.serving.requests.addresses import is_loopback

# The modules that open stores, each through its own name for the class.
STORE_USERS = ("vllm.distributed.utils", "torch.distributed.rendezvous")

_our_variables: dict[str, str] = {}


def keep_one_host_on_loopback(config: VllmConfig) -> None:
    """A variable that the user has set stays as it is. A later stock engine gets vLLM's ways."""
    if not (is_ours(config.model_config) or _has_changed_stores()):
        return
    for name, value in _our_variables.items():  # An earlier engine's may not suit this one.
        if os.environ.get(name) == value:
            del os.environ[name]
    _our_variables.clear()
    defaults = _defaults(config) if is_ours(config.model_config) and _is_on_one_host(config) else {}
    _our_variables.update({name: defaults[name] for name in defaults if not os.environ.get(name)})
    os.environ.update(_our_variables)
    for user in STORE_USERS:
        vars(importlib.import_module(user))["TCPStore"] = _open_store if defaults else TCPStore


def _has_changed_stores() -> bool:
    return vars(importlib.import_module(STORE_USERS[0]))["TCPStore"] is _open_store


def _is_on_one_host(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    return (
        parallel.nnodes == 1
        and parallel.distributed_executor_backend in ("uni", "mp")
        and parallel.data_parallel_backend == "mp"
        and is_loopback(parallel.data_parallel_master_ip)
    )


def _defaults(config: VllmConfig) -> dict[str, str]:
    defaults = {"GLOO_SOCKET_IFNAME": "lo"}
    # Each of these may reach another machine, over NCCL or at the address that vLLM announces.
    links = (
        config.kv_transfer_config,
        config.ec_transfer_config,
        config.kv_events_config,
        config.weight_transfer_config,
        config.parallel_config.worker_extension_cls,
    )
    if not any(links):
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo"}
    return defaults


def _open_store(host_name: str, port: int, *args: Any, **options: Any) -> TCPStore:
    if options.get("is_master") and "master_listen_fd" not in options and is_loopback(host_name):
        family = socket.AF_INET6 if ":" in host_name else socket.AF_INET
        # A port that is taken is left to torch, whose error vLLM knows and tries again after.
        with contextlib.suppress(OSError):
            listener = socket.create_server((host_name, port), family=family)
            port = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
    return TCPStore(host_name, port, *args, **options)
