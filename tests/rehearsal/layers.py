"""Loads a model as a GPU's worker would, and compares its layers with the matrices as read."""

import logging
from collections import defaultdict

import torch

from tests.support.engine import model_context
from tests.support.experts import routes
from vllm_plugin_lowbit.kernels.nonlinearities import activate

MOST_ERROR = 0.06  # FP8 activations cost about half of it.


def record_matrices():
    """Returns what will be every layer's matrices, by their loader and part."""
    from vllm_plugin_lowbit.serving.loading import cuts
    from vllm_plugin_lowbit.weight import unpacked

    seen = defaultdict(dict)
    for kind in (cuts.LinearCut, cuts.ExpertCut):

        def shares(self, *args, stock=kind.shares):
            found = stock(self, *args)
            seen[self] |= {part: unpacked(each).dequantize() for part, each in found.items()}
            return found

        kind.shares = shares
    return seen


def record_failures():
    failures, handler = [], logging.Handler(logging.ERROR)
    handler.emit = lambda record: failures.append(record.getMessage())
    logging.getLogger("vllm.lowbit").addHandler(handler)
    return failures


def assert_near(actual, expected, name):
    assert (actual.float() - expected).norm() < MOST_ERROR * expected.norm(), name


def check_layers(model, matrices):
    """Returns the names of the kernels in use."""
    names = set()
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        names |= getattr(method, "kernel_names", set())
        if not (parts := matrices.get(getattr(method, "cut", None))):
            continue
        ordered = [parts[part] for part in method.cut.parts]
        x = torch.randn(5, ordered[0].shape[1]).to(method.loader.dtype)
        if hasattr(method, "moe"):
            weights, ids = routes(len(x), method.moe.num_experts, method.moe.experts_per_token)
            expected = by_loop(method, layer, parts, x.float(), weights, ids)
            assert_near(method.apply(layer, x, weights, ids.int()), expected, name)
            assert bool(method.stacks) != bool(method.stock)
        else:
            bias = torch.randn(sum(map(len, ordered))).to(x.dtype)
            assert_near(method.apply(layer, x, bias), x.float() @ torch.cat(ordered).T + bias, name)
            assert bool(method.weights) != bool(method.stock)
    return names


def by_loop(method, layer, parts, x, weights, ids):
    out = torch.zeros_like(x)
    for expert in method.cut.experts:
        gate, up, down = (parts[part] for part in method.cut.parts_of(expert))
        biases = (0, 0, 0)
        if layer.joined_biases is not None:
            biases = layer.joined_biases[expert].split([len(gate), len(up), len(down)])
        inner = activate(method._nonlinearity, x @ up.T + biases[1], x @ gate.T + biases[0])
        out += (weights * (ids == expert)).sum(1, keepdim=True) * (inner @ down.T + biases[2])
    return out


def kernels_and_failures(folder, prepare=None, lowbit=None, **options):
    from vllm.model_executor.model_loader import get_model

    matrices, failures = record_matrices(), record_failures()
    if prepare:
        prepare()
    with model_context(folder, additional_config={"lowbit": lowbit or {}}, **options) as config:
        return check_layers(get_model(vllm_config=config), matrices), failures


def kernels_of(folder, **options):
    names, failures = kernels_and_failures(folder, **options)
    assert failures == []
    return names
