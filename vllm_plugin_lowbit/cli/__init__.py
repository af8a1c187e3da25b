"""The `lowbit` command."""

import json
import logging
import os
import signal
from collections.abc import Sequence

from vllm_plugin_lowbit import tools
from vllm_plugin_lowbit.cli.arguments import parse
from vllm_plugin_lowbit.cli.reports import INTERRUPTED, Notes, say, warn
from vllm_plugin_lowbit.tools.signals import handling


def main(arguments: Sequence[str] | None = None) -> int:
    given = parse(arguments)
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # torch would spin on our kernels' cores.
    tools.logger.handlers, tools.logger.propagate = [Notes()], False
    tools.logger.setLevel(logging.INFO)
    try:
        with handling(signal.default_int_handler):  # So that unfinished files are removed.
            return given.pop("run")(**given)
    except KeyboardInterrupt:
        warn("Interrupted.")
        return INTERRUPTED
    except Exception as error:  # transformers and the hub raise many kinds for a bad model.
        cause = str(error) or repr(error)
        if given.get("as_json"):
            say(json.dumps({"error": cause}))
        else:
            warn(cause)
        return 1
