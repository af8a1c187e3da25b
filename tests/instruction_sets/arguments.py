"""Tensors and weights as run_kernel.cpp takes them."""

import torch

from tests.support import recurrence
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.cpu.packing import entry_words

CACHE_TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


def rows(tensor):
    return tensor, tensor.dtype, tensor.stride(0)


def heads(tensor):
    return *rows(tensor), tensor.stride(1)


def weight_arguments(packed, book=None):
    data, layout = packed
    if not layout.codebook:
        return *map(int, layout), data
    high_bits = book.index_bits - 8 + (book.width == 8 and book.index_bits % 2)
    entries = torch.nn.functional.pad(entry_words(book).int(), (0, 1 << 14))
    return *map(int, layout), entries, high_bits, int(book.width == 4), int(book.has_signs), data


def assert_nearly_equal(actual, expected):
    """The generic path does not fuse a multiplication with its addition."""
    rounding = torch.finfo(expected.dtype).eps
    torch.testing.assert_close(actual, expected, rtol=rounding, atol=4e-6 * expected.abs().max())


def sequences(batch, spans):
    return len(spans), *vars(batch.sequences(spans)).values(), batch.block_table.stride(0)


def pages(cache, key_size, value_size, is_latent=False):
    layout = *cache.stride()[:2], *cache.shape[:3], key_size, value_size
    return cache, CACHE_TYPES.index(cache.dtype), *layout, int(is_latent)


def assert_same_product(run_kernel, weight, x, activations="auto"):
    packed, bias = kernels.pack(weight), torch.linspace(-1, 1, weight.out_features)
    out = x.new_full((len(x), len(bias)), torch.nan)
    operands = *rows(x), *rows(bias), *rows(out)
    stored = weight_arguments(packed, weight.codebook)
    run_kernel("linear", *stored, *operands, len(x), int(activations == "auto"))
    assert_nearly_equal(out, kernels.linear(x, packed, bias, activations=activations))
    return out


def assert_same_recurrence(run_kernel, rule):
    """On a long sequence whose last tokens are drafts, and on a short one."""
    layer = recurrence.make_layer(rule)
    out, inputs, gates, *table, states = layer.arguments([(0, recurrence.LENGTH), (0, 3)])[:7]
    settings = recurrence.RULES.index(rule), *layer.rule[2:], layer.rule.weights
    matrices = *rows(states), *rows(inputs), *rows(inputs if gates is None else gates), *rows(out)
    run_kernel("recurrence", *settings, *matrices, 2, *table, 1, torch.tensor([5, 0]).int())
    torch.testing.assert_close(out, torch.cat([layer.expected(0), layer.expected(1)[:3]]))
