"""Plans of plain PyTorch functions, against the functions themselves."""

import random

import pytest
import torch
from torch.nn import functional

from tests.support.weights import integers
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.step_plan import Plan, Trial, UnplannableError
from vllm_plugin_lowbit.step_plan.recording import record

WIDTH, RECORDED_TOKENS = 48, 11
GAINS = torch.linspace(-1, 2, WIDTH)
TABLE = torch.linspace(-3, 3, 30 * WIDTH).sin().view(30, WIDTH)
STATE = torch.zeros(WIDTH)
FOREIGN, FOREIGN_SLOTS = torch.ones(WIDTH), torch.zeros(RECORDED_TOKENS, dtype=torch.int64)
ADAPTERS = TABLE.view(2, 1, -1, WIDTH)


def inputs(tokens):
    return [torch.randn(tokens, WIDTH), torch.randint(len(TABLE), (tokens,))]


@torch.inference_mode()
def recording_of(function, tokens=RECORDED_TOKENS):
    return record(Trial(function, inputs(tokens)), tokens, [GAINS, TABLE, STATE])


def assert_plan_agrees(function, tolerance=2e-5):
    plan = Plan(recording_of(function), max_tokens=70)
    for tokens in (1, 70, 5):
        given = inputs(tokens)
        expected = function(*(tensor.clone() for tensor in given))
        torch.testing.assert_close(plan.run(given)[0], expected, rtol=tolerance, atol=tolerance)
    return plan


def rms_norm(x, _):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * GAINS


def rotary(x, positions, interleaved=False):
    cos, sin = TABLE.index_select(0, positions)[:, None, :8].chunk(2, -1)
    heads = x.view(len(x), -1, 12)
    turned, kept = heads[..., :8], heads[..., 8:]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = a * cos - b * sin, b * cos + a * sin
    turned = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    return torch.cat([turned, kept], -1).view(x.shape)


def written_through_views(x, _):
    out = torch.zeros_like(x)
    out[:, 5:20] = x[:, :15]
    out[:, ::2] += x[:, 1::2]
    x.mul_(3)
    return out + x


def routing(x, _):
    weights, ids = x.softmax(-1).topk(4)
    return torch.cat([weights / weights.sum(-1, keepdim=True), ids.float()], -1)


NATIVE = {
    "rms norm": rms_norm,
    "layer_norm": lambda x, _: functional.layer_norm(x * 2, [WIDTH], GAINS, GAINS) + x,
    "rotary": rotary,
    "interleaved rotary": lambda x, positions: rotary(x, positions, interleaved=True),
    "written through views": written_through_views,
    "routing": routing,
    "router": lambda x, _: functional.linear(x, TABLE, GAINS[:30]),
    "gated": lambda x, _: functional.silu(x[:, :24]) * x[:, 24:],
    "gelu": lambda x, _: functional.gelu(x) - functional.gelu(x * 2, approximate="tanh"),
    "clamps": lambda x, _: x.clamp(-0.5, 1) + x.clamp(max=0.2) + x.relu().square(),
    "soft cap": lambda x, _: (x / 3).tanh() * -x.sigmoid(),
    "logsumexp": lambda x, _: x - x.logsumexp(-1, keepdim=True),
    "embedding": lambda x, ids: functional.embedding(ids, TABLE) * 2.5,
    "angles": lambda _, ids: (ids.float()[:, None] * GAINS).cos(),
    "tokens second": lambda x, _: (x.view(-1, 4, 12).transpose(0, 1) * 2).exp(),
    "unchanged": lambda x, _: x,
}


@pytest.mark.parametrize("name", NATIVE)
def test_functions_that_need_no_pytorch(name):
    assert assert_plan_agrees(NATIVE[name]).host_calls == []


ON_HOST = {
    "group_norm": lambda x, _: functional.group_norm(x * 2, 2, GAINS) + x,
    "add": lambda x, _: torch.add(x, x.tanh(), alpha=3),
    "div": lambda x, _: torch.div(x * 4, 0.5, rounding_mode="floor"),
    "softmax": lambda x, _: x.view(-1, 4, 12).softmax(1),
    "cumsum": lambda x, _: x.cumsum(0).tanh(),
}


@pytest.mark.parametrize("name", ON_HOST)
def test_what_the_plan_does_not_know_runs_in_pytorch(name):
    (call,) = assert_plan_agrees(ON_HOST[name]).host_calls
    assert name in call


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_never_reuse_memory_that_is_live(seed):
    packed = kernels.pack(integers(WIDTH, WIDTH))
    steps = [
        lambda a, b: a + b,
        lambda a, b: a * b.sigmoid(),
        lambda a, b: torch.cat([a[:, 7:], b[:, :7]], -1),
        lambda a, b: kernels.linear(a, packed, activations="float").tanh(),
        lambda a, b: a.cumsum(1).tanh(),
        rms_norm,
    ]

    def function(x, _):
        draws, values = random.Random(seed), [x]
        for _ in range(25):
            values.append(draws.choice(steps)(*draws.choices(values, k=2)))
        return torch.cat(values[-6:], -1)

    assert_plan_agrees(function, tolerance=2e-3)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, _: x + STATE.add_(1), "keeps state"),
        (lambda x, _: x * FOREIGN, "neither an input nor the model's own"),
        (
            lambda x, _: torch.ops.lowbit.adapter_product(x, ADAPTERS, FOREIGN_SLOTS),
            "neither an input",
        ),
        (lambda x, _: x + torch.rand(WIDTH), "random numbers"),
        (lambda x, ids: x * ids[0].item(), "it calls"),
        (lambda x, ids: x * ids.tolist()[0], "tolist"),
        (lambda x, _: x - x[:1], "not all treated alike"),
        (lambda x, _: x * torch.arange(len(x))[:, None], "not all treated alike"),
        (lambda x, _: x.long().float(), "converts torch.float32 to torch.int64"),
        (lambda x, _: x.sum(0), "no dimension of tokens"),
    ],
)
def test_what_a_plan_would_get_wrong_is_refused(function, reason):
    with pytest.raises(UnplannableError, match=reason):
        recording_of(function)


def test_two_recordings_differ_if_the_number_of_tokens_counts():
    def twice(function):
        return recording_of(function, 11).matches(recording_of(function, 13))

    assert twice(rotary)
    assert not twice(lambda x, _: x / len(x))


def test_only_wanted_tokens_get_a_result():
    plan, given = Plan(recording_of(rotary), 20), inputs(20)
    wanted, expected = torch.tensor([0, 4, 19]), torch.zeros(20, WIDTH)
    expected[wanted] = plan.run(given)[0][wanted]
    assert torch.equal(plan.run(given, wanted=wanted)[0], expected)


@pytest.mark.parametrize("position", [-1, len(TABLE)])
def test_an_index_outside_its_table_is_an_error(position):
    plan = Plan(recording_of(rotary), 20)
    with pytest.raises(RuntimeError, match="outside the model's table"):
        plan.run([torch.ones(1, WIDTH), torch.tensor([position])])
