"""Refuses the front ends that would go round the key's guard or the checks on requests.

Only this call sees the server's flags together with the engine's. It can go when vLLM's Rust and
gRPC servers need neither.
"""

import functools
from argparse import Namespace

from vllm import envs
from vllm.engine.arg_utils import EngineArgs

from vllm_plugin_lowbit.serving.ownership import will_be_ours


def refuse_unguarded_front_ends() -> None:
    parse = vars(EngineArgs)["from_cli_args"].__func__

    @functools.wraps(parse)
    def from_cli_args(cls: type[EngineArgs], args: Namespace) -> EngineArgs:
        engine_args = parse(cls, args)
        is_server = hasattr(args, "api_key")
        if is_server and will_be_ours(engine_args.quantization):
            _check(args)
        return engine_args

    EngineArgs.from_cli_args = classmethod(from_cli_args)  # type: ignore[assignment]


def _check(args: Namespace) -> None:
    if envs.VLLM_USE_RUST_FRONTEND:
        raise ValueError(
            "vLLM's Rust front end would skip lowbit's checks of the API key and of requests. "
            "Unset VLLM_USE_RUST_FRONTEND."
        )
    if getattr(args, "grpc", False) and (args.api_key or envs.VLLM_API_KEY):
        raise ValueError(
            "vLLM's gRPC server never asks for the API key. Leave out --grpc, or both --api-key "
            "and VLLM_API_KEY."
        )
