"""The few integers that describe a packed weight. csrc/cpu/layout.h gives their meaning."""

from typing import NamedTuple

import torch

PANEL_ROWS = 16
CHUNK_COLUMNS = 32
SLAB_COLUMNS = 256

INTEGER_CODE = 0
TABLE_CODE = 1
TABLE_CODES = {torch.uint8: TABLE_CODE, torch.float32: 7}
FLOAT_CODES = {
    torch.float8_e4m3fn: 2,
    torch.float8_e5m2: 3,
    torch.float16: 4,
    torch.bfloat16: 5,
    torch.float32: 6,
}
NO_SCALES = 0
SCALE_TYPES = {
    torch.float8_e4m3fn: 1,
    torch.float8_e8m0fnu: 2,
    torch.float16: 3,
    torch.bfloat16: 4,
    torch.float32: 5,
}
INNER_TYPES = {torch.int8: 6, torch.uint8: 7}
HIGH_NIBBLE = 8


class Layout(NamedTuple):
    rows: int
    inputs: int
    columns: int
    code: int
    value_bits: int
    step: int
    scale_type: int
    has_zeros: int
    zero: int
    has_column_map: int
    minimum_type: int
