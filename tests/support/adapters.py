"""Random LoRA adapters on packed models, saved by PEFT itself."""

import torch

from vllm_plugin_lowbit import hf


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
        if name.endswith(".gate"):  # Other trainers adapt routers too.
            layer.weight = torch.nn.Parameter(layer.weight)
    model = with_adapter(base, lora_alpha=2, **settings)
    model.save_pretrained(folder, save_embedding_layers=False)
    with torch.no_grad():
        return model.eval()(tokens[None]).logits[0]
