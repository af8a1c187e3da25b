"""Loading a torchao static FP8 file into any PyTorch model."""

import copy
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, TypeGuard

import torch

from vllm_plugin_lowbit.checkpoint.torchao import TorchaoFile, examples
from vllm_plugin_lowbit.formats import CheckpointError
from vllm_plugin_lowbit.hf.layers import PackedLinear
from vllm_plugin_lowbit.kernels.backends import device_or_default
from vllm_plugin_lowbit.weight import QuantizedWeight


def load_torchao_fp8_static_model(
    *,
    ckpt_path: str | PathLike[str],
    base_model_or_factory: torch.nn.Module | Callable[[], torch.nn.Module],
    device: torch.device | str | None = None,
    strict: bool = True,
) -> torch.nn.Module:
    """Returns the model in eval mode, with each FP8 layer that has an activation scale packed.

    A module is changed in place, but only once the file is known to fit it. `device` defaults to
    the GPU if there is one. With `strict`, a missing or unexpected tensor is an error.
    """
    file = TorchaoFile(Path(ckpt_path))
    is_module = isinstance(base_model_or_factory, torch.nn.Module)
    model = base_model_or_factory if is_module else base_model_or_factory()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"base_model_or_factory gave {type(model).__name__}, not a torch.nn.Module")
    device = device_or_default(device)

    modules = dict(model.named_modules(remove_duplicate=False))
    linears = {name: layer for name, layer in modules.items() if _is_plain_linear(layer)}
    quantized = {name: weight for name, weight in file.quantized.items() if name in linears}
    if not quantized:
        raise CheckpointError(
            f"{file.path} has none of the model's linear layers in FP8. It has "
            f"{examples(file.quantized)}, and the model has {examples(linears)}."
        )
    others = file.quantized.keys() - quantized.keys()
    plain = dict(file.plain()) | {f"{n}.weight": file.quantized[n].dequantize() for n in others}
    _check_fit(file.path, model, plain, quantized, strict)

    packed = {
        name: PackedLinear(
            weight, linears[name].bias, device=device, dtype=linears[name].weight.dtype
        )
        for name, weight in quantized.items()
    }
    for name, layer in packed.items():
        model.set_submodule(name, layer)
    _untie_those_that_differ(model, plain)
    model.load_state_dict(plain, strict=False)
    return model.to(device).eval()


def _is_plain_linear(layer: torch.nn.Module) -> TypeGuard[torch.nn.Linear]:
    """Whether replacing it loses nothing."""
    return (
        isinstance(layer, torch.nn.Linear)
        and getattr(layer.forward, "__func__", None) is torch.nn.Linear.forward
        and set(layer.state_dict(keep_vars=True)) <= {"weight", "bias"}
        and not (layer._forward_hooks or layer._forward_pre_hooks)
    )


def _untie_those_that_differ(model: torch.nn.Module, stored: dict[str, Any]) -> None:
    """A head that was rounded must not overwrite the embedding that it was tied to."""
    first_values: dict[int, torch.Tensor] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name in stored:
            first = first_values.setdefault(id(parameter), stored[name])
            if first is not stored[name] and not torch.equal(first, stored[name]):
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, copy.deepcopy(parameter))


def _check_fit(
    path: Path,
    model: torch.nn.Module,
    plain: dict[str, Any],
    quantized: dict[str, QuantizedWeight],
    strict: bool,
) -> None:
    wanted = model.state_dict(keep_vars=True)
    stored = plain | {f"{name}.weight": weight.codes for name, weight in quantized.items()}
    for name in wanted.keys() & stored.keys():
        found, needed = (
            list(getattr(value, "shape", ())) for value in (stored[name], wanted[name])
        )
        if found != needed:
            raise CheckpointError(f"{name} has shape {found} in {path}, but {needed} in the model.")
        if name in plain and getattr(wanted[name], "is_meta", False):
            raise ValueError(f"{name} is on the meta device. Build the model on the CPU.")
    filled = {id(wanted[name]) for name in wanted.keys() & plain.keys()}  # Under any of its names.
    missing = [name for name in wanted if name not in stored and id(wanted[name]) not in filled]
    unexpected = [name for name in stored if name not in wanted]
    if strict and (missing or unexpected):
        raise CheckpointError(
            f"{path} does not fit the model. Missing: {examples(missing)}. Unexpected: "
            f"{examples(unexpected)}. Pass strict=False to load the rest."
        )
