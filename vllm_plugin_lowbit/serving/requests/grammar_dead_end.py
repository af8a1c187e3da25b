"""Blames the request when its grammar leaves no token possible, which shows only as it runs.

The sampler then picks token 0, the grammar rejects it, and vLLM reports an internal error with that
token in the answer. A scheduler class of our own would take the place of the user's.
"""

from collections.abc import Callable

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_plugin_lowbit.serving.ownership import if_ours

DEAD_END = RequestError(
    code="validation_error",
    message=(
        "The schema or grammar in structured_outputs, response_format or tools came to a point "
        "where no token is possible. Check that some text fits it, and that allowed_token_ids, "
        "bad_words, logit_bias and stop_token_ids leave it the tokens that it needs."
    ),
)


@if_ours
def update_from_output(
    stock: Callable,
    self: Scheduler,
    scheduler_output: SchedulerOutput,
    model_runner_output: ModelRunnerOutput,
) -> dict[int, EngineCoreOutputs]:
    scheduled = filter(None, map(self.requests.get, scheduler_output.num_scheduled_tokens))
    bound = {request.request_id: request for request in scheduled if request.use_structured_output}
    by_client = stock(self, scheduler_output, model_runner_output)
    for outputs in by_client.values():
        for output in outputs.outputs:
            if output.request_id in bound and _is_stuck(bound[output.request_id], output):
                self.finish_requests(output.request_id, RequestStatus.FINISHED_ERROR)
                output.finish_reason, output.error = FinishReason.ERROR, DEAD_END
                output.new_token_ids = []
                if hasattr(output, "new_logprobs"):  # After 0.35, vLLM drops them with the tokens.
                    output.new_logprobs = None
    return by_client


def _is_stuck(request: Request, output: EngineCoreOutput) -> bool:
    """Token 0 is ordinary text in some vocabularies, so the grammar alone may accept it."""
    if output.finish_reason == FinishReason.ERROR:
        return bool(output.new_token_ids) and output.error is None
    params = request.sampling_params
    if params is None or 0 not in output.new_token_ids:
        return False
    is_left_out = params.allowed_token_ids is not None and 0 not in params.allowed_token_ids
    return is_left_out or [0] in (params.bad_words_token_ids or ())
