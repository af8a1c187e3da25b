"""What torch asks of the operators on a GPU, and what they ask of their arguments."""

from dataclasses import replace

import pytest
import torch

from tests.support.experts import HIDDEN, expert, routes, stacks_of
from tests.support.weights import GPU_SCHEMES, integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.gpu import int4

MAKERS = {
    **{name: GPU_SCHEMES[name] for name in ("int4-g64-act-order", "int8", "e4m3-block", "fp16")},
    "e4m3-static": lambda *shape: replace(GPU_SCHEMES["e4m3-tensor"](*shape), input_scale=0.01),
}


def sample_arguments(device):
    data, layout = kernels.pack(integers(20, 64), device)
    x, bias = torch.randn(3, 64).half().to(device), torch.randn(20).to(device)
    nibbles = torch.zeros(2, 4, 8, dtype=torch.uint8, device=device)
    stack = kernels.stack([kernels.pack(integers(64, 64), device)] * 2)
    routing = (torch.rand(3, 1, device=device), torch.tensor([[0], [1], [0]], device=device))
    return {
        "linear": [x, data, layout, bias, True],
        "linear_grad_input": [x[:, :20], data, layout],
        "dequantize": [data, layout, torch.float16],
        "embedding": [torch.tensor([3, 19], device=device), data, layout, torch.float32],
        "moe": [x / 8, *routing, *stack, *stack, *stack, "silu", True],
        "dequant_int4": [nibbles, torch.rand(2, 4, 2, device=device), None, False],
        "cuda_w4a16": [x.new_empty(3, 20), None, x, data, int4.fields_of(layout), 8, bias],
    }


@pytest.mark.parametrize(
    "name", ["linear", "linear_grad_input", "dequantize", "embedding", "moe", "dequant_int4"]
)
def test_opcheck(name, device, monkeypatch):
    monkeypatch.undo()  # Poisoning would be traced.
    arguments = [list(a) if isinstance(a, tuple) else a for a in sample_arguments(device)[name]]
    torch.library.opcheck(getattr(torch.ops.lowbit, name).default, tuple(arguments))


@pytest.mark.usefixtures("_with_library")
@pytest.mark.parametrize(
    ("name", "index", "spoil", "message"),
    [
        ("linear", 0, lambda x: x[:, :63], "matrix of 64 columns"),
        ("linear", 0, lambda x: x.double(), "must be float32, float16 or bfloat16"),
        ("linear", 1, lambda data: data[:-1], "packed must have"),
        ("linear", 2, lambda layout: layout[:10], "not packed for a GPU"),
        ("linear", 3, lambda bias: bias[:19], "bias must have 20 elements"),
        ("moe", 0, lambda x: x[:, :32], "matrix of 64 columns"),
        ("moe", 10, lambda table: table.int(), "contiguous int64 pairs"),
        ("moe", 9, lambda data: data[:16], "must hold their bytes"),
        ("moe", 12, lambda name: "tanh", "unknown nonlinearity"),
        ("moe", 10, lambda table: table[:1], "do not fit each other"),
        ("dequant_int4", 1, lambda scales: scales[:, :3].contiguous(), "scales must be"),
        ("cuda_w4a16", 0, lambda out: out[:2], "same number of rows"),
        ("cuda_w4a16", 2, lambda x: x[:, 4:60], "aligned to 16 bytes"),
        ("cuda_w4a16", 2, lambda x: x.float(), "float16 or bfloat16"),
        ("cuda_w4a16", 3, lambda data: data[:-256], "the offset of zeros"),
        ("cuda_w4a16", 4, lambda fields: fields._replace(step=96), "step must divide"),
        ("cuda_w4a16", 5, lambda tile: 24, "not 24"),
    ],
)
def test_bad_arguments_are_refused(name, index, spoil, message, device):
    arguments = sample_arguments(device)[name]
    arguments[index] = spoil(arguments[index])
    with pytest.raises((RuntimeError, ValueError), match=message):
        getattr(torch.ops.lowbit, name)(*arguments)


def small_model(scheme, device):
    """A function of x with every operator in it, whose first product splits its columns."""
    make = MAKERS[scheme]
    first, table = (kernels.pack(make(*shape), device) for shape in ((HIDDEN, 1024), (9, HIDDEN)))
    stacks = stacks_of([expert(make) for _ in range(4)], device)
    weights, ids = (part.to(device) for part in routes(300, 4, 2))

    def model(x):
        hidden = kernels.linear(x, first) / (8192 if scheme == "int8" else 256)  # Fits fp16.
        mixed = kernels.moe(hidden, *stacks, weights[: len(x)], ids[: len(x)])
        return mixed, kernels.embedding(ids[: len(x), 0], table, x.dtype)

    return model


def assert_equal(actual, expected):
    assert all(part.any() for part in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("scheme", MAKERS)
def test_repeated_calls_give_the_same_bits(scheme, device):
    model, x = small_model(scheme, device), torch.randn(2, 1024).half().to(device)
    assert_equal(model(x), model(x))


@pytest.mark.hardware
@pytest.mark.parametrize("scheme", MAKERS)
@pytest.mark.parametrize("tokens", [2, 100, 300])
def test_a_cuda_graph_replays_on_new_inputs(scheme, tokens, device):
    """Capture fails on any wait for the GPU, and misses any launch on another stream."""
    model, x = small_model(scheme, device), torch.randn(tokens, 1024).half().to(device)
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_equal(out, model(x))


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.hardware)]
)
def test_one_graph_serves_any_batch(backend, device, monkeypatch):
    monkeypatch.undo()  # Poisoning would be traced.
    model = small_model("int4-g64-act-order", device)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for tokens, stance in ((3, "default"), (5, "fail_on_recompile")):
        x = torch.randn(tokens, 1024).half().to(device)
        with torch.compiler.set_stance(stance):
            assert_equal(compiled(x), model(x))


@pytest.mark.hardware
def test_every_gpu_runs_its_own_weights():
    weight, x = integers(40, 1024), torch.randn(3, 1024).half()
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        out = kernels.linear(x.to(device), kernels.pack(weight, device))
        expected = x.float() @ weight.dequantize().T
        torch.testing.assert_close(out.cpu().float(), expected, rtol=2e-3, atol=0.05)
    with pytest.raises(RuntimeError, match="on one GPU"):
        kernels.linear(x, kernels.pack(weight, "cuda"))
