"""Each kernel on small inputs, beside plain PyTorch. A trial raises if they differ."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats.base import noise
from vllm_plugin_lowbit.formats.rounding import SCHEMES, round_to_nearest
from vllm_plugin_lowbit.weight import QuantizedWeight

SIZE = 128
TOLERANCE = 0.05  # Of the largest result. Rounding activations costs a tenth of that.


def trials_for(device: torch.device) -> dict[str, Callable[[torch.device], None]]:
    products = {f"the {each} product": partial(_product, each) for each in (*SCHEMES, "bf16")}
    anywhere = {"the embedding": _embedding, "the gradient": _gradient, "the mixture": _experts}
    on_a_cpu = {
        "attention": _attention,
        "linear attention": _linear_attention,
        "the short convolution": _convolution,
        "Mamba-2": _state_space,
        "the adapter product": _adapter,
        "top-k sampling": _top_k,
    }
    return {**products, **anywhere, **(on_a_cpu if device.type == "cpu" else {})}


def _values(*shape: int) -> torch.Tensor:
    return noise(torch.Size(shape).numel()).view(shape)


def _weight(scheme: str = "int4") -> QuantizedWeight:
    values = _values(SIZE, SIZE) / SIZE**0.5
    return (
        round_to_nearest(values, scheme)
        if scheme in SCHEMES
        else QuantizedWeight(values.bfloat16())
    )


def _compare(actual: torch.Tensor, expected: torch.Tensor) -> None:
    error = float((actual.cpu().float() - expected).abs().max() / expected.abs().max())
    if not error < TOLERANCE:
        raise ArithmeticError(f"it is off by {error:.0%}")


def _product(scheme: str, device: torch.device) -> None:
    weight = _weight(scheme)
    packed = kernels.pack(weight, device)
    for tokens in (1, 70):
        x = _values(tokens, SIZE).half()
        _compare(kernels.linear(x.to(device), packed), x.float() @ weight.dequantize().T)


def _embedding(device: torch.device) -> None:
    weight, ids = _weight(), torch.tensor([77, 3])
    _compare(
        kernels.embedding(ids.to(device), kernels.pack(weight, device)), weight.dequantize()[ids]
    )


def _gradient(device: torch.device) -> None:
    weight, grad = _weight(), _values(3, SIZE)
    result = torch.ops.lowbit.linear_grad_input(grad.to(device), *kernels.pack(weight, device))
    _compare(result, grad @ weight.dequantize())


def _experts(device: torch.device) -> None:
    weights, x = [_weight("int8"), _weight()], _values(3, SIZE).half()
    stack = kernels.stack([kernels.pack(weight, device) for weight in weights])
    routes = torch.ones(3, 1, device=device), torch.ones(3, 1, dtype=torch.int32, device=device)
    dense = weights[1].dequantize()
    inner = x.float() @ dense.T
    out = kernels.moe(x.to(device), stack, stack, stack, *routes)
    _compare(out, (functional.silu(inner) * inner) @ dense.T)


def _one_sequence(tokens: int) -> tuple[torch.Tensor, ...]:
    return tuple(torch.tensor(each).int() for each in ([0, tokens], [tokens], [[0]]))


def _attention(device: torch.device) -> None:
    from vllm_plugin_lowbit.kernels import attention

    inputs, cache = _values(3, 20, 2, 32), torch.zeros(1, 2, 32, 64)
    (query, key, value), out = inputs, torch.zeros(20, 2, 32)
    attention.write_cache(cache, key, value, torch.arange(20))
    attention.paged_attention(out, query, cache, attention.Sequences(*_one_sequence(20)), scale=0.2)
    query, key, value = inputs.transpose(1, 2)
    expected = functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.2)
    _compare(out, expected.transpose(0, 1))


def _recur(rule: Any, inputs: torch.Tensor, gates: torch.Tensor | None) -> torch.Tensor:
    from vllm_plugin_lowbit.kernels.attention import Sequences

    states = torch.zeros(1, rule.rows * rule.columns)
    return rule.run(inputs, gates, Sequences(*_one_sequence(len(inputs))), states)


def _convolution(device: torch.device) -> None:
    from vllm_plugin_lowbit.kernels.recurrence import convolution

    inputs, filters = _values(5, 16), _values(16, 1, 3)
    expected = functional.conv1d(functional.pad(inputs.T, (2, 0)), filters, groups=16).T
    _compare(_recur(convolution(filters, None, silu=False), inputs, None), expected)


def _state_space(device: torch.device) -> None:
    """One head that forgets nothing, with steps of 1, is attention without a softmax."""
    from vllm_plugin_lowbit.kernels.recurrence import state_space

    inputs, zero = _values(5, 48), torch.zeros(1)
    out = _recur(state_space(zero, zero, zero, (1, 1), 1, 16, 16), inputs, torch.zeros(5, 1))
    values, keys, queries = inputs.chunk(3, 1)
    _compare(out, (queries @ keys.T).tril() @ values)


def _linear_attention(device: torch.device) -> None:
    """One head, with gates of zero: half is forgotten, and half is written."""
    from vllm_plugin_lowbit.kernels.recurrence import delta_rule

    inputs, zero = _values(5, 48), torch.zeros(1)
    out = _recur(delta_rule(zero, zero, 1, 16, 16), inputs, torch.zeros(5, 2))
    memory, expected = torch.zeros(16, 16), []
    for query, key, value in inputs.view(5, 3, 16):
        key, memory = key / key.norm(), memory / 2
        memory += key.outer(value - key @ memory) / 2
        expected.append(query @ memory / query.norm() / 4)
    _compare(out, torch.stack(expected))


def _adapter(device: torch.device) -> None:
    x, factors = _values(3, SIZE), _values(2, 1, 8, SIZE)
    product = torch.ops.lowbit.adapter_product(x, factors, torch.ones(3, dtype=torch.int64))
    _compare(product, x @ factors[1, 0].T)


def _top_k(device: torch.device) -> None:
    logits = _values(1, 500)
    expected = (logits >= logits.topk(7).values.min()).float()
    torch.ops.lowbit.keep_top_(logits, torch.tensor([7]).int(), None)
    _compare(logits.isfinite(), expected)
