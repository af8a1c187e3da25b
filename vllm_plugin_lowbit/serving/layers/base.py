"""What the methods of all kinds of layer do alike."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.installation import DISTRIBUTION, version_of
from vllm_plugin_lowbit.serving.gpu.trial import StockLayer
from vllm_plugin_lowbit.serving.loading.matrix_loader import LoadSettings, MatrixLoader, Packed
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder

COMPILE_KEY = "lowbit_layouts"


class PackedMethod:
    """Passes a layer's stored tensors to a `MatrixLoader`, and computes with what that packs."""

    requires_device_loading = False
    settings: LoadSettings
    loader: MatrixLoader
    kernel_names: frozenset[str] = frozenset()
    weights: Sequence[kernels.PackedWeight] = ()
    stacks: Sequence[kernels.PackedExperts] = ()
    stock: Sequence[StockLayer] = ()  # Where vLLM's kernels have taken the layer.

    def add_placeholders(
        self,
        layer: torch.nn.Module,
        receive: Callable,
        prefix: str = "",
        extra: Mapping[str, int] | None = None,
    ) -> None:
        """Registers an empty parameter for each tensor that the format can have.

        vLLM hands each stored tensor, whole, to `receive(suffix, parameter, tensor, ...)`.
        """
        suffixes = {"weight": 0, **self.settings.format.suffixes, **(extra or {})}
        for suffix, output_dim in suffixes.items():
            empty = torch.empty(0, dtype=self.loader.dtype, device=self.settings.device)
            placeholder = Placeholder(empty, requires_grad=False)
            placeholder.weight_loader = partial(receive, suffix)
            vars(placeholder.weight_loader)["supports_moe_loading"] = bool(prefix)
            placeholder.outputs_along = output_dim
            layer.register_parameter(prefix + suffix, placeholder)

    def commit(self, weights: Sequence[Packed], *dtypes: torch.dtype) -> None:
        """The last thing before a layer serves: its kernels are tried, and its layouts noted.

        `dtypes` are those of the inputs that it will multiply.
        """
        activations = self.settings.options.activations
        for weight, dtype in itertools.product(weights, dtypes):
            self.kernel_names |= kernels.self_check(weight, dtype, activations=activations)
        self.kernel_names |= {each.name for each in self.stock}
        stock = [(each.name, each.description) for each in self.stock]
        layouts = [w.layout if isinstance(w, kernels.PackedWeight) else w.layouts for w in weights]
        # vLLM caches compiled graphs, and ours hold layouts as constants. It takes its key from the
        # config at the first forward pass, and so after every layer has added to it.
        if isinstance(extra := self.settings.engine.additional_config, dict):
            described = repr((extra.get(COMPILE_KEY) or version_of(DISTRIBUTION), layouts, stock))
            extra[COMPILE_KEY] = hashlib.sha256(described.encode()).hexdigest()
