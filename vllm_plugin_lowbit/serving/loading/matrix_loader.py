"""Where a layer's weights come from, and what is done to them before they are packed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from vllm.config import get_current_vllm_config

from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats import Format, StoredMatrix
from vllm_plugin_lowbit.formats.base import Floats
from vllm_plugin_lowbit.formats.incoming import IncomingMatrix
from vllm_plugin_lowbit.formats.rounding import is_ordinary, rounded
from vllm_plugin_lowbit.options import Options
from vllm_plugin_lowbit.serving.loading.compile_key import add_to_compile_key
from vllm_plugin_lowbit.serving.loading.placeholder import Placeholder
from vllm_plugin_lowbit.weight import QuantizedWeight

Packed = kernels.PackedWeight | kernels.PackedExperts


class WeightSource:
    """One layer's way to the checkpoint, or to made-up weights under `--load-format dummy`."""

    def __init__(self, format_: Format, options: Options) -> None:
        config = get_current_vllm_config()
        self.format = format_
        self.options = options
        self.device = torch.device(config.device_config.device_type)
        self.is_dummy = config.load_config.load_format == "dummy"
        self.schemes: Counter[str] = Counter()
        self.kernel_names: set[str] = set()
        self._config = config

    def add_placeholders(
        self,
        layer: torch.nn.Module,
        dtype: torch.dtype,
        receive: Callable,
        prefix: str = "",
        extra: Mapping[str, int] | None = None,
    ) -> None:
        """Registers an empty parameter for each tensor that the format can have.

        vLLM hands each stored tensor, whole, to `receive(suffix, parameter, tensor, ...)`.
        """
        for suffix, output_dim in {"weight": 0, **self.format.suffixes, **(extra or {})}.items():
            empty = torch.empty(0, dtype=dtype, device=self.device)
            placeholder = Placeholder(empty, requires_grad=False)
            placeholder.weight_loader = partial(receive, suffix)
            vars(placeholder.weight_loader)["supports_moe_loading"] = bool(prefix)
            placeholder.outputs_along = output_dim
            layer.register_parameter(prefix + suffix, placeholder)

    def expect(
        self, matrix: StoredMatrix, deliver: Callable[[QuantizedWeight], None]
    ) -> IncomingMatrix:
        return IncomingMatrix(self.format, matrix, deliver)

    def dummy(self, matrix: StoredMatrix, *, quantized: bool = True) -> QuantizedWeight:
        ordinary = quantized and is_ordinary(matrix.name)
        if ordinary and not self.format.lists_as_skipped(matrix.name):
            return self.format.scheme_for(matrix.name).dummy(matrix.rows, matrix.columns)
        return Floats().dummy(matrix.rows, matrix.columns)

    def rounded(self, weight: QuantizedWeight, name: str) -> QuantizedWeight:
        """Applies the `weights` option. Call it before sharding, so that groups are the same."""
        return rounded(weight, self.format.rounding_of(name, self.options.weights))

    def pack(self, weight: QuantizedWeight, dtype: torch.dtype) -> kernels.PackedWeight:
        weight = self.format.narrowed(weight, dtype)
        self.schemes[weight.scheme] += 1
        return kernels.pack(weight, self.device)

    def commit(self, weights: Sequence[Packed], dtype: torch.dtype) -> None:
        """The last step before a layer serves: its kernels are tried, and its layouts noted."""
        activations = self.options.activations
        for weight in weights:
            self.kernel_names |= kernels.self_check(weight, dtype, activations=activations)
        self.note_layouts(weights)

    def note_layouts(self, weights: Sequence[Packed]) -> None:
        add_to_compile_key(self._config, [weight[-1] for weight in weights])
