"""Architectures that vLLM's registry lacks. Importing this adds them."""

from vllm.model_executor.models import ModelRegistry

CLASSES = {
    "MPNetModel": f"{__package__}.mpnet:MPNetEmbeddingModel",
    "MPNetForMaskedLM": f"{__package__}.mpnet:MPNetEmbeddingModel",
    "PhimoeForCausalLM": "vllm.model_executor.models.phimoe:PhiMoEForCausalLM",  # Another spelling.
}

for architecture in CLASSES.keys() - ModelRegistry.get_supported_archs():
    ModelRegistry.register_model(architecture, CLASSES[architecture])
