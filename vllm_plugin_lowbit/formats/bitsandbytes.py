"""bitsandbytes: NF4 and FP4, with plain or nested scales, and LLM.int8.

Four-bit layers are stored flat, in blocks that know no rows. They are given rows before a model's
code sees them, since that may cut or reorder a layer's outputs.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from vllm_plugin_lowbit.formats.base import Format, HfConfig, Scheme, Tensors, noise, sliding
from vllm_plugin_lowbit.formats.integers import IntegerScheme
from vllm_plugin_lowbit.formats.rounding import is_router
from vllm_plugin_lowbit.formats.settings import is_listed
from vllm_plugin_lowbit.formats.stored import StoredMatrix
from vllm_plugin_lowbit.weight import FLOAT_DTYPES, Grid, QuantizedWeight, ceil_div

NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
FP4 = tuple(sign * value / 12 for sign in (1, -1) for value in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
TABLES = {"nf4": NF4, "fp4": FP4}
STATE = "weight.quant_state.bitsandbytes__"
PLAIN = ("weight", "weight.absmax", "weight.quant_map")
NESTED = ("weight.nested_absmax", "weight.nested_quant_map")


class State(BaseModel, extra="forbid"):
    """The JSON that a layer keeps in a tensor of bytes."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: PositiveInt
    shape: tuple[PositiveInt, PositiveInt]
    dtype: str
    nested_blocksize: PositiveInt | None = None
    nested_dtype: str | None = None
    nested_offset: FiniteFloat = 0


@dataclass(frozen=True)
class FourBits(Scheme):
    """Codes two to a byte, the first in the high half, and an fp32 scale for each group."""

    kind: str

    @property
    def required(self) -> tuple[str, ...]:
        return (f"weight_{self.kind}", "weight_absmax")

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        rows, columns = matrix.rows, matrix.columns
        pairs = matrix.get(self.required[0], (rows, columns // 2), [torch.uint8], "of 4 bits")
        groups = matrix.tensors["weight_absmax"].shape[-1]
        codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1)
        return self._weight(codes, matrix.scales("weight_absmax", (rows, groups)))

    def dummy(self, rows: int, columns: int) -> QuantizedWeight:
        codes = sliding((noise(rows + columns) * 100).long().remainder(16).byte(), rows)
        shape = (rows, columns // math.gcd(columns, 64))
        return self._weight(codes, torch.full(shape, 2 * columns**-0.5, dtype=torch.float32))

    def _weight(self, codes: torch.Tensor, scales: torch.Tensor) -> QuantizedWeight:
        grid = Grid(scales, 1, codes.shape[1] // scales.shape[1])
        return QuantizedWeight(codes, 4, TABLES[self.kind], (grid,))


class EightBits(IntegerScheme):
    """LLM.int8 keeps the largest magnitude of each row. Its outliers are only in activations."""

    required = ("weight", "SCB")
    optional = ("weight_format",)

    def read(self, matrix: StoredMatrix) -> QuantizedWeight:
        self.changes_nothing(matrix, "weight_format")
        signed = matrix.get("weight", (matrix.rows, matrix.columns), [torch.int8])
        scales = matrix.scales("SCB", [matrix.rows]).float() / 127
        return self.weight(signed.view(torch.uint8) + self.midpoint, scales[:, None], None)

    def changes_nothing(self, matrix: StoredMatrix, suffix: str) -> bool:
        if suffix in matrix.tensors and matrix.tensors[suffix].any():
            fix = "Save the model again with a current bitsandbytes."
            raise matrix.error(suffix, "says that the weight is tiled for one kind of GPU", fix)
        return True


class BitsAndBytes(Format):
    quant_method = "bitsandbytes"
    suffixes: ClassVar = {
        **{f"weight_{part}": 0 for part in (*TABLES, "absmax")},
        "SCB": 0,
        "weight_format": None,
    }
    # Each layer's own tensors say how it is stored. The rest is about computing.
    harmless = """
        _load_in_4bit _load_in_8bit load_in_4bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
        bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
        llm_int8_threshold
    """

    load_in_8bit: bool = False
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "fp4"
    llm_int8_skip_modules: list[str] | None = None

    def scheme_for(self, layer: str) -> Scheme:
        return EightBits(8, -1, True) if self.load_in_8bit else FourBits(self.bnb_4bit_quant_type)

    def scheme_of(self, matrix: StoredMatrix) -> Scheme:
        kinds = [kind for kind in TABLES if f"weight_{kind}" in matrix.tensors]
        return FourBits(kinds[0]) if kinds else super().scheme_of(matrix)

    def lists_as_skipped(self, layer: str) -> bool:
        return is_listed(layer, self.llm_int8_skip_modules)

    def standardized(self, tensors: Tensors, model_config: HfConfig) -> Tensors:
        waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors:
            layer, found, rest = name.rpartition(".weight")
            is_flat = rest == "" and tensor.shape[1:] == (1,)
            if not found or not (is_flat or rest.startswith(".")):
                yield name, tensor
                continue
            waiting[layer][f"weight{rest}"] = tensor
            matrix = StoredMatrix(layer, 0, 0, waiting[layer])
            if (state := _state_of(matrix)) and not _missing(matrix, state):
                del waiting[layer]
                yield from _with_rows(matrix, state)
        for layer, own in waiting.items():
            matrix = StoredMatrix(layer, 0, 0, own)
            if own.keys() != {"weight"}:
                absent = _missing(matrix, _state_of(matrix))[0]
                raise matrix.error(absent, "is missing from the checkpoint")
            yield f"{layer}.weight", own["weight"]  # It may just have one column.


def _state_of(matrix: StoredMatrix) -> State | None:
    for suffix in (STATE + kind for kind in TABLES if STATE + kind in matrix.tensors):
        text = matrix.get(suffix, [matrix.tensors[suffix].numel()], [torch.uint8])
        try:
            return State.model_validate_json(bytes(text.tolist()))
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"])) or "its JSON"
            problem = f"does not describe a 4-bit matrix ({key}: {first['msg']})"
            raise matrix.error(suffix, problem) from None
    return None


def _missing(matrix: StoredMatrix, state: State | None) -> list[str]:
    if state is None:
        return [f"{STATE}*"]
    return [suffix for suffix in _suffixes(state) if suffix not in matrix.tensors]


def _suffixes(state: State) -> tuple[str, ...]:
    return (*PLAIN, STATE + state.quant_type, *(NESTED if state.nested_blocksize else ()))


def _with_rows(matrix: StoredMatrix, state: State) -> Tensors:
    rows, columns = matrix.rows, matrix.columns = state.shape
    for suffix in matrix.tensors.keys() - _suffixes(state):
        raise matrix.error(suffix, "would be left unused, since the layer's state has no such part")
    table = matrix.get("weight.quant_map", [16], FLOAT_DTYPES).tolist()
    if not math.dist(table, TABLES[state.quant_type]) < 0.01:  # It may have been saved in bf16.
        raise matrix.error("weight.quant_map", f"does not hold the values of {state.quant_type}")
    pairs = matrix.tensors["weight"].flatten().view(torch.uint8)  # Whatever quant_storage was.
    if columns % 2 or len(pairs) != rows * columns // 2:
        problem = f"has {len(pairs)} bytes, which are not {rows} whole rows of {columns} codes"
        raise matrix.error("weight", problem)
    # Where a block runs on into the next row, smaller groups repeat its scale.
    group = math.gcd(columns, state.blocksize)
    scales = _scales(matrix, state)[torch.arange(0, rows * columns, group) // state.blocksize]
    scheme = FourBits(state.quant_type)
    parts = pairs.view(rows, -1), scales.view(rows, -1)
    tensors = dict(zip(scheme.required, parts, strict=True))
    if is_router(matrix.name):
        weight = scheme.read(StoredMatrix(matrix.name, rows, columns, tensors))
        tensors = {"weight": weight.dequantize()}
    return [(f"{matrix.name}.{suffix}", tensor) for suffix, tensor in tensors.items()]


def _scales(matrix: StoredMatrix, state: State) -> torch.Tensor:
    """One for each block, in the fp32 arithmetic by which bitsandbytes undoes the nesting."""
    blocks = ceil_div(matrix.rows * matrix.columns, state.blocksize)
    scheme = f"in blocks of {state.blocksize}"
    if state.nested_blocksize is None:
        return matrix.scales("weight.absmax", [blocks], scheme).float()
    codes = matrix.get("weight.absmax", [blocks], [torch.uint8], scheme)
    table = matrix.scales("weight.nested_quant_map", [256]).float()
    runs = ceil_div(blocks, state.nested_blocksize)
    outer = matrix.scales("weight.nested_absmax", [runs], scheme).float()
    outer = outer[torch.arange(blocks) // state.nested_blocksize]
    return table[codes.int()] * outer + state.nested_offset
