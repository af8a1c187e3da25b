"""Any low-bit checkpoint as an ordinary transformers model, and its tokenizer.

transformers is imported on use, since the rest of `hf` works without it.
"""

import warnings
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from vllm_plugin_lowbit.formats import advice_on_serving
from vllm_plugin_lowbit.hf.layers import PackedModule
from vllm_plugin_lowbit.kernels.backends import device_or_default
from vllm_plugin_lowbit.options import Activations, Options, Weights, may_quantize
from vllm_plugin_lowbit.weight import FLOAT_DTYPES

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from vllm_plugin_lowbit.checkpoint.kinds import Contents


def load_model(
    path: str | PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    activations: Activations = "auto",
    weights: Weights | None = None,
) -> "PreTrainedModel":
    """A causal language model in eval mode, whose quantized layers stay packed.

    `path` is a folder, a name on the hub, or a GGUF or torchao file. `device` defaults to the GPU
    if there is one. `dtype` defaults to fp32 on a CPU, and to the checkpoint's on a GPU.
    `weights` rounds a checkpoint that is not quantized, exactly as the engine's option does.
    Without it they are kept, with a warning if the engine would round them.
    """
    from vllm_plugin_lowbit.checkpoint.opening import open_checkpoint

    may_quantize(activations)
    rounding = Options().updated({"weights": "keep" if weights is None else weights}).weights
    if dtype not in (None, *FLOAT_DTYPES):
        raise ValueError(f"dtype is {dtype!r}. Choose from {FLOAT_DTYPES}.")
    name = fspath(path)
    contents = open_checkpoint(name).read()
    if weights is None and (advice := advice_on_serving(contents.format, rounding)):
        warnings.warn(f"The weights of {name} are kept as they are stored. {advice}", stacklevel=2)
    return build_model(name, contents, dtype, device, activations, rounding)


def build_model(
    name: str,
    contents: "Contents",
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    activations: Activations = "auto",
    weights: Weights = "keep",
    packs_floats: bool = False,
) -> "PreTrainedModel":
    """With `packs_floats`, 16-bit matrices keep their size and run on our kernels too."""
    from vllm_plugin_lowbit.checkpoint.folder import is_local
    from vllm_plugin_lowbit.hf.chunked_loss import use_chunked_loss
    from vllm_plugin_lowbit.hf.filling import Filler
    from vllm_plugin_lowbit.hf.recomputing import recompute_activations

    if contents.warning:
        warnings.warn(contents.warning, stacklevel=3)
    config, device = contents.config, device_or_default(device)
    config.name_or_path = str(Path(name).expanduser().absolute()) if is_local(name) else name
    usual: Any = torch.float32 if device.type == "cpu" else config.dtype or torch.bfloat16
    filler = Filler(contents, dtype or usual, device, activations, weights, packs_floats)
    filler.run()
    model = filler.model
    model.generation_config = contents.generation or model.generation_config
    if any(isinstance(layer, PackedModule) for layer in model.modules()):
        model.save_pretrained = partial(_save_only_adapters, model)
        model.base_model.register_forward_pre_hook(partial(_check_trainable_copies, model))
    use_chunked_loss(model)
    recompute_activations(model)
    return model.to(device).eval()


def load_tokenizer(path: str | PathLike[str]) -> "PreTrainedTokenizerBase":
    """The tokenizer that `vllm serve` uses for the same `path`."""
    from vllm_plugin_lowbit.checkpoint.opening import open_checkpoint

    return open_checkpoint(fspath(path)).tokenizer()


def _save_only_adapters(model: "PreTrainedModel", *args: Any, **kwargs: Any) -> None:
    if not model._hf_peft_config_loaded:
        raise RuntimeError(
            "Packed weights cannot be saved, so the files would lack most of the model. Keep the "
            "original checkpoint, and save the adapter with the PEFT model's save_pretrained."
        )
    return type(model).save_pretrained(model, *args, **kwargs)


def _check_trainable_copies(model: torch.nn.Module, *_: object) -> None:
    """PEFT would copy a packed layer for `modules_to_save`, and neither train nor load it."""
    for name, layer in model.named_modules() if hasattr(model, "peft_config") else ():
        if isinstance(layer, PackedModule) and ".modules_to_save." in name:
            raise RuntimeError(
                f"{name.partition('.modules_to_save.')[0]} is packed and cannot be trained in "
                "full. Move it from modules_to_save to target_modules."
            )
