"""The folder of `lowbit tune`: checkpoints while it trains, and the adapter once it is done."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vllm_plugin_lowbit.checkpoint.adapters.peft_files import CONFIG, READERS, WEIGHTS
from vllm_plugin_lowbit.checkpoint.staging import flush, share_like, staged, sync, writing
from vllm_plugin_lowbit.checkpoint.text_files import read_json

WHOLE = "whole"  # A checkpoint gets this file last.


@contextlib.contextmanager
def claimed(path: Path, force: bool) -> Iterator["TuningFolder"]:
    """No other run gets the folder until this process has ended, in whatever way."""
    if path.is_file() or (path / "config.json").exists():
        raise FileExistsError(f"{path} is a file or a model. Name a folder for the adapter.")
    made = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"Another run of lowbit tune is writing to {path}. Wait for it, or choose another "
                "name."
            ) from None
        stack.callback(_remove_if_empty, made)
        yield TuningFolder(path, force)


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


class TuningFolder:
    """It touches nothing there but the adapter's two files and its own checkpoints."""

    def __init__(self, path: Path, force: bool) -> None:
        self._path, self._force = path, force
        self.checkpoints = path / "lowbit-checkpoints"
        self._settings = self.checkpoints / "settings.json"
        self._whole = [marker.parent for marker in self.checkpoints.glob(f"checkpoint-*/{WHOLE}")]
        self._earlier = read_json(self._settings) if self._whole else {}
        self._may_replace = force or self._earlier.get("--force", False)
        self._check_no_adapter_is_lost()

    def _check_no_adapter_is_lost(self) -> None:
        if not self._may_replace and any((self._path / x).exists() for x in (CONFIG, *READERS)):
            raise FileExistsError(
                f"{self._path} has an adapter already. Choose another name, or pass --force."
            )

    def resume(self, settings: dict[str, Any]) -> Path | None:
        """The checkpoint to go on from, if an earlier run with these settings left one."""
        changed = [key for key, value in settings.items() if self._earlier.get(key) != value]
        if self._whole and not changed:
            for other in set(self.checkpoints.glob("checkpoint-*")) - set(self._whole):
                shutil.rmtree(other)
            return max(self._whole, key=lambda each: int(each.name.rpartition("-")[2]))
        if self._whole and not self._force:
            raise FileExistsError(
                f"{self._path} has an unfinished run whose {changed[0]} was different. Give the "
                "same to resume it, or pass --force to start again."
            )
        shutil.rmtree(self.checkpoints, ignore_errors=True)
        with staged(self._settings, force=True) as file:
            file.write_text(json.dumps(settings | {"--force": self._force}))
        return None

    def mark_whole(self, step: int) -> None:
        flush(checkpoint := self.checkpoints / f"checkpoint-{step}")
        (checkpoint / WHOLE).touch()

    def finish(self, save: Callable[[Path], None]) -> None:
        saved = self.checkpoints / "adapter"
        with writing(self._path / WEIGHTS):
            save(saved)
            share_like(saved / CONFIG, [saved / WEIGHTS])
            flush(saved)
        self._check_no_adapter_is_lost()
        # After a crash, new weights beside an old config would load, and be scaled wrongly.
        (self._path / CONFIG).unlink(missing_ok=True)
        for name in (WEIGHTS, CONFIG):
            (saved / name).replace(self._path / name)
        sync(self._path)
        shutil.rmtree(self.checkpoints)
