"""Rounded activations on a trained model, since random weights have no outliers."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.texts import passages
from tests.support.chat_model import MODEL
from vllm_plugin_lowbit import kernels
from vllm_plugin_lowbit.formats.rounding import round_to_nearest


@torch.no_grad()
def test_rounding_activations_at_most_doubles_the_divergence_of_int8_weights():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    texts = torch.tensor(passages(AutoTokenizer.from_pretrained(MODEL), 16, 32))
    exact = model(texts).logits.log_softmax(-1)
    packed = {
        layer: kernels.pack(round_to_nearest(layer.weight, "int8"))
        for layer in model.model.modules()
        if isinstance(layer, torch.nn.Linear)
    }

    def divergence(activations):
        for layer, weight in packed.items():
            layer.forward = partial(kernels.linear, weight=weight, activations=activations)
        return (exact.exp() * (exact - model(texts).logits.log_softmax(-1))).sum(-1).mean()

    assert divergence("auto") < 2 * divergence("float")
