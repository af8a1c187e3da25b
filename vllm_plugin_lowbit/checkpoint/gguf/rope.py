"""transformers' `rope_parameters`, from GGUF's keys and its tensors of frequency factors."""

import math
from typing import Any

import torch

from vllm_plugin_lowbit.checkpoint.gguf.container import Container
from vllm_plugin_lowbit.checkpoint.gguf.settings import Settings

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


def rope_parameters(settings: Settings, file: Container, may_rotate_part: bool) -> dict[str, Any]:
    rotated = settings.rotated or settings.head_size
    least = 2 if may_rotate_part else settings.head_size
    if rotated % 2 or not least <= rotated <= settings.head_size:
        raise file.error(f"has rope.dimension_count = {rotated} for heads of {settings.head_size}")
    parameters: dict[str, Any] = {"rope_type": "default", "rope_theta": settings.rope_base}
    if may_rotate_part:  # Left out, it would be the family's usual share.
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
    kind, factor = settings.rope_scaling, settings.rope_factor or 1.0
    factor = factor if kind in ("linear", "yarn") else 1.0
    is_long = LONG in file.tensors or SHORT in file.tensors or kind == "longrope"
    if sum([FREQUENCIES in file.tensors, is_long, factor != 1 and (is_long or kind == "yarn")]) > 1:
        raise file.error("has two kinds of RoPE scaling at once")
    if FREQUENCIES in file.tensors:
        return _fixed_factors([each * factor for each in factors(FREQUENCIES)], settings)
    if is_long:
        return _long_rope(factors(LONG), factors(SHORT), original, settings) | {
            "attention_factor": settings.rope_attention_factor or 1.0
        }
    if kind == "yarn":
        return _yarn(settings, factor, original)
    return {} if factor == 1 else {"rope_type": "linear", "factor": factor}


def _yarn_gain(factor: float, weight: float = 1.0) -> float:
    """By how much YaRN lengthens queries and keys."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(settings: Settings, factor: float, original: int) -> dict[str, Any]:
    parameters = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": settings.yarn_fast or 32.0,
        "beta_slow": settings.yarn_slow or 1.0,
        "truncate": settings.yarn_truncates,
    }
    gain = _yarn_gain(factor)
    if damping := settings.yarn_damping:
        weight = settings.yarn_gain or 1.0
        parameters |= {"mscale": weight, "mscale_all_dim": damping}
        gain = _yarn_gain(factor, weight) / _yarn_gain(factor, damping)
    if (multiple := settings.rope_attention_factor or 1) != 1:
        parameters["attention_factor"] = gain * multiple
    return parameters if factor != 1 or "attention_factor" in parameters else {}


def ambiguous_field(settings: Settings) -> str | None:
    """One that changes YaRN in a way which only the original config can tell."""
    if settings.yarn_extrapolation not in (-1, 1):
        return "yarn_extrapolation"
    # The converter writes `attention_factor` here, but also `attn_factor`, which no engine applies.
    # The latter is recognized where it would cancel the usual gain.
    stated, usual = settings.yarn_attention_factor, _yarn_gain(settings.rope_factor)
    if stated and not any(math.isclose(stated, x, rel_tol=1e-4) for x in (usual, 1 / usual)):
        return "yarn_attention_factor"
    return None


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
