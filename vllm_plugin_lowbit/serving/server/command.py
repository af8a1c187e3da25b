"""`vllm serve` as a function, for a process that imports it once and forks it for each model."""

import importlib
import os
import socket
from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from fastapi import FastAPI
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from vllm import envs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.common.startup import cli_env_setup
from vllm.entrypoints.launchers.launcher import setup_server
from vllm.entrypoints.launchers.utils.server_utils import get_uvicorn_log_config
from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware
from vllm.logger import configure_logging_from_args
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.system_utils import decorate_logs

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.installation import NAME
from vllm_plugin_lowbit.serving.ownership import is_our_platform
from vllm_plugin_lowbit.serving.server.access import add_guards
from vllm_plugin_lowbit.serving.server.summary import IS_PRIVATE

# They belong to the port that clients see, and not to a model behind it.
PORT_FLAGS = [
    "allow_credentials",
    "allowed_headers",
    "allowed_methods",
    "allowed_origins",
    "api_key",
    "host",
    "middleware",
    "port",
    "root_path",
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "uds",
]
NOT_BEHIND_A_PORT = ("grpc", "headless", "data_parallel_multi_port_external_lb")
# Every server would import them for itself, in time and memory of its own.
SHARED_MODULES = (
    "vllm.entrypoints.generate.api_router",
    "vllm.entrypoints.pooling.factories",
    "vllm.v1.engine.core",
    "vllm_plugin_lowbit.checkpoint.gguf.model",
    "vllm_plugin_lowbit.serving.chat.parsers",
)
SHARED_ON_A_CPU = (  # On a GPU the engine is not forked.
    "vllm.model_executor.models.transformers",
    "vllm_plugin_lowbit.kernels.cpu.backend",
    "vllm_plugin_lowbit.serving.cpu.worker",
)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class ServeCommand:
    def __init__(self) -> None:
        cli_env_setup()
        self._parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
        self._parser.error = _refuse  # type: ignore[method-assign]

    def parse(self, words: Sequence[str]) -> Namespace:
        flags = self._parser.parse_args(["--quantization", NAME, *words])
        if flags.model_tag is not None:
            raise ValueError(f"{flags.model_tag} belongs to no flag. Name models before any flag.")
        for name in NOT_BEHIND_A_PORT:
            if getattr(flags, name, False):
                raise ValueError(f"--{name.replace('_', '-')} works only with `vllm serve`.")
        return flags


def prepare_to_fork(flags: Namespace) -> None:
    configure_logging_from_args(flags)
    for name in SHARED_MODULES + (SHARED_ON_A_CPU if is_our_platform() else ()):
        importlib.import_module(name)
    get_quantization_config(NAME)  # It imports every method.
    get_checkpoint_conversion_mapping("llama")  # It builds those of all families.
    host.settle_before_fork()


def guard_as_a_server(app: FastAPI, flags: Namespace, megabytes: int) -> None:
    """Gives a port of our own the key, the closed doors and the limits of `vllm serve`."""
    app.state.args, app.root_path = flags, flags.root_path
    add_guards(app, flags, megabytes)
    init_entrypoints_middleware(flags, app, ())


def bind(flags: Namespace) -> socket.socket:
    return setup_server(flags, reuse_port=False)[1]


def http_settings(flags: Namespace) -> dict[str, Any]:
    """For uvicorn."""
    tls = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
    settings = {name: getattr(flags, name) for name in tls}
    if log_config := get_uvicorn_log_config(flags):
        settings["log_config"] = log_config
    return settings | {
        "log_level": flags.uvicorn_log_level,
        "access_log": not flags.disable_uvicorn_access_log,
        "h11_max_incomplete_event_size": flags.h11_max_incomplete_event_size,
        "timeout_keep_alive": envs.VLLM_HTTP_TIMEOUT_KEEP_ALIVE,
        "timeout_graceful_shutdown": flags.shutdown_timeout,
    }


def serve_privately(flags: Namespace, socket_path: str) -> None:
    """Only its owner can reach the socket, so the port's guards are left to the port."""
    os.environ.pop("VLLM_API_KEY", None)
    flags.api_key = flags.root_path = flags.ssl_keyfile = flags.ssl_certfile = None
    flags.ssl_ca_certs, flags.enable_ssl_refresh, flags.middleware = None, False, []
    flags.uds, flags.disable_uvicorn_access_log = socket_path, True
    flags.uvicorn_log_level = "warning"
    setattr(flags, IS_PRIVATE, True)
    configure_logging_from_args(flags)
    decorate_logs(flags.served_model_name[0])
    ServeSubcommand().validate(flags)
    ServeSubcommand.cmd(flags)
