import pytest
import torch

from tests.support.gated_delta import LENGTH, make_layer

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_new_sequences_ignore_what_their_blocks_held(dtype):
    layer = make_layer(dtype, old_state=torch.nan)
    for sequence, out in enumerate(layer.run([(0, LENGTH), (0, 0), (0, 2)])):
        expected = layer.expected(sequence)[: len(out)]
        torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-6)


def test_a_token_has_the_same_bits_in_any_chunk(set_threads):
    layer = make_layer()
    expected = torch.stack(layer.run([(0, LENGTH)] * 3))
    for threads, size in [(1, 1), (3, 2), (8, 20)]:
        set_threads(threads)
        chunks = [torch.stack(layer.run([(i, i + size)] * 3)) for i in range(0, LENGTH, size)]
        assert torch.equal(torch.cat(chunks, 1), expected)


def test_drafts_get_their_results_but_leave_no_trace():
    layer = make_layer()
    expected = torch.stack(layer.run([(0, 20)] * 3))
    layer.run([(0, 10)] * 3)
    arguments, drafts = layer.arguments([(10, 15)] * 3), torch.tensor([4, 0, 2]).int()
    saved = torch.zeros(8, arguments[1].shape[1] + arguments[2].shape[1])
    torch.ops.lowbit.gated_delta(*arguments, drafts, saved)
    assert torch.equal(arguments[0], expected[:, 10:15].flatten(0, 1))
    assert torch.equal(saved[:6], torch.cat(arguments[1:3], 1)[[1, 2, 3, 4, 13, 14]])
    starts = 11, 15, 13
    for sequence, out in enumerate(layer.run([(start, 20) for start in starts])):
        assert torch.equal(out, expected[sequence, starts[sequence] :])
