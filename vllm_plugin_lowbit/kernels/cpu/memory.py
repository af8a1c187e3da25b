"""Memory for what lives as long as the model."""

import contextlib
import mmap

import torch

from vllm_plugin_lowbit import host, topology

# Released pages must be faulted in again, so a release for each expert slows loading by half.
GROWTH_BETWEEN_RELEASES = 1 + 1 / 16

_allocated = _allocated_at_release = 0


def allocate(size: int) -> torch.Tensor:
    """Memory of its own, on huge pages, where loading's short-lived tensors leave no holes."""
    _release_scratch_for(size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Some kernels are built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(memory, dtype=torch.uint8)
    topology.spread_over_nodes(tensor.data_ptr(), size)
    return tensor


def _release_scratch_for(size: int) -> None:
    """Nothing that lasts comes from malloc, so the pages that it holds would lie unused."""
    global _allocated, _allocated_at_release
    _allocated += size
    if _allocated > _allocated_at_release * GROWTH_BETWEEN_RELEASES:
        _allocated_at_release = _allocated
        host.release_freed_memory()
