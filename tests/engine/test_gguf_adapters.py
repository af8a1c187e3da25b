"""llama.cpp's adapters in the engine. These are written as its converter does, not by lowbit."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import engine
from tests.support.adapters import WEIGHTS, next_logprobs, request_for, write_adapter
from tests.support.commands import lowbit
from tests.support.engine import in_fork
from tests.support.gguf_files import save, write_gguf
from tests.support.vision_models import write_vision_model
from vllm_plugin_lowbit.checkpoint.opening import open_adapter, open_checkpoint

PARTS = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "down_proj": "ffn_down"}
KEYS = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 2.0}


def converted(folder):
    tensors = {}
    for name, values in load_file(folder / WEIGHTS).items():
        *_, layer, _, part, factor, _ = name.split(".")
        if factor == "lora_B" and part in ("q_proj", "k_proj"):  # Each head's halves, in turns.
            values = values.view(-1, 2, 16, values.shape[1]).transpose(1, 2).flatten(0, 2)
        tensors[f"blk.{layer}.{PARTS[part]}.weight.{factor.lower()}"] = values.numpy(), "F32"
    return tensors


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    tokens = write_gguf(folder / "m.gguf")["input_ids"]
    settings = {"target_modules": list(PARTS), "rank_pattern": {"k_proj": 2}}
    adapted = write_adapter(folder / "m.gguf", folder / "peft", tokens, **settings)
    save(folder / "a.gguf", "llama", KEYS, converted(folder / "peft"))
    return folder, tokens, adapted


def served(model, adapter, tokens, **options):
    llm = engine.start(model, enable_lora=True, **options)
    return next_logprobs(llm, tokens, request_for(adapter)).numpy()


@pytest.mark.parametrize("base", ["m.gguf", "source"])
def test_it_is_served_as_peft_ran_it(made, base):
    folder, tokens, adapted = made
    options = engine.EXACT | {"lowbit": engine.EXACT["lowbit"] | {"weights": "keep"}}
    logprobs = in_fork(served, folder / base, folder / "a.gguf", tokens.tolist(), **options)
    engine.assert_close(logprobs, adapted[-1:])


def test_a_model_with_a_tower_and_linear_attention(tmp_path):
    model, tokens = tmp_path / "model", torch.arange(5, 25)
    write_vision_model(model, "qwen3.5")
    adapted = write_adapter(model, tmp_path / "peft", tokens, target_modules=r".*language.*proj.*")
    lowbit("export", model, tmp_path / "a.gguf", "--adapter", tmp_path / "peft", "--adapter-only")
    options = {"lowbit": {"weights": "keep"}, "dtype": "float32", "skip_tokenizer_init": False}
    logprobs = in_fork(served, model, tmp_path / "a.gguf", tokens.tolist(), **options)
    engine.assert_close(logprobs, adapted[-1:])


ONES = np.ones((4, 128), "f4"), "F32"
Q = "blk.0.attn_q.weight"


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "cause"),
    [
        ("qwen2", {}, {}, "is for the architecture 'qwen2', but the model's is 'llama'"),
        ("llama", {"adapter.type": "control"}, {}, "bad.gguf is not a LoRA adapter"),
        ("llama", {"adapter.alora.invocation_tokens": [5]}, {}, "activated LoRA"),
        ("llama", {}, {"output_norm.weight": ONES}, "'output_norm.weight', which would be left"),
        ("llama", {}, {"blk.0.ffn_up.weight.lora_a": ONES}, "only one of the two factors"),
        ("llama", {}, {f"{Q}.lora_b": ONES}, "factors of different ranks"),
        (
            "llama",
            {},
            {f"{Q}.lora_b": (np.ones((64, 4), "f4"), "F32")},
            rf"\[64, 4\] for lora_A and lora_B of {Q}",
        ),
    ],
)
def test_what_is_refused(made, tmp_path, architecture, keys, tensors, cause):
    folder, *_ = made
    save(tmp_path / "bad.gguf", architecture, KEYS | keys, converted(folder / "peft") | tensors)
    with pytest.raises(ValueError, match=cause):
        open_adapter(tmp_path / "bad.gguf", open_checkpoint(str(folder / "m.gguf")).read().config)
