"""Asks vLLM's own code whether it has a scheme for each layer of an exported folder."""

import contextlib
import json
from unittest.mock import Mock

import torch
from safetensors import safe_open

from tests.support.engine import in_fork

FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
}


class FoundError(Exception):
    pass


class RoutedExperts(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.ckpt_gate_proj_name, self.ckpt_up_proj_name, self.ckpt_down_proj_name = names

    @property
    def moe_config(self):
        """vLLM reads it to build the method that it has chosen."""
        raise FoundError


def assert_stock_vllm_agrees(folder, said):
    """An export says so exactly if vLLM would not load it."""
    problem = in_fork(_problem_of, folder)
    assert bool(problem) == ("without lowbit" in said), problem or said


def _problem_of(folder):
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors as ct

    config = json.loads((folder / "config.json").read_text())
    names = {
        name
        for file in folder.glob("*.safetensors")
        for name in safe_open(file, "pt").offset_keys()
    }
    quantized = {name.removesuffix(".weight_scale") for name in names if name.endswith("_scale")}
    if config.get("tie_word_embeddings") and any("embed_tokens" in name for name in quantized):
        return "It ties a head to the embedding's `weight`."
    for name in vars(ct):
        if name.startswith("CompressedTensorsW"):  # These would choose a kernel for this machine.
            setattr(ct, name, Mock())
    ct.CompressedTensorsConfig._check_scheme_supported = staticmethod(lambda *_, **__: True)
    try:
        stock = ct.CompressedTensorsConfig.from_config(config["quantization_config"])
        stock.packed_modules_mapping = FUSED
        for layer in sorted(name for name in quantized if f"{name}.weight_scale" in names):
            _check_layer(ct, stock, layer)
    except (AssertionError, NotImplementedError, RuntimeError, ValueError) as error:
        return repr(error)
    return None


def _check_layer(ct, stock, layer):
    parent, _, own = layer.rpartition(".")
    if ".experts." in layer:
        names = ("w1", "w3", "w2") if own[0] == "w" else ("gate_proj", "up_proj", "down_proj")
        with contextlib.suppress(FoundError):
            experts = RoutedExperts(names)
            ct.CompressedTensorsMoEMethod.get_moe_method(stock, experts, parent.rpartition(".")[0])
        return
    fused = next((f"{parent}.{name}" for name in FUSED if own in FUSED[name]), layer)
    linear = torch.nn.Linear(1, 1)
    scheme = stock.get_scheme_dict(linear, fused)
    assert scheme == stock.get_scheme_dict(linear, layer), f"{fused} has several schemes"
    assert stock.get_scheme(linear, fused), f"{fused} has no scheme"
