"""The `lowbit` command."""

import argparse
from collections.abc import Sequence

from vllm_plugin_lowbit.cli.doctor import doctor
from vllm_plugin_lowbit.cli.inspection import inspect
from vllm_plugin_lowbit.options import Options


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lowbit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    checking = commands.add_parser("doctor", help="check that the plugin will work here")
    inspecting = commands.add_parser("inspect", help="say what a model is, and whether it fits")
    inspecting.add_argument("model", help="a folder, a name on the hub, or a GGUF or torchao file")
    inspecting.add_argument(
        "--weights",
        choices=Options.choices("weights"),
        default=Options().weights,
        help="how a checkpoint that is not quantized will be rounded (default: %(default)s)",
    )
    for command, run in ((checking, doctor), (inspecting, inspect)):
        command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        command.set_defaults(run=run)
    given = vars(parser.parse_args(arguments))
    return given.pop("run")(**given)
