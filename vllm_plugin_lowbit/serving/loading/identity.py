"""What a cache's entries depend on, so that none is used once any of it has changed."""

import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path

import torch
import xxhash
from vllm.config import ModelConfig

import vllm_plugin_lowbit
from vllm_plugin_lowbit.installation import version_of
from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.threads import in_parallel

LIBRARIES = ("vllm", "torch", "transformers", "gguf", "numpy", "pillow")
# Any other option may change a bit.
HARMLESS = {"weight_cache", "prompt_cache", "prompt_cache_gb", "request_mb", "long_texts"}
SAMPLES, SAMPLE_BYTES = 64, 4096
BYTES_PER_TASK = 16 << 20


def digest_of(*facts: object) -> str:
    text = json.dumps(facts, default=lambda odd: sorted(odd) if type(odd) is set else repr(odd))
    return xxhash.xxh3_128_hexdigest(text.encode())


def checksums(tensors: Iterable[torch.Tensor]) -> list[str]:
    """Of their bytes, on all cores."""
    flat = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors]
    runs = [tensor.split(BYTES_PER_TASK) for tensor in flat]
    arrays = [piece.numpy() for pieces in runs for piece in pieces]
    sums = iter(in_parallel(xxhash.xxh3_128_hexdigest, arrays))
    return [digest_of([next(sums) for _ in pieces]) for pieces in runs]


@functools.cache
def of_build() -> str:
    """By its files, since a checkout changes while its version stays."""
    package = Path(vllm_plugin_lowbit.__file__).parent
    files = sorted([*package.rglob("*.py"), *package.glob("_cpu*.so")])
    sums = [xxhash.xxh3_128_hexdigest(file.read_bytes()) for file in files]
    return digest_of(sums, list(map(version_of, LIBRARIES)))


def of_settings(model: ModelConfig, options: Options) -> str:
    kinds = model.dtype, model.head_dtype, model.runner_type, model.convert_type, model.model_impl
    return digest_of(kinds, options.model_dump(exclude=HARMLESS))


def of_config(model: ModelConfig) -> str:
    return digest_of(model.hf_config.to_dict(), model.hf_text_config.to_dict())


def of_file(file: Path) -> str:
    """Any write moves its time of change. The samples are for images that give all files one."""
    with file.open("rb") as stream:
        facts = os.fstat(stream.fileno())
        starts = range(0, facts.st_size, facts.st_size // SAMPLES + 1)
        sample = b"".join(os.pread(stream.fileno(), SAMPLE_BYTES, start) for start in starts)
    times = facts.st_mtime_ns, facts.st_ctime_ns
    return digest_of(facts.st_size, facts.st_ino, times, xxhash.xxh3_128_hexdigest(sample))
