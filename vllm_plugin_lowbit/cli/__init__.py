"""The `lowbit` command."""

import argparse
from collections.abc import Sequence

from vllm_plugin_lowbit.cli.doctor import doctor


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lowbit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("doctor", help="check that the plugin will work here").set_defaults(
        run=doctor
    )
    return parser.parse_args(arguments).run()
