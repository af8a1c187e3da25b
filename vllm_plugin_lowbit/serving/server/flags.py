"""A server's flags: their defaults, and those that depend on the model. One that is given stays.

Every process imports this, so its functions import what only a server needs.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import envs, plugins
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_plugin_lowbit.checkpoint.opening import FILE_SUFFIXES
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.ownership import is_our_platform, will_be_ours
from vllm_plugin_lowbit.serving.seams import Process, When, install
from vllm_plugin_lowbit.serving.server.brief_log import choose_log
from vllm_plugin_lowbit.text import printable

FLAGS = "lowbit_server_flags"  # They are left on the engine's arguments under this name.
RUST = "VLLM_USE_RUST_FRONTEND"
SECONDS_TO_FINISH = 80  # Within the 90 that systemd gives a service by default.


def parse_known_args(
    stock: Callable, self: FlexibleArgumentParser, args: Any = None, namespace: Any = None
) -> tuple[Namespace, list[str]]:
    """A flag that was left out looks like one that repeats its default, so this parses twice."""
    given = {} if namespace is None else vars(namespace).copy()
    flags, unknown = stock(self, args, namespace)
    # vLLM also parses no flags at all, to learn their defaults.
    is_server = args != [] and "--api-key" in self._option_string_actions
    if is_server and hasattr(flags, "shutdown_timeout") and will_be_ours(flags.quantization):
        flags, unknown = stock(self, args, Namespace(**_defaults() | given))
        _prepare_command(flags)
    return flags, unknown


def _defaults() -> dict[str, Any]:
    return {
        "shutdown_timeout": SECONDS_TO_FINISH,
        "enable_prompt_tokens_details": True,
        "use_tqdm_on_load": sys.stderr.isatty(),
        # These are chosen once the chat template is known.
        "enable_auto_tool_choice": None,
        "reasoning_parser": None,
    }


def _prepare_command(flags: Namespace) -> None:
    from vllm_plugin_lowbit.serving.server.access import close_by_default

    choose_log(flags)
    close_by_default(flags)
    if os.environ.get(RUST, "auto").strip().lower() == "auto":  # Asking outright is refused later.
        os.environ[RUST] = "0"
    install(Process.COMMAND, When.of(cpu=is_our_platform()))


class PluginLoader:
    """A further API server reads its flags before it loads plugins. Unpickling this loads them."""

    def __init__(self) -> None:
        plugins.load_general_plugins()

    def __reduce__(self) -> tuple:
        return PluginLoader, ()


def from_cli_args(stock: Callable, cls: type[EngineArgs], args: Namespace) -> EngineArgs:
    """Only this call sees the server's flags together with the engine's."""
    if not (hasattr(args, "api_key") and will_be_ours(getattr(args, "quantization", None))):
        return stock(cls, args)
    logger.info("lowbit: loading %s", printable(args.model))
    _check_front_end(args)
    args.lowbit_loader = PluginLoader()
    if not args.served_model_name and (short := short_names(args.model)):
        args.served_model_name = [args.model, *short]
    arguments = stock(cls, args)
    setattr(arguments, FLAGS, args)
    return arguments


def short_names(model: str) -> list[str]:
    """A lone file's stem, or a hub model's name without its owner, with and without any tag."""
    path = Path(model).expanduser()
    if path.suffix in FILE_SUFFIXES and path.is_file():
        return [path.stem]
    if path.exists() or "/" not in model:
        return []
    name = model.partition("/")[2]
    return list(dict.fromkeys([name, name.partition(":")[0]]))


def _check_front_end(flags: Namespace) -> None:
    from vllm_plugin_lowbit.serving.server.access import keys_of

    if envs.VLLM_USE_RUST_FRONTEND:
        raise ValueError(
            "vLLM's Rust front end would skip lowbit's checks of the API key and of requests. "
            f"Unset {RUST}."
        )
    if getattr(flags, "grpc", False) and keys_of(flags):
        raise ValueError(
            "vLLM's gRPC server never asks for the API key. Leave out --grpc, or both --api-key "
            "and VLLM_API_KEY."
        )


def complete_for_model(arguments: EngineArgs, model: ModelConfig) -> None:
    """The parser of reasoning must be set between the model's config and the engine's."""
    flags = getattr(arguments, FLAGS, None)
    if flags and model.runner_type == "generate" and not model.skip_tokenizer_init:
        from vllm_plugin_lowbit.serving.chat.parsers import set_parsers

        set_parsers(flags, arguments, model)
