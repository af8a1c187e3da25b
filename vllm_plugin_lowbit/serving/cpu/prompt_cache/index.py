"""The scheduler's part: it says which blocks to write, and which to read back for a request."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from vllm.v1.core.block_pool import BlockHashToBlockMap, BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.kv_cache_utils import (
    BlockHashWithGroupId,
    KVCacheBlock,
    get_block_hash,
    get_group_id,
)
from vllm.v1.request import Request

from vllm_plugin_lowbit.serving.cpu.prompt_cache.folder import entry_path
from vllm_plugin_lowbit.serving.cpu.prompt_cache.transfer import Entry
from vllm_plugin_lowbit.serving.loading import identity
from vllm_plugin_lowbit.step_plan.recording import tensors_in

Key = BlockHashWithGroupId
THIS_START = uuid.uuid4().hex


class WatchedHashes(BlockHashToBlockMap):
    """vLLM's map from hashes to blocks, which notes its changes."""

    def __init__(self, blocks: list[KVCacheBlock]) -> None:
        super().__init__(blocks)
        self.used: dict[Key, None] = {}  # The latest last.
        self.removed: set[Key] = set()
        self.elsewhere: Callable[[Key], KVCacheBlock | None] | None = None

    def get_one_block(self, key: Key) -> KVCacheBlock | None:
        block = super().get_one_block(key)
        return self.elsewhere(key) if block is None and self.elsewhere else block

    def insert(self, key: Key, block: KVCacheBlock) -> None:
        super().insert(key, block)
        self.used[key] = None

    def pop(self, key: Key, block_id: int) -> KVCacheBlock | None:
        self.removed.add(key)
        return super().pop(key, block_id)

    def clear(self) -> None:
        self.removed.update(self._cache)
        super().clear()


class PromptIndex:
    def __init__(self, folder: str, pool: BlockPool, call_workers: Callable) -> None:
        self._folder, self._pool, self._call_workers = folder, pool, call_workers
        # A rank's blocks depend on the weights of all the others.
        self._identity = "".join(call_workers("open_prompt_cache")).encode()
        self._hashes = pool.cached_block_hash_to_block = WatchedHashes(pool.blocks)

    def save_new_blocks(self) -> None:
        """Call it between steps. A block gets its hash before the step that fills it."""
        self.rescue_unwritten()
        used, self._hashes.used = self._hashes.used, {}
        blocks = {key: self._hashes.get_one_block(key) for key in used}
        if entries := [self._entry(key, block) for key, block in blocks.items() if block]:
            self._call("save", entries)

    def rescue_unwritten(self) -> None:
        """Call it before anything writes to blocks that have lost their hashes."""
        if removed := self._hashes.removed:
            self._call("rescue", set(map(self._name, removed)))
            removed.clear()

    def note_use(self, blocks: KVCacheBlocks) -> None:
        """The first blocks count as used last, since the later ones are of no use without them."""
        for group in blocks.blocks:
            for block in reversed(group):
                if block.block_hash is not None:
                    others = self._pool.cached_block_hashes_by_block.get(block.block_id, ())
                    for key in (*others, block.block_hash):
                        self._hashes.used[key] = self._hashes.used.pop(key, None)

    def restore(self, request: Request, look_up: Callable[[], KVCacheBlocks]) -> None:
        """Reads the blocks that `look_up` would return if all those on disk were in memory."""
        unreadable: set[str] = set()
        while True:
            found, stand_ins = self._look_on_disk(look_up, unreadable)
            missing = [stand_ins[id(block)] for block in found if id(block) in stand_ins]
            present = [block for block in found if id(block) not in stand_ins]
            evictable = sum(block.ref_cnt == 0 for block in present)
            if not 0 < len(missing) <= self._pool.get_num_free_blocks() - evictable:
                return
            self._pool.touch(present)
            new = self._pool.get_new_blocks(len(missing))
            failed = self._read(request, dict(zip(missing, new, strict=True)))
            self._pool.free_blocks(reversed(present + new))
            if not failed:
                return
            unreadable |= failed  # A shorter prefix may need other blocks.

    def _look_on_disk(
        self, look_up: Callable[[], KVCacheBlocks], unreadable: set[str]
    ) -> tuple[list[KVCacheBlock], dict[int, Key]]:
        """The blocks of the longest prefix, and the key of each stand-in by its `id`."""
        stand_ins: dict[Key, KVCacheBlock] = {}

        def on_disk(key: Key) -> KVCacheBlock | None:
            name = self._name(key)
            if name in unreadable or not os.access(entry_path(self._folder, name), os.F_OK):
                return None
            return stand_ins.setdefault(key, KVCacheBlock(-1))

        self._hashes.elsewhere = on_disk
        try:
            found = [block for group in look_up().blocks for block in group if not block.is_null]
        finally:
            self._hashes.elsewhere = None
        keys = {id(block): key for key, block in stand_ins.items()}
        return found, {id(block): keys[id(block)] for block in found if id(block) in keys}

    def _read(self, request: Request, blocks: dict[Key, KVCacheBlock]) -> set[str]:
        self.rescue_unwritten()
        entries = [self._entry(key, block) for key, block in blocks.items()]
        failed = set[str]().union(*self._call("load", entries))
        counts = {each: count for count, each in enumerate(request.block_hashes, 1)}
        for (key, block), entry in zip(blocks.items(), entries, strict=True):
            if entry.name not in failed:
                tokens = counts[get_block_hash(key)] * self._pool.hash_block_size
                self._pool._insert_block_hash(key, block, tokens)
        return failed

    def _entry(self, key: Key, block: KVCacheBlock) -> Entry:
        return Entry(self._name(key), get_group_id(key), block.block_id)

    def _name(self, key: Key) -> str:
        """vLLM's hash covers the tokens so far, the adapter, the images and `cache_salt`."""
        return hashlib.sha256(self._identity + key).hexdigest()

    def _call(self, method: str, argument: Iterable) -> list[Any]:
        return self._call_workers("move_blocks", args=(method, argument))


def key_by_pixels(request: Request) -> None:
    """An image's name may be the client's choice, and omits how this server has prepared it."""
    if not request.mm_features:
        return
    features = []
    for feature in request.mm_features:
        tensors = tensors_in(feature.data.get_data()) if feature.data else []
        digest = identity.digest_of(identity.checksums(tensors)) if tensors else THIS_START
        features.append(replace(feature, identifier=f"{feature.identifier}|pixels:{digest}"))
    request.mm_features = features
    request.block_hashes.clear()
    request.update_block_hashes()
