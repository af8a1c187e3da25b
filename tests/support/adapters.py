"""Random LoRA adapters on packed models, saved by PEFT itself."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support import engine
from vllm_plugin_lowbit import hf

PREFIX, WEIGHTS = "base_model.model.", "adapter_model.safetensors"


def with_adapter(model, fast=True, **settings):
    """B is random too, so that the adapter changes the result and A gets a gradient."""
    import peft

    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    config = peft.LoraConfig(**defaults | settings)
    return peft.get_peft_model(model, hf.register_fast_lora(config) if fast else config)


def write_adapter(checkpoint, folder, tokens, **settings):
    """Returns the logits that the trainer's model gives with it."""
    base = hf.load_model(checkpoint, activations="float")
    for name, layer in base.named_modules():
        if name.endswith(".gate") and hasattr(layer, "weight"):  # Other trainers adapt routers too.
            layer.weight = torch.nn.Parameter(layer.weight)
    model = with_adapter(base, lora_alpha=2, **settings)
    model.save_pretrained(folder, save_embedding_layers=False)
    with torch.no_grad():
        return model.eval()(tokens[None]).logits[0]


def edited_copy(adapter, folder, tensors=None, **config):
    """`tensors` takes the stored tensors, named without PEFT's prefix, and returns new ones."""
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    if tensors:
        stored = load_file(adapter / WEIGHTS)
        changed = tensors({name.removeprefix(PREFIX): each for name, each in stored.items()})
        save_file({PREFIX + name: each.clone() for name, each in changed.items()}, folder / WEIGHTS)
    return folder


def request_for(folder, number=1, **options):
    from vllm.lora.request import LoRARequest

    return folder and LoRARequest(folder.name, number, str(folder), **options)


def next_logprobs(llm, tokens, *requests):
    """Unlike a prompt's logprobs, these may come from the prefix cache."""
    outputs = engine.generate(llm, [tokens] * len(requests), requests, max_tokens=1, logprobs=-1)
    return torch.cat([engine.as_tensor(output.outputs[0].logprobs) for output in outputs])
