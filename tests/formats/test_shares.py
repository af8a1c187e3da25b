"""A rank unpacks only its share of a matrix of integers."""

import random
from unittest import mock

import pytest
import torch

from tests.support import writers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import StoredMatrix, fields, format_from_config
from vllm_plugin_lowbit.weight import unpacked

ROWS, COLUMNS = 96, 512


def stored(kind, bits, shuffled):
    rounded = writers.rounded(torch.randn(ROWS, COLUMNS), bits, shuffled=shuffled)
    if kind == "awq":
        return writers.awq_config(), writers.awq(rounded)
    if kind == "gptq":
        return writers.gptq_config(bits, desc_act=shuffled), writers.gptq(rounded)
    order = {"actorder": "group"} if shuffled else {}
    group = writers.config_group(bits, symmetric=False, **order)
    return writers.compressed_config(group), writers.compressed(rounded, False, shuffled)


@pytest.mark.parametrize(
    ("kind", "bits", "shuffled"),
    [
        ("awq", 4, False),
        *(("gptq", bits, shuffled) for bits in (2, 3, 4, 8) for shuffled in (False, True)),
        *(("compressed", 4, shuffled) for shuffled in (False, True)),
    ],
)
def test_any_share_has_the_values_of_the_whole(kind, bits, shuffled):
    config, tensors = stored(kind, bits, shuffled)
    format_, draw = format_from_config(config), random.Random(0)
    whole, packed = (
        format_.read(StoredMatrix("a.q_proj", ROWS, COLUMNS, tensors, will_be_cut))
        for will_be_cut in (False, True)
    )
    for _ in range(20):
        rows, columns = (sorted(draw.sample(range(size + 1), 2)) for size in (ROWS, COLUMNS))
        order = torch.randperm(rows[1] - rows[0])[: draw.choice([3, ROWS])]
        expected, share = (w.slice_rows(*rows).slice_columns(*columns) for w in (whole, packed))
        assert torch.equal(unpacked(share).dequantize(), expected.dequantize())
        found = unpacked(share.take_rows(order))
        assert torch.equal(found.dequantize(), expected.take_rows(order).dequantize())
        for stored_codes, plain in ((share, expected), (share.take_rows(order), found)):
            assert torch.equal(kernels.pack(stored_codes).data, kernels.pack(plain).data)
        assert torch.equal(kernels.dequantize(kernels.pack(share)), expected.dequantize())
    with mock.patch.object(fields, "unpack_fields", wraps=fields.unpack_fields) as unpacking:
        unpacked(packed.slice_columns(64, 128))
    words = sum(call.args[0].numel() for call in unpacking.call_args_list)
    assert words * 32 // bits <= ROWS * (COLUMNS if shuffled and bits == 3 else 64)
