"""The records of a file of chats, whether it is JSON Lines, one JSON array or Parquet."""

import codecs
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple


class Record(NamedTuple):
    place: str  # Such as "Line 3".
    parse: Callable[[], Any]
    is_of_table: bool = False


def records_in(file: Path) -> Iterator[Record]:
    data = file.read_bytes()
    if data.startswith(b"PAR1"):
        for number, row in enumerate(_rows_in(file, data), 1):
            yield Record(f"Row {number}", row.copy, is_of_table=True)
    elif data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        try:
            entries = _parse(data)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} is not one JSON array in UTF-8: {error}") from None
        for number, entry in enumerate(entries, 1):
            yield Record(f"Entry {number}", partial(lambda parsed: parsed, entry))
    else:
        for number, line in enumerate(data.splitlines(), 1):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield Record(f"Line {number}", partial(_parse, line))


def _parse(data: bytes) -> Any:
    return json.loads(data.decode("utf-8-sig"))


def _rows_in(file: Path, data: bytes) -> list[dict[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ImportError("Parquet needs pyarrow. Install it with: pip install pyarrow") from None
    try:
        return pyarrow.parquet.read_table(pyarrow.BufferReader(data)).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"{file} is truncated or damaged ({error}). Download it again.") from None
