"""torchao's static FP8 files: `torch.save` of `state_dict`, `act_scales` and `fp8_dtype`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from vllm_plugin_lowbit.checkpoint.torchao_pickle import Wrapper, load_pickle
from vllm_plugin_lowbit.formats.fp8 import CODE_DTYPES, Fp8Scheme
from vllm_plugin_lowbit.formats.stored import CheckpointError, StoredMatrix
from vllm_plugin_lowbit.weight import QuantizedWeight

KEYS = ("state_dict", "act_scales", "fp8_dtype")
QUANTIZATION_CONFIG = {"quant_method": "fp8", "activation_scheme": "static"}
SCHEME = Fp8Scheme("tensor or channel", is_static=True)
HEAD = "lm_head.weight"


def examples(names: Iterable[object]) -> str:
    return ", ".join(f"{name!r:.100}" for name in islice(names, 3)) or "nothing"


class TorchaoFile:
    """Its FP8 layers that have an activation scale are `quantized`. All else is `plain`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = load_pickle(path)
        found = list(content) if isinstance(content, Mapping) else [type(content).__name__]
        if missing := [key for key in KEYS if key not in found]:
            holds = f"It holds {examples(found)}, not {examples(KEYS)}"
            raise self._error(f"has no {missing[0]!r}. {holds}")
        for key in KEYS[:2]:
            named = content[key]
            if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
                raise self._error(f"has a {key} that is no dict by name")
        self._dtype = self._parse_dtype(content["fp8_dtype"])
        self._state: dict[str, Any] = dict(content["state_dict"])
        wrapped = [name for name, value in self._state.items() if isinstance(value, Wrapper)]
        layers = [name.removesuffix(".weight") for name in wrapped if name.endswith(".weight")]
        self.quantized = {
            layer: self._read(f"{layer}.weight", scale)
            for layer, scale in self._match(content["act_scales"], layers).items()
        }

    def plain(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._state.items():
            if name.removesuffix(".weight") not in self.quantized:
                is_fp8 = isinstance(value, Wrapper)
                yield name, self._read(name, 1.0).dequantize() if is_fp8 else value

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """As a checkpoint with `QUANTIZATION_CONFIG` would name them."""
        yield from self.plain()
        for layer, weight in self.quantized.items():
            yield f"{layer}.weight", weight.codes
            yield f"{layer}.weight_scale", weight.scales[0].values
            yield f"{layer}.input_scale", torch.tensor(weight.input_scale, dtype=torch.float32)

    @property
    def has_own_head(self) -> bool:
        """A tied model's `state_dict` lists its embedding under the head's name too."""
        head = self._state.get(HEAD)
        if head is None or isinstance(head, Wrapper):
            return head is not None
        others = (value for name, value in self._state.items() if name != HEAD)
        return not any(type(other) is type(head) and torch.equal(other, head) for other in others)

    def _parse_dtype(self, given: object) -> torch.dtype:
        name = str(given).lower().removeprefix("torch.").removeprefix("float8_")
        for dtype in CODE_DTYPES:
            if str(dtype) == f"torch.float8_{name}":
                return dtype
        raise self._error(
            f"has fp8_dtype = {given!r:.100}, but lowbit reads {examples(CODE_DTYPES)}"
        )

    def _match(self, scales: Mapping[str, object], layers: list[str]) -> dict[str, object]:
        spellings = (
            scales,
            {f"model.{name}": scale for name, scale in scales.items()},
            {name.removeprefix("model."): scale for name, scale in scales.items()},
        )
        matches = [
            {layer: named[layer] for layer in layers if layer in named} for named in spellings
        ]
        best = max(matches, key=len)
        if not best:
            raise self._error(
                f"has act_scales that match none of its FP8 layers. They name {examples(scales)}, "
                f"and the layers are {examples(layers)}"
            )
        # A prefix that was dropped where it stood is absent from layers that never had it.
        return {layer: scales[layer] for layer in layers if layer in scales} | best

    def _read(self, name: str, input_scale: object) -> QuantizedWeight:
        wrapper = self._state[name]
        inner = getattr(getattr(wrapper, "original_weight_tensor", wrapper), "tensor_impl", wrapper)
        codes = getattr(inner, "float8_data", getattr(inner, "qdata", None))
        scale = getattr(inner, "scale", None)
        if type(codes) is not torch.Tensor or codes.dim() != 2 or not torch.is_tensor(scale):
            raise self._error(f"has no FP8 matrix and scale in {name}")
        if codes.dtype != self._dtype:
            raise self._error(f"has fp8_dtype = {self._dtype}, but {name} is {codes.dtype}")
        if getattr(inner, "transposed", False) or codes.shape != wrapper.shape:
            raise self._error(f"holds {name} transposed, which lowbit does not read")
        layer = name.removesuffix(".weight")
        if isinstance(input_scale, int | float):
            input_scale = torch.tensor(input_scale, dtype=torch.float32)
        if not isinstance(input_scale, torch.Tensor):
            raise self._error(
                f"has {input_scale!r:.100} in act_scales for {layer}, which is no number"
            )
        tensors = {
            "weight": codes,
            "weight_scale": scale.detach(),
            "input_scale": input_scale.detach().float(),
        }
        return SCHEME.read(StoredMatrix(layer, len(codes), codes.shape[1], tensors))

    def _error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path} {problem}. Check the script that saved it.")
