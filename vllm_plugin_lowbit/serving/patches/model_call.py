"""Has our CPU runner call a function of its own, with the batch, in place of the model's forward.

vLLM's `execute_model` calls the model in its middle, with what the model's state has prepared. A
method of the runner around that call, which took the batch, would let this go.
"""

from collections.abc import Callable

from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner


def call_instead_of_model(runner: StandaloneCPUModelRunner, forward: Callable[..., object]) -> None:
    """`forward` must be a method: vLLM would cache any other callable, and with it the model."""
    state, prepare = runner.model_state, runner.model_state.prepare_inputs
    state.prepare_inputs = lambda batch, requests: prepare(batch, requests) | {"batch": batch}  # type: ignore
    runner.model.forward = forward
