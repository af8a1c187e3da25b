"""The option `weight_cache`: each rank maps its packed weights from a file, or first writes it."""

import contextlib
import fcntl
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm.config import ModelConfig

from vllm_plugin_lowbit.kernels import PackedExperts, PackedWeight
from vllm_plugin_lowbit.kernels.cpu import packing
from vllm_plugin_lowbit.serving.loading import identity
from vllm_plugin_lowbit.serving.loading.matrix_loader import MatrixLoader, Packed
from vllm_plugin_lowbit.serving.loading.weight_file import WeightFile
from vllm_plugin_lowbit.serving.log_lines import logger

SUFFIX = ".lowbit-weights"


class WeightCache:
    file: WeightFile | None = None

    def __init__(
        self, model: ModelConfig, sources: Sequence[Path], loaders: Sequence[MatrixLoader]
    ) -> None:
        self._model, self._sources, self._loaders = model, sources, loaders
        options = loaders[0].settings.options
        # The name says which model and share this is. The key inside says whether it is current.
        shares = [(loader.dtype, vars(loader.cut)) for loader in loaders]
        places = [source.absolute() for source in sources]
        name = identity.digest_of(places, identity.of_settings(model, options), shares)
        label = re.sub(r"[^\w.-]", "_", Path(str(model.served_model_name)).stem, flags=re.ASCII)
        self._path = Path(str(options.weight_cache), f"{label:.60}-{name}{SUFFIX}")
        self._key = self._new_key()
        self._layers: dict[int, Any] = {}

    def _new_key(self) -> str:
        config = identity.of_config(self._model), self._loaders[0].settings.format
        files = list(map(identity.of_file, self._sources))
        return identity.digest_of(self._path.name, identity.of_build(), config, files)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """A file gets its name only after a load without fault, so later ones check no tensor."""
        with contextlib.ExitStack() as lock:
            problem = self._restore()
            if problem:
                try:
                    # Another server may be writing it. The lock ends with its process.
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                    stream = lock.enter_context(self._path.with_suffix(".lock").open("a"))
                    fcntl.flock(stream, fcntl.LOCK_EX)
                    if problem := self._restore():
                        self._begin(problem)
                except OSError as error:
                    self._give_up(error)
            try:
                yield
            except BaseException:
                if problem and self.file:
                    self.file.path.unlink(missing_ok=True)
                raise
            if problem:
                self._publish()

    def _restore(self) -> Exception | None:
        """Returns why it cannot."""
        try:
            self.file = WeightFile.open(self._path, self._key)
        except (OSError, ValueError) as problem:
            return problem.with_traceback(None)
        layers, codebooks = self.file.notes
        for codebook in codebooks:
            packing.add_codebook(*codebook)
        for number, (schemes, has_rounded, findings, packed) in layers.items():
            loader = self._loaders[int(number)]
            loader.schemes, loader.has_rounded = Counter(schemes), has_rounded
            loader.cut.recall(findings)
            loader.restore(self._mapped(packed))
        return None

    def _begin(self, problem: Exception) -> None:
        if not isinstance(problem, FileNotFoundError):
            logger.warning("lowbit makes %s again: %s.", self._path, problem)
            self._path.unlink()
        self.file = WeightFile.create(self._path.with_suffix(".partial"))
        for number, loader in enumerate(self._loaders):
            loader.keep = partial(self._keep, number)

    def _keep(self, number: int, packed: list[Packed]) -> list[Packed]:
        """Swaps a layer's memory for the file's, so that a load never holds more than a layer."""
        if self.file is None:
            return packed
        try:
            notes = [
                (
                    self.file.append(data),
                    *(part.tolist() if torch.is_tensor(part) else part for part in rest),
                )
                for data, *rest in packed
            ]
        except OSError as error:
            self._give_up(error)
            return packed
        loader = self._loaders[number]
        self._layers[number] = loader.schemes, loader.has_rounded, loader.cut.findings(), notes
        return self._mapped(notes)

    def _mapped(self, notes: Sequence[Any]) -> list[Packed]:
        assert self.file
        return [
            PackedExperts(self.file.runs[run], torch.tensor(*table), tuple(layout))
            if table
            else PackedWeight(self.file.runs[run], packing.Layout(*layout))
            for run, *table, layout in notes
        ]

    def _publish(self) -> None:
        if self.file is None:
            return
        try:
            if self._new_key() != self._key:
                raise OSError("the model's files changed while they were read")
            self.file.publish(
                self._path, self._key, (self._layers, list(packing.CODEBOOKS.values()))
            )
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        logger.warning("lowbit goes without its weight_cache in %s: %s", self._path.parent, error)
        if self.file:
            self.file.abandon()
        self.file = None


def room_in(folder: Path) -> int:
    """At most so many bytes of weights can be mapped from there."""
    held = sum(file.stat().st_size for file in folder.glob(f"*{SUFFIX}"))
    nearest = next(place for place in (folder, *folder.parents) if os.access(place, os.F_OK))
    disk = os.statvfs(nearest)
    return held + (disk.f_bavail * disk.f_frsize if os.access(nearest, os.W_OK) else 0)
