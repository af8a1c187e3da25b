"""Keeps the types of the values that Gemma 4 writes without quotes.

vLLM's parser reads all as strings, and converts back only those whose schema names a plain type.
"""

import re
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.parser.gemma4 import STRING_DELIM

MARK = secrets.token_hex(8)
VALUE = r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
BARE = re.compile(rf"(?<=[:,\[])\s*({VALUE})(?=\s*(?:[,}}\]]|$))")


def keep_types(parser: Any) -> None:
    engine = parser._parser_engine
    engine._arg_converter = partial(_convert, engine._arg_converter)


def _convert(stock: Callable, raw_args: str, partial: bool) -> str:
    parts = raw_args.split(STRING_DELIM)
    parts[::2] = [BARE.sub(rf"{MARK}\1", part) for part in parts[::2]]
    return re.sub(rf'"{MARK}({VALUE})"', r"\1", stock(STRING_DELIM.join(parts), partial))
