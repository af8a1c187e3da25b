"""The random model that a quantizer starts from, and the reference that is saved beside it."""

import tempfile

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import randomize, sized
from tests.support.references import CHECKPOINTS

SOURCE = tempfile.TemporaryDirectory()  # The tools read the config from there again.
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
TOKENS = torch.randint(3, 200, (24,), generator=torch.Generator().manual_seed(0))


def new_model(family="llama", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sized(**SMALL | settings))
    randomize(AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(SOURCE.name)
    return AutoModelForCausalLM.from_pretrained(SOURCE.name)


def save_logits(name, logits):
    (CHECKPOINTS / name / "reference").mkdir(exist_ok=True)
    reference = {"input_ids": TOKENS, "logits": logits}
    save_file(reference, CHECKPOINTS / name / "reference/expected.safetensors")


def save_reference(name, model):
    with torch.no_grad():
        save_logits(name, model(TOKENS[None]).logits[0])
