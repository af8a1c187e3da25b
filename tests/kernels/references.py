"""Each CPU operator in plain torch, on the same arguments. One that has no answer raises."""

import torch
from torch.nn import functional

from tests.support import attention, latent, recurrence
from tests.support.experts import FUNCTIONS
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.kernels.cpu.packing import parse_layouts
from vllm_plugin_lowbit.kernels.operators import ExpertLayer

KEY_PANEL = MEMORY_COLUMNS = 16


def dense(data, fields):
    """Other tests compare `dequantize` with the weight that was packed."""
    (layout,) = parse_layouts(fields)
    data = data.reshape(native.packed_bytes(layout))
    return torch.ops.lowbit.dequantize(data, layout, torch.float32).double()


def take(table, indices):
    """torch would count a negative index from the end."""
    assert (indices >= 0).all()
    return table[indices.long()]


def dense_panels(panels, fields):
    """With the columns in their packed order."""
    (layout,) = parse_layouts(fields)
    header = torch.zeros(native.header_bytes(layout), dtype=torch.uint8)
    header.view(torch.int32)[-layout.columns :] = torch.arange(layout.columns)
    return dense(torch.cat([header, panels.flatten()]), fields)


def pack(panels, fields, codes, sources, row_scales, scales, zeros, *rest):
    """What `dense_panels` must find, for int4 in one field, with fp16 scales and zero points."""
    (layout,), (*_, row_places, (column_places,), _, flip) = parse_layouts(fields), rest
    sources = sources.reshape(layout.columns).long()
    scales, zeros = (
        grid.reshape(layout.rows, -1).double().repeat_interleave(layout.group_size, 1)
        for grid in (scales.view(torch.float16), zeros)
    )
    bits = row_places.reshape(layout.rows, 1) + column_places[sources]
    codes = (take(codes.flatten(), bits // 8) >> bits % 8 ^ flip) % 16 * (sources >= 0)
    return (codes - zeros) * scales * row_scales.reshape(layout.rows, 1)


def search_int4_(scales, zeros, values, importance):
    groups, importance = values.double().view(-1, 1, 32), importance.double().view(-1, 1, 32)
    weights = importance[torch.arange(len(groups)) % len(importance)]
    low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    steps = (high - low) / torch.arange(13.5, 17.1, 0.125).repeat_interleave(2)[:, None]
    below = (7 - (high + low) / 2 / steps).round()
    points = (below + torch.arange(steps.shape[1])[:, None] % 2).clamp(0, 15)
    codes = (groups / steps).round().clamp(-points, 15 - points)
    fitted = (weights * groups * codes).sum(2, True) / (weights * codes**2).sum(2, True)
    best = (weights * (groups - fitted * codes) ** 2).sum(2, True).argmin(1, True)
    scales.view(-1).copy_(fitted.gather(1, best).flatten())
    zeros.view(-1).copy_(points.gather(1, best).flatten())


def dequantize(data, layout, dtype):
    return dense(data, layout)


def embedding(ids, data, layout, dtype):
    return take(dense(data, layout), ids.flatten())


def linear(x, data, layout, bias, quantize):
    weight = dense(data, layout)
    return x.double() @ weight.T + (0 if bias is None else bias.reshape(len(weight)))


def linear_grad_input(grad, data, layout):
    return grad.double() @ dense(data, layout)


def adapter_product(x, stacked, slots):
    slots = slots.reshape(len(x))
    factors = stacked.double().squeeze(1)[slots.clamp(min=0)] * (slots >= 0)[:, None, None]
    return torch.einsum("trc,tc->tr", factors, x.double())


def dequant_int4(qweight, scales, zeros, signed):
    (experts, rows, pairs), groups = qweight.shape, scales.shape[2]
    assert scales.shape[:2] == (experts, rows)
    codes = torch.stack([qweight & 15, qweight >> 4], 3).double()
    codes = codes.view(experts, rows, groups, 2 * pairs // groups)
    offsets = 16 * (codes >= 8) if signed else 8
    if zeros is not None:
        assert not signed
        assert zeros.shape == (experts, (rows + 1) // 2, groups)
        offsets = torch.stack([zeros & 15, zeros >> 4], 2).flatten(1, 2)[:, :rows, :, None]
    return ((codes - offsets) * scales[..., None]).flatten(2)


def matrix_of(stack, number):
    data, table, layouts = stack
    offset, index = table.reshape(-1, 2)[number].tolist()
    assert min(offset, index) >= 0
    layout = parse_layouts(layouts)[index]
    return dense(data.flatten()[offset:][: native.packed_bytes(layout)], layout)


def moe(x, weights, ids, *arguments):
    layer, out = ExpertLayer.of(arguments), torch.zeros(x.shape, dtype=torch.float64)

    for token, (row, chosen) in enumerate(zip(x.double(), ids, strict=True)):
        for expert, share in zip(chosen, weights.reshape(ids.shape)[token], strict=True):
            if expert >= 0 and layer.up.table[expert, 0] >= 0:
                gate, up = (matrix_of(stack, expert) @ row for stack in (layer.gate, layer.up))
                inner = FUNCTIONS[layer.nonlinearity](gate) * up
                out[token] += share * (matrix_of(layer.down, expert) @ inner)
    return out


def shared_moe(x, *arguments):
    *shared, weight = arguments[13:]
    gate, up, down = map(dense, shared[::2], shared[1::2])
    inner = functional.silu(x.double() @ gate.T) * (x.double() @ up.T)
    return moe(x, *arguments[:13]) + weight * inner @ down.T


def keep_top_(logits, top_k, top_p):
    for index, row in enumerate(logits):
        values, order = row.double().sort(descending=True, stable=True)
        if top_k is not None:
            assert (top_k > 0).all()
            values[top_k.reshape(len(logits))[index] :] = -torch.inf
        if top_p is not None:
            weights = values.softmax(0)
            values[weights.cumsum(0) - weights >= top_p.reshape(len(logits))[index]] = -torch.inf
        row[order] = values.float()


def places_in(cache, slots, key_size, value_size):
    """Views of a cache's keys and values, and the index of the slots in both."""
    blocks, heads, block_size, width = cache.shape
    panels = (blocks, heads, block_size // KEY_PANEL)
    index = slots // block_size, slice(None), slots % block_size // KEY_PANEL, slots % KEY_PANEL
    if width == key_size:
        keys = cache.view(*panels, KEY_PANEL, key_size)
        return keys, keys[..., :value_size], index
    pages = cache.view(blocks, heads, -1)
    values, keys = pages.split([block_size * value_size, block_size * key_size], 2)
    keys = keys.view(*panels, key_size, KEY_PANEL).transpose(3, 4)
    return keys, values.view(*panels, KEY_PANEL, value_size), index


def write_cache(cache, keys, values, slots):
    assert keys.shape[:2] == values.shape[:2] == (slots.numel(), cache.shape[1])
    slots, is_written = slots[slots >= 0], slots.flatten() >= 0
    cached_keys, cached_values, index = places_in(cache, slots, keys.shape[2], values.shape[2])
    cached_keys[index] = keys[is_written].to(cache.dtype)
    cached_values[index] = values[is_written].to(cache.dtype)


def sequences_in(tokens, starts, lengths, table):
    """The tokens, the length and the blocks of each."""
    starts = starts.flatten().tolist()
    assert (starts[0], starts[-1]) == (0, tokens)
    return zip(map(slice, starts, starts[1:]), lengths.flatten().tolist(), table, strict=True)


def paged_attention(out, query, cache, starts, lengths, table, scale, window, cap, slopes, sinks):
    assert out.shape[:2] == query.shape[:2]
    block_size, sinks = cache.shape[2], None if sinks is None else sinks.reshape(out.shape[1])
    for tokens, length, blocks in sequences_in(len(query), starts, lengths, table):
        positions = torch.arange(length)
        slots = take(blocks, positions // block_size) * block_size + positions % block_size
        assert (slots >= 0).all()
        keys, values, index = places_in(cache, slots, query.shape[2], out.shape[2])
        earlier = query.new_zeros(length - len(query[tokens]), *query.shape[1:])
        operands = torch.cat([earlier, query[tokens]]), keys[index], values[index]
        out[tokens] = attention.reference(*operands, scale, window, cap, slopes, sinks)[
            len(earlier) :
        ]


def encoder_attention(out, query, keys, values, starts, scale, window, cap, biases=None):
    assert out.shape[:2] == query.shape[:2]
    group, ends = query.shape[1] // keys.shape[1], starts.flatten().tolist()
    for own in map(slice, ends, ends[1:]):
        k, v = (each[own].double().repeat_interleave(group, 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query[own].double(), k) * scale
        distances = torch.arange(len(k)) - torch.arange(len(k))[:, None]
        if biases is not None:
            reach = biases.shape[1] // 2
            scores += biases[:, distances.clamp(-reach, reach) + reach]
        scores = cap * (scores / cap).tanh() if cap else scores
        scores = scores.masked_fill(distances.abs() >= (window or len(k)), -torch.inf)
        out[own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def latents_in(tokens, cache, *sequences):
    """The tokens and the cached latents of each sequence."""
    for own, length, blocks in sequences_in(tokens, *sequences):
        positions = torch.arange(length)
        pages = blocks[positions // cache.shape[2]]
        yield own, take(cache.squeeze(1), pages)[positions, positions % cache.shape[2]]


def latent_attention(out, query, cache, starts, lengths, table, *layer):
    turned, scale, window, _, _, chosen, a, b, slots = layer[6:]
    keys, values = (
        torch.stack([matrix_of(stack, head) for head in range(stack[1].numel() // 2)])
        for stack in (layer[:3], layer[3:6])
    )
    both = torch.cat([keys.mT if turned else keys, values], 1)
    assert out.shape == (len(query), *values.shape[:2])
    changes = (b.double() @ a.double()).view(-1, *both.shape)
    slots = slots.reshape(len(query))
    adapted = both + changes[slots.clamp(min=0)] * (slots >= 0).view(-1, 1, 1, 1)
    for own, latents in latents_in(len(query), cache, starts, lengths, table):
        halves = adapted[own].split([both.shape[1] - values.shape[1], values.shape[1]], 2)
        out[own] = latent.reference(query[own], latents, *halves, scale, window, chosen)


def choose_keys(chosen, query, weights, cache, *sequences):
    assert len(chosen) == len(query) == len(weights)
    for own, keys in latents_in(len(query), cache, *sequences):
        chosen[own] = latent.best_keys(query[own], weights[own], keys, chosen.shape[1])


def recur(out, inputs, gates, starts, lengths, table, states, rule, weights, groups, *shape):
    heads, rows, columns = shape
    assert len(out) == len(inputs)
    for tokens, length, (block, *_) in sequences_in(len(inputs), starts, lengths, table):
        assert block >= 0
        assert length >= tokens.stop - tokens.start
        strips = states[block].view(heads, -1, rows, MEMORY_COLUMNS).transpose(1, 2)
        state = strips.reshape(shape).double()
        if length == tokens.stop - tokens.start:
            state.zero_()
        operands = inputs[tokens], None if gates is None else gates[tokens], state
        out[tokens] = torch.stack(list(recurrence.by_token(rule, *operands, weights, groups)))
        strips.copy_(state.view(heads, rows, columns // MEMORY_COLUMNS, MEMORY_COLUMNS))
