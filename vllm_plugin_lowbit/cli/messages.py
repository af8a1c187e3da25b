"""What the commands print. Any of it may quote a file."""

import sys

from rich.console import Console

from vllm_plugin_lowbit.text import printable


def say(text: object) -> None:
    print(printable(text), flush=True)


def warn(text: object) -> None:
    if text:
        print(printable(text), file=sys.stderr)


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    return console
