"""The public way to a plan, for modules that know nothing of vLLM."""

import pytest
import torch
from torch import nn

from tests.plan import faults
from vllm_plugin_lowbit.kernels import attention
from vllm_plugin_lowbit.step_plan import CacheGroup, Plan, Trial, UnplannableError, make_plan

WIDTH, HEADS, BLOCK = 32, 2, 16
WRONG_RESULT = "another result than its own code"


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


def plan_of(function, weights=None):
    trial = lambda tokens: Trial(function, [torch.randn(tokens, WIDTH)])  # noqa: E731
    return make_plan(trial, weights or nn.Module(), max_tokens=40)


def test_a_plain_module_needs_no_cache():
    module = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))
    plan = plan_of(module, module)
    assert plan.host_calls == []
    for tokens in (1, 40):
        x = torch.randn(tokens, WIDTH)
        torch.testing.assert_close(plan.run([x])[0], module(x))


def test_tokens_may_all_see_each_other_as_in_an_encoder():
    def encode(x):
        heads = x.view(len(x), HEADS, -1).transpose(0, 1)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return x + mixed.transpose(0, 1).flatten(1)

    x = torch.randn(25, WIDTH)
    torch.testing.assert_close(plan_of(encode).run([x])[0], encode(x))


class Decoder(nn.Module):
    """One layer with a cache of its own, as a draft model would have."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.cache = torch.empty(1, HEADS, BLOCK, 2 * WIDTH // HEADS)

    def forward(self, x, group):
        query, keys, values = self.project(x).view(len(x), 3, HEADS, -1).unbind(1)
        attention.write_cache(self.cache, keys, values, group.slots)
        out = torch.empty_like(query)
        batch = attention.Sequences(group.query_starts, group.lengths, group.block_table)
        attention.paged_attention(out, query, self.cache, batch, scale=0.25)
        return out.flatten(1) + x

    def trial(self, tokens):
        self.cache.fill_(torch.nan)
        group = positions(0, tokens)
        return Trial(lambda x: self(x, group), [torch.randn(tokens, WIDTH)], [group])


def positions(start, stop):
    tables = (torch.tensor(each, dtype=torch.int32) for each in ([0, stop - start], [stop], [[0]]))
    return CacheGroup(torch.arange(start, stop), *tables)


def test_a_module_with_a_cache_decodes_as_it_would_itself():
    decoder, x = Decoder(), torch.randn(6, WIDTH)
    plan = make_plan(decoder.trial, decoder, max_tokens=BLOCK)
    plan.run([x[:5]], [positions(0, 5)], wanted=torch.tensor([4]))
    (decoded,) = plan.run([x[5:]], [positions(5, 6)])
    torch.testing.assert_close(decoded, decoder(x, positions(0, 6))[5:])


@pytest.mark.parametrize("fault", [x for x in faults.FAULTS if x is not faults.wrong_position])
def test_a_faulty_plan_is_refused(fault, monkeypatch):
    fault(monkeypatch)
    decoder = Decoder()
    with pytest.raises(UnplannableError, match=WRONG_RESULT):
        make_plan(decoder.trial, decoder, max_tokens=BLOCK)


@pytest.mark.parametrize("token", [0, 5, 11])
def test_one_wrong_token_is_enough(token, monkeypatch):
    run_body = Plan._run_body

    def spoil(plan, inputs, *rest):
        return run_body(plan, [inputs[0].index_fill(0, torch.tensor([token]), 1)], *rest)

    monkeypatch.setattr(Plan, "_run_body", spoil)
    with pytest.raises(UnplannableError, match=WRONG_RESULT):
        plan_of(torch.tanh)


def routed(scores_of):
    experts = nn.Embedding(WIDTH, WIDTH)
    return lambda x: experts(scores_of(x).topk(1).indices[:, 0]), experts


def test_a_tie_that_rounding_breaks_another_way_is_no_fault():
    """In 16 bits the first eight scores are equal. The plan, in fp32, tells them apart."""
    steps = nn.Module()
    steps.base = (torch.arange(WIDTH) < 8).float()
    route, steps.experts = routed(lambda x: (steps.base + x * 1e-4).bfloat16())
    x = torch.randn(40, WIDTH)
    assert not torch.equal(plan_of(route, steps).run([x])[0], route(x))


def test_a_choice_that_is_no_tie_is_a_fault(monkeypatch):
    def choose_among_half(program):
        faults.of_kind(program, "top_k")[0].settings["count"] //= 2

    faults.change_programs(monkeypatch, choose_among_half)
    torch.manual_seed(0)
    with pytest.raises(UnplannableError, match=WRONG_RESULT):
        plan_of(*routed(lambda x: x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: x / len(x), "depends on the number of tokens"), (torch.rand_like, "random")],
)
def test_a_function_without_a_plan_still_makes_every_pass(function, reason):
    counts = []
    with pytest.raises(UnplannableError, match=reason):
        plan_of(lambda x: counts.append(len(x)) or function(x))
    assert counts == [11, 13, 12, 12]
