"""Where a plan may drop the tokens that nobody will sample."""

import pytest
import torch

from vllm_plugin_lowbit.step_plan import CacheGroup
from vllm_plugin_lowbit.step_plan.native import _start_of_tail
from vllm_plugin_lowbit.step_plan.program import KINDS


@pytest.mark.parametrize(
    ("body", "tail"),
    [
        ("", "rows linear"),
        ("cache_write attention linear cache_write rows", "attention linear"),
        ("linear cache_write", "attention linear attention moe attention"),
        ("cache_write attention recurrence", "linear"),
        ("cache_write attention host", "linear attention"),
        ("attention cache_write rows linear", ""),
    ],
)
def test_the_tail_starts_once_every_token_has_left_its_state(body, tail):
    kinds = [KINDS[name] for name in f"{body} {tail}".split()]
    assert _start_of_tail(kinds) == len(body.split())


GROUP = CacheGroup(torch.arange(5), torch.tensor([0, 3, 5]), torch.tensor([3, 2]), torch.eye(2))


@pytest.mark.parametrize("wanted", [[1, 4], [2], [0, 2, 4]])
def test_only_last_tokens_can_be_wanted(wanted):
    with pytest.raises(ValueError, match="the last tokens of each sequence"):
        GROUP.last_tokens(torch.tensor(wanted))


def test_a_sequence_with_drafts_wants_several():
    tail = GROUP.last_tokens(torch.tensor([2, 3, 4]))
    assert (tail.slots.tolist(), tail.query_starts.tolist()) == ([2, 3, 4], [0, 1, 3])
