"""Puts a step plan in the place of a vLLM model's forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.sequence import IntermediateTensors

from vllm_plugin_lowbit.kernels.attention import Sequences
from vllm_plugin_lowbit.step_plan.cells import UnplannableError
from vllm_plugin_lowbit.step_plan.native import Plan
from vllm_plugin_lowbit.step_plan.recording import Recording, record

# Two counts show up whatever depends on the count. Few models have a dimension of either size.
TRIAL_TOKENS = (11, 13)
# For half of the tokens' hidden states. It is loose because the eager pass rounds to 16 bits.
MAX_TRIAL_ERROR = 0.2
# Two inputs are no arguments of the model. Gemma 4 leaves the second in an attribute as it embeds.
ADAPTER_SLOTS, PER_LAYER = "adapter_slots", "per_layer_embeddings"
# A model can run without a plan, so none of these keeps it from starting.
PLAN_FAILURES = (UnplannableError, RuntimeError, MemoryError, OSError)

Trial = Callable[[int], AbstractContextManager[dict[str, Any]]]


class PlannedForward:
    """`trial(tokens)` sets up a step of that size, and yields the model's arguments."""

    def __init__(
        self, model: Any, trial: Trial, max_tokens: int, adapters: Any, embeds_eagerly: bool
    ) -> None:
        self._adapters = adapters  # A LowbitPunicaWrapper under --enable-lora, or None.
        self._embeds_eagerly = embeds_eagerly
        self.wanted: torch.Tensor | None = None  # The only tokens whose results the step will read.
        self.is_suspended = False
        self._model = model
        self._eager = model.forward
        self._layers: list[str] = []  # One of each group that shares a block table.
        self._result_names: list[str] | None = None
        # Every rank makes every pass, even after a failure: the others wait for it.
        outcomes = [self._record(trial, tokens) for tokens in TRIAL_TOKENS]
        with trial(TRIAL_TOKENS[0]) as arguments:
            expected = self._flat_results(self._eager(**arguments))
            embedded = self._flat_results(self._eager(**self._embedded(arguments)))
            try:
                if not all(map(torch.equal, embedded, expected)):
                    raise UnplannableError("it needs more of its token ids than their embeddings")
                self.plan = Plan(_agreed(*outcomes), max(max_tokens, *TRIAL_TOKENS))
            except PLAN_FAILURES:
                self._eager(**arguments)
                raise
            _check_close(self._flat_results(self(**arguments)), expected)

    def __call__(self, **arguments: Any) -> Any:
        if self.is_suspended or get_forward_context().attn_metadata is None:
            return self._eager(**arguments)
        inputs = self._inputs(self._embedded(arguments))
        if inputs.keys() != self._input_names:
            return self._eager(**arguments)
        ordered = [inputs[name] for name in self._input_names]
        results = self.plan.run(ordered, self._groups(), self.wanted)
        if self._result_names is None:
            return results[0]
        return IntermediateTensors(dict(zip(self._result_names, results, strict=True)))

    def _record(self, trial: Trial, tokens: int) -> Recording | Exception:
        with trial(tokens) as given:
            arguments = self._embedded(given)
            inputs = self._inputs(arguments)
            self._input_names = inputs.keys()
            self._layers = _one_layer_of_each_group()

            def forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
                named = dict(zip(inputs, tensors, strict=True))
                with ExitStack() as stand_ins:
                    if ADAPTER_SLOTS in named:
                        stand_ins.enter_context(self._adapters.reading(named[ADAPTER_SLOTS]))
                    if PER_LAYER in named:
                        own = getattr(self._model, PER_LAYER)
                        stand_ins.callback(setattr, self._model, PER_LAYER, own)
                        setattr(self._model, PER_LAYER, named[PER_LAYER])
                    return self._flat_results(self._eager(**_with_tensors(arguments, named)))

            try:
                constants = _tensors_of(self._model)
                return record(forward, list(inputs.values()), tokens, constants, self._groups())
            except PLAN_FAILURES as reason:
                return reason

    def _embedded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        is_embedded = any(
            arguments[key] is not None for key in ("inputs_embeds", "intermediate_tensors")
        )
        if is_embedded or not self._embeds_eagerly:
            return arguments
        return arguments | {"inputs_embeds": self._model.embed_input_ids(arguments["input_ids"])}

    def _inputs(self, arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
        inputs = _tensors_by_name(arguments)
        if self._adapters:
            inputs[ADAPTER_SLOTS] = self._adapters.token_lora_indices
        if (
            "inputs_embeds" in inputs
            and (rows := getattr(self._model, PER_LAYER, None)) is not None
        ):
            inputs[PER_LAYER] = rows[: len(inputs["inputs_embeds"])]
        return inputs

    def _groups(self) -> list[tuple[torch.Tensor, ...]]:
        context: Any = get_forward_context()
        batches = (
            (context.slot_mapping[name], context.attn_metadata[name]) for name in self._layers
        )
        return [
            (slots, each.query_starts, each.lengths, each.block_table) for slots, each in batches
        ]

    def _flat_results(self, results: Any) -> list[torch.Tensor]:
        if not isinstance(results, IntermediateTensors):
            return [results]
        self._result_names = list(results.tensors)
        return list(results.tensors.values())


def _tensors_by_name(arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    received = arguments["intermediate_tensors"]
    named = arguments | ({} if received is None else received.tensors)
    return {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}


def _with_tensors(arguments: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    given = {name: tensors.get(name, value) for name, value in arguments.items()}
    if (received := arguments["intermediate_tensors"]) is not None:
        given["intermediate_tensors"] = IntermediateTensors(
            {n: tensors[n] for n in received.tensors}
        )
    return given


def _one_layer_of_each_group() -> list[str]:
    batches: Any = get_forward_context().attn_metadata
    return list(
        {id(each): name for name, each in batches.items() if type(each) is Sequences}.values()
    )


def _tensors_of(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        yield from (value for value in vars(module).values() if isinstance(value, torch.Tensor))


def _agreed(first: Recording | Exception, second: Recording | Exception) -> Recording:
    if isinstance(first, Exception):
        raise first
    if isinstance(second, Exception) or not first.matches(second):
        raise UnplannableError("what it computes depends on the number of tokens")
    return first


def _check_close(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    for result, eager in zip(results, expected, strict=True):
        errors = (result.float() - eager.float()).norm(dim=-1)
        is_close = errors <= MAX_TRIAL_ERROR * eager.float().norm(dim=-1)
        if is_close.float().mean() < 0.5:
            raise UnplannableError("its plan gave another result than its own code")
