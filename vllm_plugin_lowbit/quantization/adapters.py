"""A patch to vLLM's LoRA manager, which changes nothing for a model that is not ours.

vLLM would wrap packed experts, which take no adapter, and would serve the base model under the
name of an adapter that fits none of its layers.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

from vllm.lora import model_manager
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.utils import is_in_target_modules
from vllm.model_executor.models.utils import is_pp_missing_parameter

from vllm_plugin_lowbit.quantization.linear import LowbitLinearMethod
from vllm_plugin_lowbit.quantization.moe import LowbitMoEMethod

NO_EXPERTS = "lowbit serves no adapters on routed experts."
# Under "all-linear", PEFT doubles the rank of fused experts even where they got no adapter.
FUSED_EXPERTS_PATTERN = r".*\.gate_up_proj"


@functools.cache
def patch_lora_manager() -> None:
    manager: Any = model_manager.LoRAModelManager
    add_adapter, matches = manager._add_adapter, manager._match_target_modules
    is_supported = model_manager.is_supported_lora_module
    helper: Any = PEFTHelper
    validate = helper.validate_legal

    def validate_legal(self: Any, *args: Any) -> None:
        checked = copy.copy(self)
        checked.rank_pattern = dict(self.rank_pattern)
        checked.rank_pattern.pop(FUSED_EXPERTS_PATTERN, None)
        validate(checked, *args)

    def is_supported_lora_module(name: str, module: Any, *args: Any) -> bool:
        return not _is_our_experts(module) and is_supported(name, module, *args)

    def _match_target_modules(self: Any, name: str) -> bool:
        is_match = matches(self, name)
        if is_match and _is_our_experts(self.model.get_submodule(name)):
            raise ValueError(f"--lora-target-modules names {name}, but {NO_EXPERTS}")
        return is_match

    def _add_adapter(self: Any, adapter: Any) -> None:
        methods = (getattr(layer, "quant_method", None) for layer in self.model.modules())
        if any(isinstance(method, LowbitLinearMethod) for method in methods):
            _check_fit(self, adapter)
        add_adapter(self, adapter)

    model_manager.is_supported_lora_module = is_supported_lora_module  # type: ignore[assignment]
    manager._match_target_modules, manager._add_adapter = _match_target_modules, _add_adapter
    helper.validate_legal = validate_legal


def _is_our_experts(module: Any) -> bool:
    experts = getattr(module, "routed_experts", None)
    return isinstance(getattr(experts, "quant_method", None), LowbitMoEMethod)


def _layer_names(manager: Any) -> Iterator[str]:
    for name in manager.modules:
        yield name
        yield from manager.packed_modules.get(name, ())


def _check_fit(manager: Any, adapter: Any) -> None:
    names = set(_layer_names(manager))
    for name in list(adapter.loras):
        if ".experts." in f"{name}.":
            raise ValueError(
                f"The adapter changes {name}, but {NO_EXPERTS} Train it without that layer."
            )
        # transformers renames Mixtral's block, and PEFT saves the new name.
        if name not in names and (old := name.replace(".mlp.", ".block_sparse_moe.")) in names:
            adapter.loras[old] = adapter.loras.pop(name)
    used = {id(manager._get_lora_layer_weights(adapter, name)) for name in names}
    unused = [
        name
        for name, weights in adapter.loras.items()
        if id(weights) not in used and not is_pp_missing_parameter(f"{name}.", manager.model)
    ]
    # Layers that the user has excluded, and a multimodal model's towers, are left out on purpose.
    lost = [
        name
        for name in unused
        if is_in_target_modules(
            name, manager.lora_config.target_modules, manager.packed_modules_mapping
        )
        and manager._get_punica_wrapper(name) is not None
    ]
    if lost or (unused and len(unused) == len(adapter.loras)):
        raise ValueError(
            f"The adapter changes {(lost or unused)[0]}, which matches no layer that takes one. "
            "Check that it was trained on this model, and the flags --lora-target-modules and "
            "--enable-lora-embedding-modules."
        )
