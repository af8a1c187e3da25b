"""What `lowbit tune` does between steps: save, check the loss, and stop when asked."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from vllm_plugin_lowbit.tools.signals import handling
from vllm_plugin_lowbit.tools.tuning_folder import TuningFolder


class BetweenSteps(TrainerCallback):
    def __init__(self, folder: TuningFolder, save_seconds: float, evaluates: bool) -> None:
        self._folder, self._save_seconds, self._evaluates = folder, save_seconds, evaluates
        self._is_stopping = False

    @contextmanager
    def saving_on_signals(self) -> Iterator[None]:
        """The first signal waits for the step to end. A second one does not."""

        def stop(number: int, frame: Any) -> None:
            if self._is_stopping:
                signal.default_int_handler(number, frame)
            self._is_stopping = True

        with handling(stop):
            yield

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_at = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = time.monotonic() - self._saved_at >= self._save_seconds
        stops = self._is_stopping  # A signal may come between the next two lines.
        control.should_save = is_due or stops
        control.should_training_stop |= stops

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_evaluate = self._evaluates and not self._is_stopping

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._folder.mark_whole(state.global_step)
        self._saved_at = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if not all(math.isfinite(logs.get(key, 0)) for key in ("loss", "grad_norm")):
            raise ValueError(
                f"Training diverged at step {state.global_step}. Start again with a lower "
                "--learning-rate and --force."
            )
