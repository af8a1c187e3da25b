"""Refuses the front ends that would go round the key's guard or the checks on requests.

Only this call sees the server's flags together with the engine's. It can go when vLLM's Rust and
gRPC servers need neither.
"""

import os
from argparse import Namespace
from collections.abc import Callable

from vllm import envs
from vllm.engine.arg_utils import EngineArgs

from vllm_plugin_lowbit.serving.ownership import will_be_ours
from vllm_plugin_lowbit.serving.patching import patch

RUST = "VLLM_USE_RUST_FRONTEND"


def keep_vllm_from_choosing_rust() -> None:
    """Call it before vLLM acts on the flags. Asking for Rust outright is refused below."""
    if os.environ.get(RUST, "auto").strip().lower() == "auto":
        os.environ[RUST] = "0"


@patch(EngineArgs)
def from_cli_args(stock: Callable, cls: type[EngineArgs], args: Namespace) -> EngineArgs:
    engine_args = stock(cls, args)
    if hasattr(args, "api_key") and will_be_ours(engine_args.quantization):
        _check_server(args)
    return engine_args


def _check_server(args: Namespace) -> None:
    from vllm_plugin_lowbit.serving.server.access import keys_of

    if envs.VLLM_USE_RUST_FRONTEND:
        raise ValueError(
            "vLLM's Rust front end would skip lowbit's checks of the API key and of requests. "
            f"Unset {RUST}."
        )
    if getattr(args, "grpc", False) and keys_of(args):
        raise ValueError(
            "vLLM's gRPC server never asks for the API key. Leave out --grpc, or both --api-key "
            "and VLLM_API_KEY."
        )
