import pytest
import torch

from tests.support.experts import (
    FUNCTIONS,
    HIDDEN,
    assert_close,
    assert_runs_gpt_oss,
    by_loop,
    expert,
    routes,
    stacks_of,
)
from tests.support.weights import GPU_SCHEMES, integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.kernels.gpu import tiling
from vllm_plugin_lowbit.kernels.gpu.triton_kernels.routing import sort_routes

FP16_SHARE = 3e-3  # Three stored results and the weights are each rounded.


def mix(x, experts, weights, ids, device, gated=True, **options):
    gate, up, down = stacks_of(experts, device)
    routing = (weights.to(device), ids.to(device))
    return kernels.moe(x.to(device), gate if gated else None, up, down, *routing, **options).cpu()


def inputs(tokens):
    return torch.randn(tokens, HIDDEN).div(8).half()


@pytest.mark.parametrize(
    "scheme", ["int4", "int4-g64-act-order", "int4-minimums", "int5", "mxfp4", "e4m3-block", "fp16"]
)
def test_schemes(scheme, device):
    experts, x = [expert(GPU_SCHEMES[scheme]) for _ in range(4)], inputs(7)
    weights, ids = routes(7, 3, 2)  # The last expert gets no tokens.
    assert_close(
        mix(x, experts, weights, ids, device), by_loop(x, experts, weights, ids), FP16_SHARE
    )


@pytest.mark.usefixtures("_either_install")
@pytest.mark.parametrize("tokens", [0, 1, 20, 70])
def test_tile_sizes(tokens, device):
    experts, x = [expert(integers) for _ in range(2)], inputs(tokens)
    weights, ids = routes(tokens, 2, 2)
    out = mix(x, experts, weights, ids.int(), device)
    assert_close(out, by_loop(x, experts, weights, ids), FP16_SHARE)


@pytest.mark.parametrize("nonlinearity", FUNCTIONS)
@pytest.mark.parametrize("gated", [True, False])
def test_nonlinearities(nonlinearity, gated, device):
    experts, x = (
        [expert(GPU_SCHEMES["fp32"])],
        torch.randn(2, HIDDEN) * torch.tensor([[0.05], [30]]),
    )
    weights, ids = routes(2, 1, 1)
    out = mix(x, experts, weights, ids, device, gated, nonlinearity=nonlinearity)
    assert_close(out, by_loop(x, experts, weights, ids, FUNCTIONS[nonlinearity], gated), 2e-5)


@pytest.mark.parametrize("splits", [1, 2])
def test_mixed_schemes_absent_experts_and_padding(splits, device, monkeypatch):
    monkeypatch.setattr(tiling, "split_count", lambda *_: splits)
    names = ["int4-g64-act-order", None, "int3", "int4-g128-symmetric", "e5m2-channel"]
    experts, x = [name and expert(GPU_SCHEMES[name]) for name in names], inputs(4)
    weights, ids = torch.rand(4, 2), torch.tensor([[0, 1], [2, 3], [-1, 4], [-1, -1]])
    assert_close(
        mix(x, experts, weights, ids, device), by_loop(x, experts, weights, ids), FP16_SHARE
    )


def test_an_expert_that_does_not_exist_or_is_not_whole_gives_nans(device):
    gate, up, _ = stacks_of([expert(integers)] * 2, device)
    down = stacks_of([expert(integers), None], device)[2]
    routing = (torch.ones(3, 1, device=device), torch.tensor([[0], [1], [2]], device=device))
    out = kernels.moe(inputs(3).to(device), gate, up, down, *routing)
    assert out.isnan().sum(1).tolist() == [0, HIDDEN, HIDDEN]


@pytest.mark.parametrize(
    ("ids", "experts"),
    [
        (lambda: torch.randint(-1, 6, (2500,)), 5),
        (lambda: torch.arange(7).repeat_interleave(17), 7),  # The most tiles that there can be.
        (lambda: torch.tensor([39, 0]), 40),
    ],
)
def test_every_route_gets_one_slot_in_its_experts_tile(ids, experts, device):
    ids = ids()
    _, slots, owners = (part.cpu() for part in sort_routes(ids.to(device), experts, 16))
    is_used = slots >= 0
    assert slots[is_used].sort().values.equal(((ids >= 0) & (ids < experts)).nonzero()[:, 0].int())
    assert (ids[slots] == owners[:, None])[is_used].all()
    assert torch.equal(owners >= 0, is_used.any(1))


@pytest.mark.hardware
@pytest.mark.parametrize("scheme", ["int4", "e4m3-block"])
@pytest.mark.parametrize("tokens", [1, 3000])
def test_384_experts_of_which_8_are_chosen(scheme, tokens, device):
    experts, x = [expert(GPU_SCHEMES[scheme]) for _ in range(6)], inputs(tokens)
    weights, ids = routes(tokens, 384, 8)
    out = mix(x, experts * 64, weights, ids, device)
    assert_close(out, by_loop(x, experts, weights, ids % 6), FP16_SHARE)


def test_biases_and_the_clamped_activation(device):
    assert_runs_gpt_oss(GPU_SCHEMES["fp32"], device)
