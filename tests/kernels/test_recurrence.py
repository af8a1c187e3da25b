"""The rules of recurrent layers. tests/sanitizers runs this file too."""

import pytest
import torch

from tests.support.recurrence import LENGTH, RULES, make_layer

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.parametrize("rule", RULES)]


def test_new_sequences_ignore_what_their_blocks_held(rule):
    layer = make_layer(rule, old_state=torch.nan)
    for sequence, out in enumerate(layer.run([(0, LENGTH), (0, 0), (0, 2)])):
        torch.testing.assert_close(out, layer.expected(sequence)[: len(out)], rtol=1e-6, atol=1e-6)


def test_a_token_has_the_same_bits_in_any_chunk(rule, set_threads):
    layer = make_layer(rule)
    expected = torch.stack(layer.run([(0, LENGTH)] * 3))
    for threads, size in [(1, 1), (3, 2), (2, 7), (8, 20)]:
        set_threads(threads)
        spans = [(start, min(start + size, LENGTH)) for start in range(0, LENGTH, size)]
        chunks = [torch.stack(layer.run([span] * 3)) for span in spans]
        assert torch.equal(torch.cat(chunks, 1), expected)


def test_drafts_get_their_results_but_leave_no_trace(rule):
    layer = make_layer(rule)
    expected = torch.stack(layer.run([(0, 20)] * 3))
    layer.run([(0, 10)] * 3)
    arguments, drafts = layer.arguments([(10, 15)] * 3), torch.tensor([4, 0, 2]).int()
    given = torch.cat([layer.inputs, layer.gates], 2)[:, 10:15].flatten(0, 1)
    saved = torch.zeros(8, given.shape[1])
    torch.ops.lowbit.recur(*arguments, drafts, saved)
    assert torch.equal(arguments[0], expected[:, 10:15].flatten(0, 1))
    assert torch.equal(saved[:6], given[[1, 2, 3, 4, 13, 14]])
    starts = 11, 15, 13
    for sequence, out in enumerate(layer.run([(start, 20) for start in starts])):
        assert torch.equal(out, expected[sequence, starts[sequence] :])
