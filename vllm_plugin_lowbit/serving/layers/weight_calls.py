"""Refuses the calls that read or replace a model's weights as PyTorch parameters.

Packed matrices are no parameters, so these would miss them, and some would report success. The
engine refuses before any worker is called, because after an error in several workers vLLM reads
only the first reply and takes the others for replies to the next call.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from vllm.v1.engine.core import EngineCore

from vllm_plugin_lowbit.serving.ownership import if_ours

KEEP_THE_ORIGINAL = "Keep the original checkpoint, which loads on any number of ranks."
RESTART = "Start a new engine on the new checkpoint, or load the change as a LoRA adapter."
ADVICE = {
    "save_sharded_state": KEEP_THE_ORIGINAL,
    "save_tensorized_model": KEEP_THE_ORIGINAL,
    "compute_weight_checksums": "Take checksums of the checkpoint's files.",
    "reload_weights": RESTART,
    "reset_weights": RESTART,
    "start_weight_update": RESTART,
    "start_draft_weight_update": RESTART,
}


def refuse(call: str, *_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        f"lowbit does not support {call}, which would miss the packed matrices. Nothing was "
        f"changed or written. {ADVICE[call]}"
    )


@if_ours
def collective_rpc(
    stock: Callable, self: EngineCore, method: Any, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(method, str) and method in ADVICE:
        refuse(method)
    return stock(self, method, *args, **kwargs)


@if_ours
def save_sharded_state(stock: Callable, self: EngineCore, *_: object, **__: object) -> None:
    refuse("save_sharded_state")
