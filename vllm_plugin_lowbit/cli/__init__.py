"""The `lowbit` command."""

import json
import os
import pkgutil
import signal
from collections.abc import Sequence

from vllm_plugin_lowbit.cli.arguments import make_parser
from vllm_plugin_lowbit.cli.messages import say, warn
from vllm_plugin_lowbit.cli.signals import INTERRUPTED, handling


def main(arguments: Sequence[str] | None = None) -> int:
    given = vars(make_parser().parse_args(arguments))
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # torch would spin on our kernels' cores.
    try:
        with handling(signal.default_int_handler):  # So that unfinished files are removed.
            return pkgutil.resolve_name(f"{__name__}.{given.pop('run')}")(**given)
    except KeyboardInterrupt:
        warn("Interrupted.")
        return INTERRUPTED
    except Exception as error:  # transformers and the hub raise many kinds for a bad model.
        cause = str(error) or repr(error)
        say(json.dumps({"error": cause})) if given.get("as_json") else warn(cause)
        return 1
