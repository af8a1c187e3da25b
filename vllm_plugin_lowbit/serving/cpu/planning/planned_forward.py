"""A vLLM model's forward pass as a step plan."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from vllm.forward_context import ForwardContext, get_forward_context, override_forward_context
from vllm.sequence import IntermediateTensors

from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.serving.cpu.attention.paged import WithImages
from vllm_plugin_lowbit.serving.cpu.planning.trial import (
    Runner,
    fill_trial_blocks,
    made_up_step,
    refuse_any,
)
from vllm_plugin_lowbit.serving.models.traits import PLAIN_IMAGES
from vllm_plugin_lowbit.step_plan import (
    RECORDED_TOKENS,
    CacheGroup,
    Trial,
    UnplannableError,
    make_plan,
)

# Two inputs are no arguments of the model. Gemma 4 leaves the second in an attribute as it embeds.
ADAPTER_SLOTS, PER_LAYER = "adapter_slots", "per_layer_embeddings"
# Nor are these. Qwen3-VL lists there what an image adds to each of its first layers, or zeros.
FROM_TOWER = "deepstack_input_embeds"


class PlannedForward:
    def __init__(self, runner: Runner) -> None:
        """The runner's KV cache must be unused."""
        self._model: Any = runner.model
        self.eager = self._model.forward
        manager = getattr(self._model, "lora_manager", None)
        wrappers = [] if manager is None else list(manager.punica_wrapper_mapping.values())
        _check_plannable(runner, len(wrappers))
        self.takes_images = runner.model_config.hf_config.model_type in PLAIN_IMAGES
        self._adapters = wrappers[0] if wrappers else None
        # An embedding that is split or adapted does integer arithmetic, which a plan cannot.
        adapts = runner.lora_config is not None and runner.lora_config.enable_embedding_modules
        self._embeds_eagerly = adapts or runner.parallel_config.tensor_parallel_size > 1
        self._result_names: list[str] | None = None
        self._trial_results: dict[int, list[torch.Tensor]] = {}  # By the number of tokens.
        tokens, from_ids = RECORDED_TOKENS[0], []
        try:
            if self._embeds_eagerly:
                from_ids = self._run_eagerly(*made_up_step(runner, tokens))
            self.plan = make_plan(partial(self._trial, runner), self._model, runner.max_num_tokens)
        finally:
            fill_trial_blocks(runner, 0)
        if not all(map(torch.equal, from_ids, self._trial_results[tokens])):
            raise UnplannableError("it needs more of its token ids than their embeddings")

    def __call__(
        self, arguments: dict[str, Any], wanted: torch.Tensor | None
    ) -> torch.Tensor | IntermediateTensors:
        """`wanted` has the only tokens whose results will be read, or is None for all."""
        context = get_forward_context()
        inputs = {} if context.attn_metadata is None else self._inputs(self._embedded(arguments))
        if inputs.keys() != self._input_names:
            return self.eager(**arguments)
        ordered = [inputs[name] for name in self._input_names]
        results = self.plan.run(ordered, self._groups(context), wanted)
        if f"{FROM_TOWER}.0" in inputs:  # As the model's own code does.
            self._model._clear_deepstack_input_embeds(len(inputs["inputs_embeds"]))
        if self._result_names is None:
            return results[0]
        return IntermediateTensors(dict(zip(self._result_names, results, strict=True)))

    def _trial(self, runner: Runner, tokens: int) -> Trial:
        given, context = made_up_step(runner, tokens)
        arguments = self._embedded(given)
        inputs = self._inputs(arguments)
        self._input_names = inputs.keys()
        self._layers = _one_layer_of_each_group(context)

        def forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
            named = dict(zip(inputs, tensors, strict=True))
            with ExitStack() as stand_ins:
                if self._adapters:
                    stand_ins.enter_context(self._adapters.reading(named[ADAPTER_SLOTS]))
                for attribute, value in _as_attributes(named).items():
                    own = getattr(self._model, attribute)
                    stand_ins.callback(setattr, self._model, attribute, own)
                    setattr(self._model, attribute, value)
                results = self._run_eagerly(_with_tensors(arguments, named), context)
            self._trial_results[tokens] = results
            return results

        return Trial(forward, list(inputs.values()), self._groups(context))

    def _run_eagerly(
        self, arguments: dict[str, Any], context: ForwardContext
    ) -> list[torch.Tensor]:
        with override_forward_context(context):
            results = self.eager(**arguments)
        if not isinstance(results, IntermediateTensors):
            return [results]
        self._result_names = list(results.tensors)
        return list(results.tensors.values())

    def _embedded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        has_only_ids = arguments["inputs_embeds"] is arguments["intermediate_tensors"] is None
        if not (self._embeds_eagerly and has_only_ids):
            return arguments
        return arguments | {"inputs_embeds": self._model.embed_input_ids(arguments["input_ids"])}

    def _inputs(self, arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
        received = arguments["intermediate_tensors"]
        named = arguments | ({} if received is None else received.tensors)
        inputs = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
        if self._adapters:
            inputs[ADAPTER_SLOTS] = self._adapters.token_lora_indices
        if "inputs_embeds" in inputs:
            tokens = len(inputs["inputs_embeds"])
            if (rows := getattr(self._model, PER_LAYER, None)) is not None:
                inputs[PER_LAYER] = rows[:tokens]
            for layer, rows in enumerate(getattr(self._model, FROM_TOWER, None) or ()):
                inputs[f"{FROM_TOWER}.{layer}"] = rows[:tokens]
        return inputs

    def _groups(self, context: Any) -> list[CacheGroup]:
        groups = []
        for name in self._layers:
            step, slots = context.attn_metadata[name], context.slot_mapping[name]
            group = CacheGroup(slots, step.query_starts, step.lengths, step.block_table)
            if type(step) is WithImages and step.mm_prefix_range_tensor is not None:
                group = group._replace(last_visible=step.mm_prefix_range_tensor)
            groups.append(group)
        return groups


def _check_plannable(runner: Runner, adapter_wrappers: int) -> None:
    longest_step = min(runner.max_model_len, runner.max_num_tokens)
    shards_adapters = runner.lora_config is not None and runner.lora_config.fully_sharded_loras
    obstacles = {
        "--enforce-eager is set": runner.model_config.enforce_eager,
        "its towers have adapters of their own": adapter_wrappers > 1,
        "its latent attention gathers sharded adapters": shards_adapters
        and runner.model_config.use_mla,
        "it is split for data parallel": runner.dp_size > 1,
        "it has an encoder, or no KV cache": runner.is_encoder_decoder or not runner.kv_caches,
        "its steps are very short": longest_step < max(RECORDED_TOKENS),
        "its KV cache is very small": runner.kv_cache_config.num_blocks <= len(runner.attn_groups),
    }
    refuse_any(obstacles)


def _as_attributes(inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
    attributes: dict[str, Any] = {PER_LAYER: inputs[PER_LAYER]} if PER_LAYER in inputs else {}
    if listed := [rows for name, rows in inputs.items() if name.startswith(FROM_TOWER)]:
        attributes[FROM_TOWER] = listed
    return attributes


def _with_tensors(arguments: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    given = {name: tensors.get(name, value) for name, value in arguments.items()}
    if (received := arguments["intermediate_tensors"]) is not None:
        stand_ins = {name: tensors[name] for name in received.tensors}
        given["intermediate_tensors"] = IntermediateTensors(stand_ins)
    return given


def _one_layer_of_each_group(context: Any) -> list[str]:
    batches = context.attn_metadata.items()
    kinds = (Sequences, WithImages)
    return list({id(each): name for name, each in batches if type(each) in kinds}.values())
