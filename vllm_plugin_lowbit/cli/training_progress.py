"""The progress bar and the losses of `lowbit tune`."""

from collections import deque
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback

AVERAGED_STEPS = 20


class TrainingProgress(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._losses: deque[float] = deque(maxlen=AVERAGED_STEPS)
        self._bar = tqdm(
            None, "Training", state.max_steps, initial=state.global_step, unit=" steps"
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self._losses.append(logs["loss"])
            self._bar.set_postfix(loss=f"{fmean(self._losses):.3f}", refresh=False)
        if "eval_loss" in logs:
            when = f"after epoch {round(state.epoch)}" if state.global_step else "before training"
            tqdm.write(f"Held-out loss {when}: {logs['eval_loss']:.3f}")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()
