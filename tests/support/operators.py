"""Valid arguments for every CPU operator."""

import torch

from tests.support import latent, recurrence
from tests.support.attention import make_batch
from tests.support.weights import integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.cpu import packing

# An operator may have further samples, under its name and a suffix.
RECURRENCES = {"recur": "delta_rule", "recur.scan": "state_space", "recur.taps": "silu_convolution"}


def trainable(*shape):
    return torch.randn(shape, requires_grad=True)


def sample_arguments():
    weight = integers(20, 64, shuffled=True)
    data, layout = kernels.pack(weight)
    batch = make_batch([20, 3])
    batch.cache.nan_to_num_()
    sequences = vars(batch.sequences([(15, 20), (0, 3)])).values()
    query, keys = torch.randn(8, 4, 64), torch.randn(2, 2, 64)
    options = (0.1, 0, 0.0, None, torch.randn(4))
    experts = [kernels.stack([kernels.pack(integers(64, 64))] * 2) for _ in range(3)]
    routes = (torch.rand(3, 1), torch.tensor([[0], [1], [0]]))
    mixture = (torch.randn(3, 64), *routes, *experts[0], *experts[1], *experts[2], "silu", True)
    down = kernels.pack(integers(64, 20))
    nibbles = torch.zeros(2, 4, 8, dtype=torch.uint8)
    latents = latent.make_layer([20, 3])
    cache = latents.batch.cache.nan_to_num_()
    paged = (cache, *vars(latents.batch.sequences([(15, 20), (0, 3)])).values())
    heads = (*latents.heads.keys, *latents.heads.values, False, latents.scale, 0, True)
    expanded = torch.tensor([[16, 19], [0, 0]], dtype=torch.int32)
    factors = torch.randn(2, 1, 4, 72) / 9, torch.randn(2, 1, 132, 4) / 9
    adapters = (*factors, torch.tensor([-1, -1, -1, -1, -1, 1, 0, -1]))
    panels = packing.prepare(weight)[0].panels
    in_and_out = torch.zeros(8, 3, 20), torch.randn(8, 3, 32)
    return {
        "latent_attention": (*in_and_out, *paged, *heads, expanded, None, *adapters),
        "choose_keys": (torch.zeros(8, 4), torch.randn(8, 5, 80), torch.randn(8, 5), *paged),
        "moe": mixture,
        "shared_moe": (*mixture, *kernels.pack(integers(20, 64)), data, layout, *down, 0.5),
        "dequant_int4": (nibbles, torch.rand(2, 4, 2), nibbles[:, :2, :2].contiguous(), False),
        "pack": (torch.empty(panels.nbytes, dtype=torch.uint8), *panels.arguments),
        "dequantize": (data, layout, torch.bfloat16),
        "embedding": (torch.tensor([3, 19]), data, layout, torch.float32),
        "linear": (trainable(3, 64), data, layout, trainable(20), True),
        "linear_grad_input": (trainable(3, 20), data, layout),
        "adapter_product": (torch.randn(3, 64), torch.randn(2, 1, 8, 64), torch.tensor([1, -1, 0])),
        **{
            name: recurrence.make_layer(rule).arguments([(0, 5), (0, 2)])
            for name, rule in RECURRENCES.items()
        },
        "keep_top_": (torch.randn(2, 9), torch.tensor([3, 9], dtype=torch.int32), torch.rand(2)),
        "search_int4_": (
            torch.zeros(10),
            torch.zeros(10).byte(),
            torch.randn(5, 64),
            torch.rand(64),
        ),
        "write_cache": (batch.cache, keys, keys, torch.tensor([5, 17])),
        "encoder_attention": (
            *(torch.randn(23, heads, size) for heads, size in ((4, 9), (4, 20), (2, 20), (2, 9))),
            *(torch.tensor([0, 20, 20, 23], dtype=torch.int32), 0.3, 5, 4.0, torch.randn(4, 7)),
        ),
        "paged_attention": (torch.zeros(8, 4, 64), query, batch.cache, *sequences, *options),
    }


def operator_names():
    names = torch._C._dispatch_get_all_op_names()
    return [name.removeprefix("lowbit::") for name in names if name.startswith("lowbit::")]


def sample_names():
    return list(dict.fromkeys([*operator_names(), *RECURRENCES]))
