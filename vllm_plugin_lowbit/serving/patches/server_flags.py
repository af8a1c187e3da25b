"""Gives the server's flags other defaults, and tells lowbit of them before vLLM acts on any.

vLLM cannot tell a flag that was left out from one that repeats its default, so the flags are parsed
again with ours filled in. This can go when a quantization method may set defaults.
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_plugin_lowbit.serving.ownership import will_be_ours
from vllm_plugin_lowbit.serving.patching import patch

SECONDS_TO_FINISH = 80  # Within the 90 that systemd gives a service by default.


def after_server_flags(see: Callable[[Namespace], None]) -> None:
    @patch(FlexibleArgumentParser, where=lambda self: "--api-key" in self._option_string_actions)
    def parse_known_args(
        stock: Callable, self: Any, args: Any = None, namespace: Any = None
    ) -> Any:
        given = {} if namespace is None else vars(namespace).copy()
        parsed = stock(self, args, namespace)
        # vLLM also parses no flags at all, to learn their defaults.
        is_command = args != [] and hasattr(parsed[0], "shutdown_timeout")
        if is_command and will_be_ours(parsed[0].quantization):
            parsed = stock(self, args, Namespace(**_defaults() | given))
            see(parsed[0])
        return parsed

    parse_known_args.install()


def _defaults() -> dict[str, Any]:
    return {
        "shutdown_timeout": SECONDS_TO_FINISH,
        "enable_prompt_tokens_details": True,
        "use_tqdm_on_load": sys.stderr.isatty(),
        # These are chosen once the chat template is known.
        "enable_auto_tool_choice": None,
        "reasoning_parser": None,
    }
