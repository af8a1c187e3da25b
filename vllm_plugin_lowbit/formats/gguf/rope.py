"""transformers' `rope_parameters`, from GGUF's keys and its tensors of frequency factors."""

import math
from typing import Any

import torch

from vllm_plugin_lowbit.formats.gguf.container import Container
from vllm_plugin_lowbit.formats.gguf.settings import Settings

FREQUENCIES, LONG, SHORT = FACTOR_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)
STILL = 1e20  # A factor from which a pair of elements does not turn at all.
LLAMA_3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def rope_parameters(settings: Settings, file: Container) -> dict[str, Any]:
    rotated = settings.rotated or settings.head_size
    if rotated % 2 or not 0 < rotated <= settings.head_size:
        raise file.error(f"rotates {rotated} elements of a head of {settings.head_size}")
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": settings.rope_base}
    if rotated != settings.head_size:
        parameters["partial_rotary_factor"] = _share(rotated, settings.head_size)
    return parameters | _scaling(settings, file, rotated)


def _share(part: int, whole: int) -> float:
    """It is multiplied and rounded down again, so half an element more keeps the product whole."""
    return part / whole if int(part / whole * whole) == part else (part + 0.5) / whole


def _scaling(settings: Settings, file: Container, rotated: int) -> dict[str, Any]:
    def factors(name: str) -> list[float]:
        values = file.tensors[name].dequantize() if name in file.tensors else torch.empty(0)
        if values.shape != (rotated // 2,) or not (values.isfinite() & (values > 0)).all():
            raise file.error(f"needs {rotated // 2} positive factors in {name}")
        return values.tolist()

    original = settings.original_context or settings.context
    factor = settings.rope_factor or settings.old_rope_factor or 1.0
    if FREQUENCIES in file.tensors:
        return _fixed_factors(factors(FREQUENCIES), settings)
    if LONG in file.tensors or SHORT in file.tensors or settings.rope_scaling == "longrope":
        return _long_rope(factors(LONG), factors(SHORT), original, settings) | {
            "attention_factor": settings.rope_attention_factor or 1.0
        }
    if settings.rope_scaling == "none" or factor == 1:
        return {}
    if settings.rope_scaling == "linear":
        return {"rope_type": "linear", "factor": factor}
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": settings.yarn_fast,
        "beta_slow": settings.yarn_slow,
        "truncate": settings.yarn_truncates,
    }


def _fixed_factors(factors: list[float], settings: Settings) -> dict[str, Any]:
    """Llama 3's rule if that gives them, since every backend has a fast path for it."""
    most, turning = max(factors), factors.count(1)
    if 0 < turning < len(factors) and min(factors[turning:]) >= STILL:
        share = _share(2 * turning, 2 * len(factors))
        return {"rope_type": "proportional", "partial_rotary_factor": share}

    def by_rule(index: int) -> float:
        wavelength = 2 * math.pi * settings.rope_base ** (index / len(factors))
        turns = LLAMA_3["original_max_position_embeddings"] / wavelength
        low, high = LLAMA_3["low_freq_factor"], LLAMA_3["high_freq_factor"]
        kept = min(max((turns - low) / (high - low), 0), 1)
        return 1 / ((1 - kept) / most + kept)

    if all(math.isclose(found, by_rule(i), rel_tol=1e-4) for i, found in enumerate(factors)):
        return {"rope_type": "llama3", "factor": most, **LLAMA_3} if most > 1 else {}
    return _long_rope(factors, factors, settings.context, settings) | {"attention_factor": 1.0}


def _long_rope(
    long: list[float], short: list[float], original: int, settings: Settings
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": long,
        "short_factor": short,
        "original_max_position_embeddings": original,
        "factor": settings.context / original,
    }
