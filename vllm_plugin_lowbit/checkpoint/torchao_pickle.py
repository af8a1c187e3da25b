"""Opening a pickle of torchao's tensors with stand-ins for its classes, so that nothing runs."""

import pickle
from pathlib import Path
from typing import Any

import torch

from vllm_plugin_lowbit.checkpoint.weight_files import check_not_a_pointer
from vllm_plugin_lowbit.formats.stored import CheckpointError

TENSORS = (
    "dtypes.affine_quantized_tensor.AffineQuantizedTensor",
    "dtypes.floatx.float8_layout.Float8AQTTensorImpl",
    "prototype.quantization.float8_static_quant.prototype_float8_tensor.PrototypeFloat8Tensor",
    "quantization.Float8Tensor",
    "quantization.weight_tensor_linear_activation_quantization"
    ".WeightTensorWithLinearActivationQuantizationMetadata",
)
SETTINGS = (
    "dtypes.floatx.float8_layout.Float8Layout",
    "float8.inference.Float8MMConfig",
    "quantization.granularity.PerRow",
    "quantization.granularity.PerTensor",
    "quantization.quant_api._input_activation_quant_func_fp8",
    "quantization.quant_primitives.ZeroPointDomain",
    "quantization.quantize_.common.kernel_preference.KernelPreference",
    "quantization.quantize_.workflows.float8.float8_tensor.QuantizeTensorToFloat8Kwargs",
)


class Wrapper(torch.Tensor):
    """Has a shape, and holds the real tensors as attributes."""

    @classmethod
    def __torch_dispatch__(cls, function: Any, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        raise CheckpointError(f"A torchao tensor is only read, but something asked for {function}.")


class Setting:
    def __init__(self, *arguments: object) -> None:
        pass


STAND_INS = {f"torchao.{name}": Wrapper for name in TENSORS} | {
    f"torchao.{name}": Setting for name in SETTINGS
}


def load_pickle(path: Path) -> Any:
    check_not_a_pointer(path)
    serialization = torch.serialization
    # What other libraries have allowed, torchao's real classes among them, is not allowed here.
    allowed_before = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        with serialization.safe_globals([(kind, name) for name, kind in STAND_INS.items()]):
            if foreign := serialization.get_unsafe_globals_in_checkpoint(path):
                raise CheckpointError(
                    f"{path} names {', '.join(sorted(foreign)):.300}, which no torchao FP8 file "
                    "needs. It was not opened, since that could run code. Save only tensors, "
                    "floats, strings and plain dicts."
                )
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except CheckpointError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        # torch wraps the reason in advice to turn `weights_only` off.
        cause = error.__context__ if isinstance(error, pickle.UnpicklingError) else error
        raise CheckpointError(
            f"{path} is truncated, damaged or not from torch.save "
            f"({cause or error!s:.200}). Download it again."
        ) from None
    finally:
        serialization.add_safe_globals(allowed_before)
