"""The runner's operators on their own, for what the engine tests do not reach."""

import pytest
import torch

from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.serving.cpu.process import define_missing_runner_ops

ops = torch.ops._C


@pytest.fixture(autouse=True)
def _defined():
    define_missing_runner_ops()  # A second call finds them all there.


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def blank(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def sample_arguments():
    """Two requests: number 1 decodes its fifth token, and number 0 is two into its prompt of 5."""
    order, starts, done, prompts = torch.tensor([1, 0]), ints(0, 1, 3), ints(2, 4), ints(5, 3)
    history, table = torch.arange(12).view(2, 6).int(), ints([7, 8, 0], [3, 4, 5])
    last, positions = torch.tensor([[50], [60]]), torch.tensor([4, 2, 3])
    logits = torch.tensor([[-torch.inf, 1, -torch.inf], [1.0, 2, 3]])
    bias = (ints(1, 0), ints([0], [0]), torch.tensor([[0.5], [0]]))
    stops = (ints(9, 9), ints(1, 1), ints(1, 1), ints([1], [1]), True)
    return {
        "gather_block_table_cpu": (table, blank(2, 3), order, ints(2, 3), 2),
        "compute_slot_mapping_cpu": (table, blank(4), order, starts, positions, 2, True, -1),
        "prepare_prefill_inputs_cpu": (
            blank(3),
            blank(1, 2),
            order,
            starts,
            history,
            prompts,
            done,
        ),
        "prepare_pos_seq_lens_cpu": (order, starts, done, blank(3), ints(9, 9, 9)),
        "combine_sampled_and_draft_tokens_cpu": (
            blank(3),
            order,
            last,
            starts,
            ints(5, 4),
            prompts,
            last[:, :0],
            ints(0, 1, 2),
            2,
            1,
        ),
        "post_update_cpu": (
            order,
            done,
            last,
            blank(2, 3),
            ints([2], [1]),
            ints(1, 0),
            blank(2),
            starts,
            history,
            ints(5, 5),
        ),
        "get_prompt_logprobs_token_ids_cpu": (3, starts, order, done, history),
        "prepare_mrope_positions_cpu": (
            blank(2, 3),
            torch.arange(24).view(4, 6),
            ints(0, -2),
            order,
            starts,
            prompts,
            done,
        ),
        "gumbel_sample_cpu": (
            logits,
            order,
            torch.ones(2),
            torch.tensor([1, 2]),
            positions[:2],
            False,
            False,
            False,
        ),
        "apply_logit_bias_cpu": (
            logits,
            order,
            positions[:2],
            blank(2),
            blank(2, 1),
            *bias,
            *stops,
        ),
    }


@pytest.mark.parametrize("name", native.runner_op_names())
def test_opcheck(name):
    """Of the schema alone: the worker turns compilation off, so nothing traces these."""
    operator, arguments = getattr(ops, name).default, sample_arguments()[name]
    torch.library.opcheck(operator, arguments, test_utils="test_schema")


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("gather_block_table_cpu", {1: [[3, 4, 5], [7, 8, 0]]}),
        ("compute_slot_mapping_cpu", {1: [10, 16, 17, -1]}),
        ("prepare_prefill_inputs_cpu", {0: [0, 2, 3], 1: [[4, 0]]}),
        ("prepare_pos_seq_lens_cpu", {3: [4, 2, 3], 4: [5, 4, 0]}),
        ("combine_sampled_and_draft_tokens_cpu", {0: [60, 0, 0], -1: [0, 2]}),
        ("post_update_cpu", {1: [4, 5], 2: [[50], [2]], 3: [[0, 0, 0], [0, 0, 1]], 9: [5, 6]}),
        ("get_prompt_logprobs_token_ids_cpu", {-1: [11, 3, 4]}),
        ("prepare_mrope_positions_cpu", {0: [[2, 2, 3], [2, 8, 9]]}),
        ("apply_logit_bias_cpu", {0: [[-torch.inf, 1, -torch.inf], [1.5, -torch.inf, 3]]}),
    ],
)
def test_values(name, written):
    arguments = sample_arguments()[name]
    after = (*arguments, getattr(ops, name)(*arguments))
    assert {index: after[index].tolist() for index in written} == written


def test_an_index_out_of_range_is_named():
    with pytest.raises(RuntimeError, match=r"num_blocks\[5, 0\] is outside"):
        ops.gather_block_table_cpu(blank(2, 3), blank(2, 3), ints(5), ints(1, 1), 1)


@pytest.mark.parametrize("varies", ["seed", "position"])
def test_gumbel_draws_follow_the_softmax(varies):
    count, logits = 200_000, torch.tensor([0, -torch.inf, 3, -4, 1, 3, -9])
    changing, constant = torch.arange(count), torch.zeros(count, dtype=torch.int64)
    seeds, positions = (changing, constant) if varies == "seed" else (constant, changing)
    temperatures = torch.full((count,), 2.0)
    tokens = ops.gumbel_sample_cpu(
        logits.expand(count, -1), changing, temperatures, seeds, positions, True, False, False
    )
    expected = count * (logits / 2).softmax(0)
    assert ((tokens.bincount(minlength=7) - expected).abs() <= 4 * expected.sqrt()).all()
