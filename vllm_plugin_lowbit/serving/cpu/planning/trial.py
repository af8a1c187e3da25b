"""The made-up prompts that a model's plan is recorded and checked on."""

from typing import Any

import torch
from vllm.forward_context import ForwardContext, get_forward_context, set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.v1.worker.cpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.cpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner as Runner

from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.serving.cpu.attention.paged import WithImages
from vllm_plugin_lowbit.step_plan import UnplannableError

NAN_BYTE = 0xFF  # In every dtype that a cache can have.
IMAGE = slice(2, 7)


def made_up_step(runner: Runner, tokens: int) -> tuple[dict[str, Any], ForwardContext]:
    """The model's arguments and its context, set up as `execute_model` does."""
    batch = InputBatch.make_dummy(
        1, tokens, InputBuffers(1, tokens, runner.device), is_padding=False
    )
    batch.input_ids.random_(runner.vocab_size, generator=torch.Generator().manual_seed(tokens))
    batch.positions.copy_(torch.arange(tokens))
    if runner.lora_config is not None:
        runner._set_active_loras((0,), (0,) * tokens, set())
    fill_trial_blocks(runner, NAN_BYTE)  # Reading what was never written then spoils a result.
    # Groups may share memory, so each takes a block of its own. Block 0 stands for no block.
    blocks = torch.arange(1, len(runner.kernel_block_sizes) + 1)
    tables = tuple(blocks.int().view(-1, 1, 1))
    slots = (blocks * torch.tensor(runner.kernel_block_sizes))[:, None] + batch.positions
    metadata = runner.model_state.prepare_attn(
        batch, tables, slots, runner.attn_groups, runner.kv_cache_config
    )
    if runner.model_config.is_mm_prefix_lm:  # The plan must learn which layers let images be whole.
        metadata = _with_an_image(metadata, tokens)
    slots_by_layer = build_slot_mappings_by_layer(slots, runner.kv_cache_config)
    with set_forward_context(metadata, runner.vllm_config, tokens, slot_mapping=slots_by_layer):
        return _arguments(runner, batch), get_forward_context()


def _with_an_image(steps: dict[str, Any], tokens: int) -> dict[str, Any]:
    last_visible = torch.arange(tokens, dtype=torch.int32)
    last_visible[IMAGE] = IMAGE.stop - 1
    changed = {
        id(step): WithImages(**vars(step), mm_prefix_range_tensor=last_visible.clone())
        for step in steps.values()
        if type(step) is Sequences
    }
    return {name: changed.get(id(step), step) for name, step in steps.items()}


def fill_trial_blocks(runner: Runner, byte: int) -> None:
    for cache in runner.kv_caches:
        cache[1 : len(runner.kernel_block_sizes) + 1].view(torch.uint8).fill_(byte)


def _arguments(runner: Runner, batch: InputBatch) -> dict[str, Any]:
    arguments: dict[str, Any] = dict.fromkeys(
        ["input_ids", "inputs_embeds", "intermediate_tensors"]
    )
    tokens, first = batch.num_tokens, runner.is_first_pp_rank
    model: Any = runner.model
    if not first:
        empty = model.make_empty_intermediate_tensors(tokens, runner.dtype, runner.device)
        arguments["intermediate_tensors"] = empty
        for tensor in empty.tensors.values():
            tensor.normal_(generator=torch.Generator().manual_seed(tokens))
    elif runner.uses_inputs_embeds:
        arguments["inputs_embeds"] = model.embed_input_ids(batch.input_ids)
    if requires_raw_input_tokens(model) or (first and not runner.uses_inputs_embeds):
        arguments["input_ids"] = batch.input_ids
    positions = runner.model_state.prepare_dummy_inputs(1, tokens).get("positions", batch.positions)
    return arguments | {"positions": batch.positions.expand_as(positions).contiguous()}


def refuse_any(obstacles: dict[str, bool]) -> None:
    """Names the first that is present."""
    for obstacle, present in obstacles.items():
        if present:
            raise UnplannableError(obstacle)
