"""Writes pickles that name torchao's classes, without torchao."""

import sys
import types
from unittest import mock

import torch

MODULE = "torchao.prototype.quantization.float8_static_quant.prototype_float8_tensor"


class PrototypeFloat8Tensor(torch.Tensor):
    __module__ = MODULE

    def __new__(cls, weight, dtype=torch.float8_e4m3fn):
        self = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype)
        self.scale = weight.abs().amax().float().view(1, 1) / torch.finfo(dtype).max
        self.qdata = (weight / self.scale).to(dtype)
        return self

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def save_torchao(path, model, layers, **changes):
    """Rounds the model's `layers` to FP8 in place. A change of None removes its key."""
    state = model.state_dict()
    for layer in layers:
        wrapper = PrototypeFloat8Tensor(state[f"{layer}.weight"])
        state[f"{layer}.weight"].copy_(wrapper.qdata.float() * wrapper.scale)
        state[f"{layer}.weight"] = wrapper
    content = {
        "state_dict": state,
        "act_scales": dict.fromkeys(layers, 0.05),
        "fp8_dtype": "float8_e4m3fn",
    }
    content = {key: value for key, value in (content | changes).items() if value is not None}
    module = types.SimpleNamespace(PrototypeFloat8Tensor=PrototypeFloat8Tensor)
    with mock.patch.dict(sys.modules, {"torchao": module, MODULE: module}):
        torch.save(content, path)
    return path
