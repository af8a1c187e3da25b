"""Random experts, and what a plain loop makes of them."""

import torch
import torch.nn.functional as F

from vllm_plugin_lowbit import kernels

HIDDEN, INNER = 160, 72
FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


def expert(make):
    return make(INNER, HIDDEN), make(INNER, HIDDEN), make(HIDDEN, INNER)


def routes(tokens, experts, chosen):
    return torch.rand(tokens, experts).topk(chosen)


def stacks_of(experts, device="cpu"):
    return [kernels.stack([e and kernels.pack(e[i], device) for e in experts]) for i in range(3)]


def by_loop(x, experts, weights, ids, function=F.silu, gated=True):
    out = torch.zeros(x.shape, dtype=torch.float64)
    for index, projections in enumerate(experts):
        if projections is not None:
            gate, up, down = (weight.dequantize(torch.float64) for weight in projections)
            inner = x.double() @ up.T
            inner = function(x.double() @ gate.T) * inner if gated else function(inner)
            out += (weights * (ids == index)).sum(1, keepdim=True) * (inner @ down.T)
    return out


def as_gpt_oss(x, experts, weights, ids, biases):
    out = 0
    for index, projections in enumerate(experts):
        dense = [weight.dequantize(torch.float64) for weight in projections]
        gate, up, down = zip(
            dense, biases[index].double().split([INNER, INNER, HIDDEN]), strict=True
        )
        opening = F.linear(x.double(), *gate).clamp(max=7)
        inner = F.silu(1.702 * opening) / 1.702 * (F.linear(x.double(), *up).clamp(-7, 7) + 1)
        out = out + (weights * (ids == index)).sum(1, keepdim=True) * F.linear(inner, *down)
    return out


def assert_runs_gpt_oss(make, device="cpu"):
    """With its gradients. Some of the inner values are clamped, and some are not."""
    experts, biases = [expert(make) for _ in range(3)], torch.randn(3, 2 * INNER + HIDDEN)
    spread = 7 / experts[0][0].dequantize().norm(dim=1).mean()
    x, (weights, ids) = torch.randn(5, HIDDEN).mul(spread).requires_grad_(), routes(5, 3, 2)
    options = {
        "nonlinearity": "clamped_swiglu",
        "activations": "float",
        "biases": biases.to(device),
    }
    routing = weights.to(device), ids.to(device)
    out = kernels.moe(x.to(device), *stacks_of(experts, device), *routing, **options).cpu()
    expected = as_gpt_oss(x, experts, weights, ids, biases)
    assert_close(out, expected, 2e-5)
    assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (out, expected)), 1e-4)


def assert_close(actual, expected, share):
    """Every element, to a share of its row's largest."""
    actual, expected = actual.flatten(1), expected.flatten(1)
    assert ((actual - expected).abs() <= share * expected.abs().amax(1, keepdim=True)).all()


def assert_dequantizes_int4(dtype, kind, rows, columns, groups, device="cpu"):
    codes = torch.randint(16, (3, rows, columns), dtype=torch.uint8)
    zeros = torch.randint(16, (3, rows + rows % 2, groups), dtype=torch.uint8)
    scales = torch.randn(3, groups, rows).to(dtype).transpose(1, 2)
    offsets = {
        "zeros": zeros[:, :rows].repeat_interleave(columns // groups, 2),
        "no zeros": 8,
        "signed": 16 * (codes >= 8),
    }
    expected = (codes.float() - offsets[kind]) * scales.repeat_interleave(columns // groups, 2)
    packed_zeros = zeros[:, 0::2] | zeros[:, 1::2] << 4 if kind == "zeros" else None
    qweight = codes[..., 0::2] | codes[..., 1::2] << 4
    tensors = (t if t is None else t.to(device) for t in (qweight, scales, packed_zeros))
    out = kernels.dequant_int4(*tensors, signed=kind == "signed")
    assert torch.equal(out.cpu(), expected.to(dtype))


INT4_SHAPES = [(6, 256, 2), (5, 30, 10), (4, 2400, 8), (2, 2050, 2050), (0, 8, 1)]
