"""Refuses a model that cannot fit, before it is loaded or even downloaded."""

import json
import math
import re
from pathlib import Path
from typing import Any

import psutil
from vllm.config import VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.formats.files import is_gguf
from vllm_plugin_lowbit.formats.rounding import SCHEMES, is_in_tower, is_ordinary
from vllm_plugin_lowbit.quantization.config import LowbitConfig
from vllm_plugin_lowbit.quantization.loader import WEIGHTS_FILES


def check_room(config: VllmConfig, lowbit: LowbitConfig) -> None:
    """The estimate errs on the low side, so that no model that fits is refused."""
    if config.device_config.device_type != "cpu":
        return  # A GPU's allocator fails cleanly, where the system would kill this process.
    parallel = config.parallel_config
    ranks = parallel.world_size * (
        parallel.data_parallel_size if parallel.enable_expert_parallel else 1
    )
    needed = _weight_bytes(config, lowbit) * parallel.local_world_size // ranks
    free = host.free_memory() + psutil.swap_memory().free
    if needed > free:
        raise ValueError(
            f"The model's weights need at least {host.size_text(needed)} of memory, but "
            f"{host.size_text(free)} is free. Use a smaller model or fewer bits; `lowbit inspect` "
            "gives the size of any checkpoint."
        )


def _weight_bytes(config: VllmConfig, lowbit: LowbitConfig) -> int:
    model: Any = config.model_config
    extra: Any = config.load_config.model_loader_extra_config
    if name := extra.get(WEIGHTS_FILES, {}).get(model.model):
        from vllm_plugin_lowbit.formats.gguf.container import parts_of

        return sum(
            part.stat().st_size
            for part in (parts_of(Path(name)) if is_gguf(Path(name)) else [Path(name)])
        )
    stored = get_safetensors_params_metadata(model.model, revision=model.revision)
    # A folder may also hold a second copy of the model, which its index leaves out.
    index = Path(model.model, "model.safetensors.index.json")
    listed = json.loads(index.read_bytes())["weight_map"] if index.exists() else stored
    rounding, layers = (
        lowbit.format.rounding(lowbit.options.weights),
        model.get_total_num_hidden_layers(),
    )
    return sum(
        _tensor_bytes(name, header, rounding, model.dtype.itemsize)
        for name, header in stored.items()
        if name in listed and name != "__metadata__" and not _may_stay_on_disk(name, layers)
    )


def _may_stay_on_disk(name: str, layers: int) -> bool:
    """Layers for drafting, a head that may be tied, and towers that may be switched off."""
    number = re.search(r"\.layers\.(\d+)\.", name)
    is_extra = bool(number and int(number[1]) >= layers)
    return is_extra or name.startswith(("mtp.", "lm_head.")) or is_in_tower(name)


def _tensor_bytes(name: str, header: dict[str, Any], rounding: str, float_size: int) -> int:
    (start, end), count = header["data_offsets"], math.prod(header["shape"])
    is_linear = len(header["shape"]) > 1 and "embed" not in name
    if rounding != "keep" and is_linear and is_ordinary(name.removesuffix(".weight")):
        return count * (SCHEMES[rounding][0] or 8) // 8
    return count * float_size if header["dtype"] == "F32" else end - start
