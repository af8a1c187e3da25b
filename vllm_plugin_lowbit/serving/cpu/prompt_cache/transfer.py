"""A worker's part: it moves blocks between its KV cache and the folder."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.kernels.cpu.library import native
from vllm_plugin_lowbit.serving.config import lowbit_config
from vllm_plugin_lowbit.serving.cpu.prompt_cache.folder import PromptFolder
from vllm_plugin_lowbit.serving.loading import identity
from vllm_plugin_lowbit.serving.log_lines import logger
from vllm_plugin_lowbit.serving.methods import packed_tensors
from vllm_plugin_lowbit.step_plan import tensors_of
from vllm_plugin_lowbit.step_plan.recording import tensors_in
from vllm_plugin_lowbit.threads import in_parallel
from vllm_plugin_lowbit.weight import ceil_div

MOST_RESCUED = 256 << 20  # Bytes. Past that the disk is too slow, and blocks are left out.


class Entry(NamedTuple):
    name: str
    group: int  # Of vLLM's groups of layers.
    block: int


class BlockTransfer:
    def __init__(self, runner: Any, weights: str, rank: int) -> None:
        """`weights` is what `weights_digest` said before the model had a cache."""
        config, cache = runner.vllm_config, runner.kv_cache_config
        options = lowbit_config(config).options
        self._folder = PromptFolder(
            str(options.prompt_cache), int(options.prompt_cache_gb * 1e9), rank
        )
        layers = config.compilation_config.static_forward_context
        self._groups = [
            _by_block([layers[name].kv_cache for name in group.layer_names], cache.num_blocks)
            for group in cache.kv_cache_groups
        ]
        self.identity = identity.digest_of(
            identity.of_build(),
            identity.of_config(config.model_config),
            identity.of_settings(config.model_config, options),
            (native.active_isa(), torch.backends.cpu.get_cpu_capability(), bool(runner.planned)),
            (cache.kv_cache_groups, config.cache_config.cache_dtype, weights),
        )
        self._lock = threading.Lock()
        self._unwritten: dict[str, Entry | torch.Tensor] = {}  # A tensor is a rescued copy.
        self._writer = ThreadPoolExecutor(1, "lowbit-prompt-cache")
        self._buffer = self._new_buffer()
        with self._warning():
            self._folder.prepare()
            self._writer.submit(self._trim)

    def save(self, entries: Sequence[Entry]) -> None:
        """Returns at once. The last will count as the most recently used."""
        with self._lock:
            for entry in entries:
                self._unwritten.setdefault(entry.name, entry)
        self._writer.submit(self._write_all, [entry.name for entry in entries])

    def rescue(self, names: Collection[str]) -> None:
        """Copies those that are not written yet, as their blocks are about to be used again."""
        with self._lock:
            held = sum(len(x) for x in self._unwritten.values() if isinstance(x, torch.Tensor))
            for name in self._unwritten.keys() & names:
                if isinstance(entry := self._unwritten[name], Entry):
                    del self._unwritten[name]
                    if held < MOST_RESCUED:
                        self._unwritten[name] = copy = self._gather(entry, self._new_buffer())
                        held += len(copy)

    def load(self, entries: Sequence[Entry]) -> list[str]:
        """Returns the names of those that it could not read."""
        try:
            self._folder.prepare()
        except OSError:
            return [entry.name for entry in entries]
        # Neighbours share huge pages, so each thread takes a run of them.
        share = ceil_div(len(entries), host.usable_cores())
        runs = [entries[start : start + share] for start in range(0, len(entries), share)]
        return [name for failed in in_parallel(self._read_all, runs) for name in failed]

    def flush(self) -> None:
        self._writer.submit(bool).result()

    def _read_all(self, entries: Sequence[Entry]) -> list[str]:
        buffer, failed = self._new_buffer(), {entry.name for entry in entries}
        for entry in entries:
            data, pairs = self._pair(entry, buffer)
            with contextlib.suppress(OSError):
                if self._folder.read(entry.name, data.numpy().data):
                    for cached, stored in pairs:
                        cached.copy_(stored)
                    failed.remove(entry.name)
        return list(failed)

    @torch.inference_mode()
    def _write_all(self, names: Sequence[str]) -> None:
        for name in names:
            is_needed = False
            with self._warning():
                is_needed = not self._folder.mark_used(name)
            with self._lock:
                data = self._unwritten.pop(name, None)
                if is_needed and isinstance(data, Entry):
                    data = self._gather(data, self._buffer)
            if is_needed and isinstance(data, torch.Tensor):
                with self._warning():
                    self._folder.write(name, data.numpy().data)

    def _trim(self) -> None:
        with self._warning():
            self._folder.trim()

    def _gather(self, entry: Entry, buffer: torch.Tensor) -> torch.Tensor:
        data, pairs = self._pair(entry, buffer)
        for cached, stored in pairs:
            stored.copy_(cached)
        return data

    def _pair(self, entry: Entry, buffer: torch.Tensor) -> tuple[torch.Tensor, list]:
        """The entry's bytes in `buffer`, and each tensor of its block beside its part of those."""
        parts = [tensor[entry.block] for tensor in self._groups[entry.group]]
        sizes = [part.nbytes for part in parts]
        data = buffer[: sum(sizes)]
        stored = zip(parts, data.split(sizes) if parts else (), strict=True)
        return data, [(part, piece.view(part.shape)) for part, piece in stored]

    def _new_buffer(self) -> torch.Tensor:
        size = max(sum(tensor[0].nbytes for tensor in group) for group in self._groups)
        return torch.empty(size, dtype=torch.uint8)

    @contextlib.contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or str(error)
            logger.warning_once("lowbit cannot keep prompts in %s: %s", self._folder.path, cause)


def weights_digest(model: torch.nn.Module) -> str:
    """Of the values themselves, wherever they came from. It includes the tables of RoPE."""
    stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    # Other integers are working memory, which may hold anything.
    own = [
        tensor
        for tensor in tensors_of(model)
        if tensor.is_cpu and tensor.numel() and (tensor.is_floating_point() or id(tensor) in stored)
    ]
    return identity.digest_of(identity.checksums([*packed_tensors(model), *own]))


def _by_block(caches: Sequence[Any], blocks: int) -> list[torch.Tensor]:
    """As bytes, with a row for each block. Layers may share a cache."""
    distinct = {tensor.data_ptr(): tensor for tensor in tensors_in(caches)}
    return [tensor.view(torch.uint8).unflatten(0, (blocks, -1)) for tensor in distinct.values()]
