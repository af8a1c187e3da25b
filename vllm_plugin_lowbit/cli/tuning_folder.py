"""The folder of `lowbit tune`: checkpoints while it trains, and the adapter once it is done."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_plugin_lowbit.checkpoint.peft_adapter import CONFIG, READERS, WEIGHTS
from vllm_plugin_lowbit.checkpoint.staging import flush, share_like, staged
from vllm_plugin_lowbit.checkpoint.text_files import read_json

WHOLE = "whole"  # A checkpoint gets this file last.


class TuningFolder:
    """It touches nothing there but the adapter's two files and its own checkpoints."""

    def __init__(self, path: Path, force: bool) -> None:
        self._path, self._force = path, force
        self.checkpoints = path / "lowbit-checkpoints"
        self._settings = self.checkpoints / "settings.json"
        if path.is_file() or (path / "config.json").exists():
            raise FileExistsError(f"{path} is a file or a model. Name a folder for the adapter.")
        has_adapter = any((path / name).exists() for name in (CONFIG, *READERS))
        self._whole = [marker.parent for marker in self.checkpoints.glob(f"checkpoint-*/{WHOLE}")]
        if has_adapter and not force and not self._whole:
            raise FileExistsError(
                f"{path} has an adapter already. Choose another name, or pass --force."
            )

    def resume(self, settings: dict[str, Any]) -> Path | None:
        """The checkpoint to go on from, if an earlier run with these settings left one."""
        earlier = read_json(self._settings) if self._whole else settings
        changed = [key for key, value in settings.items() if earlier.get(key) != value]
        if self._whole and not changed:
            for other in set(self.checkpoints.glob("checkpoint-*")) - set(self._whole):
                shutil.rmtree(other)
            return max(self._whole, key=lambda each: int(each.name.rpartition("-")[2]))
        if changed and not self._force:
            raise FileExistsError(
                f"{self._path} has an unfinished run whose {changed[0]} was different. Give the "
                "same to resume it, or pass --force to start again."
            )
        shutil.rmtree(self.checkpoints, ignore_errors=True)
        with staged(self._settings, force=True) as file:
            file.write_text(json.dumps(settings))
        return None

    def mark_whole(self, step: int) -> None:
        flush(checkpoint := self.checkpoints / f"checkpoint-{step}")
        (checkpoint / WHOLE).touch()

    def finish(self, save: Callable[[Path], None]) -> None:
        saved = self.checkpoints / "adapter"
        save(saved)
        share_like(saved / CONFIG, [saved / WEIGHTS])
        flush(saved)
        for name in (WEIGHTS, CONFIG):
            (saved / name).replace(self._path / name)
        shutil.rmtree(self.checkpoints)
