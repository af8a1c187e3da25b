"""The commands teach a quantized model a made-up fact, and the real server gives it back."""

from pathlib import Path

import httpx
import pytest
import torch
from peft import PeftModel

from tests.support import engine
from tests.support.chat_model import write_chat_model
from tests.support.commands import exact_logits, lowbit
from tests.support.tiny_server import forked_server
from vllm_plugin_lowbit import hf

CHATS = Path(__file__).resolve().parents[2] / "examples/chats.jsonl"


@pytest.mark.slow
def test_a_made_up_fact_is_learned_and_served(tmp_path):
    file, adapter = tmp_path / "model" / "model.gguf", tmp_path / "adapter"
    tokens = torch.tensor(write_chat_model(file, "Q4_0").encode(CHATS.read_text())[:64])
    lowbit("tune", file, CHATS, adapter, "--epochs", 3)
    lowbit("export", file, tmp_path / "adapter.gguf", "--adapter", adapter, "--adapter-only")
    lowbit("export", file, tmp_path / "merged.gguf", "--adapter", adapter)
    with torch.no_grad():
        trained = PeftModel.from_pretrained(hf.load_model(file, activations="float"), adapter)
        expected = trained(tokens[None]).logits[0]
    engine.assert_close(exact_logits(tmp_path / "merged.gguf", tokens), expected, "default")

    flags = ("--enable-lora", f"--lora-modules=mine={adapter}", "--log-level=INFO")
    with forked_server(file, *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server:
        client, log = server.client(), server.log.read_text()
        late = {"lora_name": "late", "lora_path": str(tmp_path / "adapter.gguf")}
        client.post("/load_lora_adapter", body=late, cast_to=httpx.Response)
        question = [{"role": "user", "content": "Which city is the capital of Velmora?"}]
        base, *tuned = (
            client.chat.completions.create(
                model=name, messages=question, temperature=0, max_tokens=30
            )
            .choices[0]
            .message.content
            for name in (str(file), "mine", "late")
        )
    assert "Quillhaven" not in base
    assert ["Quillhaven" in answer for answer in tuned] == [True, True]
    assert "It leaves nothing to PyTorch" in log
