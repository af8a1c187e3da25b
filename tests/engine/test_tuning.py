"""The example teaches a quantized model a made-up fact, and the real server gives it back."""

import runpy
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from transformers import AutoTokenizer

from tests.support.chat_model import MODEL, write_chat_model
from tests.support.server import serve

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SCRIPT, CHATS = EXAMPLES / "tune_chat.py", EXAMPLES / "chats.jsonl"


@pytest.mark.slow
def test_a_made_up_fact_is_learned_and_served(tmp_path, monkeypatch):
    file, adapter = tmp_path / "model" / "model.gguf", tmp_path / "adapter"
    write_chat_model(file, "Q4_0")
    subprocess.run([sys.executable, SCRIPT, file, CHATS, adapter], check=True)
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    flags = ("--enable-lora", f"--lora-modules=mine={adapter}", "--log-level=INFO")
    with serve(file, tmp_path / "log", *flags) as client:
        late = {"lora_name": "late", "lora_path": str(adapter)}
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
    assert "It leaves nothing to PyTorch" in (tmp_path / "log").read_text()


@pytest.fixture(scope="module")
def read_chats():
    read, tokenizer = runpy.run_path(SCRIPT)["read_chats"], AutoTokenizer.from_pretrained(MODEL)
    return lambda file: [chat["labels"].tolist() for chat in read(file, tokenizer)]


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(read_chats, tmp_path):
    text = CHATS.read_text().replace("\n", "\r\n\r\n")
    (tmp_path / "chats").write_bytes(text.encode("utf-8-sig"))
    assert read_chats(tmp_path / "chats") == read_chats(CHATS)


@pytest.mark.parametrize(
    "line", [b"{", b"[]", b'"caf\xe9"', b'{"messages": [1, {"role": "assistant"}]}']
)
def test_a_bad_line_is_named(read_chats, tmp_path, line):
    (tmp_path / "chats").write_bytes(b"\n" + line)
    with pytest.raises(SystemExit, match=r"Line 2 of .* is not a chat"):
        read_chats(tmp_path / "chats")
