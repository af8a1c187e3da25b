"""`lowbit run`, and how it and `lowbit serve` find their models."""

import contextlib
import hashlib
import json
import os
import pty
import re
import select
import subprocess
import time

import psutil
import pytest

from tests.support.engine import in_fork
from tests.support.server import PROGRAMS, survivors
from vllm_plugin_lowbit.cli import main
from vllm_plugin_lowbit.cli.terminal_chat import TerminalChat
from vllm_plugin_lowbit.gateway.catalog import entries_in

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pull(store, manifest, **layers):
    """Leaves in the store what `ollama pull` does."""
    listed = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(exist_ok=True)
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    (store / "manifests" / manifest).parent.mkdir(parents=True, exist_ok=True)
    (store / "manifests" / manifest).write_text(json.dumps({"schemaVersion": 2, "layers": listed}))


def test_ollamas_models_come_with_their_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    params = json.dumps({"temperature": 0.1, "stop": ["!"], "num_predict": -1, "num_ctx": 9})
    layers = {"model": b"A", "projector": b"P", "system": b"Be Mario.", "params": params.encode()}
    pull(tmp_path, "ollama.example/library/mario/latest", **layers)
    pull(tmp_path, "ollama.example/someone/mario/1b", model=b"B")
    pull(tmp_path, "hub.example/owner/repo/latest", model=b"C")
    pull(tmp_path, "ollama.example/library/tuned/latest", model=b"A", adapter=b"L")
    for name, weights in [
        ("Mario", "A"),
        ("someone/mario:1b", "B"),
        ("hub.example/owner/repo", "C"),
    ]:
        assert (tmp_path / entries_in(name)[0].model).read_text() == weights
    assert entries_in("owner/repo")[0].model == "owner/repo"
    (entry,) = entries_in("mario:latest")
    assert (tmp_path / entry.mmproj).read_text() == "P"
    user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be Mario."}
    completed = entry.completed({"messages": [user], "temperature": 0})
    assert completed == {"messages": [system, user], "temperature": 0, "stop": ["!"]}
    own = [system | {"content": "Be Luigi."}, user]
    assert entry.completed({"messages": own})["messages"] == own
    with pytest.raises(ValueError, match="--lora-modules"):
        entries_in("tuned")


def test_a_folder_of_models_lists_each_once_and_no_companion(tmp_path):
    files = "a.gguf a-mtp.gguf mmproj-a.gguf ._a.gguf notes.txt hf/config.json hf/m.safetensors "
    files += (
        "hf/x.gguf maker/b/config.json maker/b/b-00001-of-00002.gguf maker/b/b-00002-of-00002.gguf"
    )
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "maker/loop").symlink_to(tmp_path)
    found = {x.names[0]: os.path.relpath(x.model, tmp_path) for x in entries_in(str(tmp_path))}
    assert found == {"a": "a.gguf", "hf": "hf", "maker/b/b": "maker/b/b-00001-of-00002.gguf"}


@pytest.mark.parametrize(
    ("listing", "cause"),
    [
        ("[[models]\n", "is not TOML"),
        ("[chat]\nmodel = 'a/b'", "at models: Field required"),
        ("[[models]]\nmodel = 'a/b'\nname = 'x'", "at models 1 name"),
        ("\ufeff[[models]]\r\nmodel = 'gone.gguf'", "gone.gguf does not exist"),
        ("[[models]]\nmodel = 'llama9'", "Ollama has not pulled it"),
    ],
)
def test_a_faulty_list_is_refused_by_its_cause(tmp_path, capsys, listing, cause):
    (tmp_path / "m.toml").write_text(listing)
    assert main(["serve", str(tmp_path / "m.toml")]) == 1
    assert cause in capsys.readouterr().err


def names_or_refusal(path):
    from vllm_plugin_lowbit.gateway.settings import read_flags

    entries = entries_in(str(path))
    try:
        port, _ = read_flags(entries, [])
    except ValueError as error:
        return str(error)
    return port.host, [entry.names for entry in entries]


@pytest.mark.parametrize(
    ("second", "result"),
    [
        ("", ("127.0.0.1", [["a/m"], ["b/m"]])),
        ("names = ['x']", ("127.0.0.1", [["a/m", "m"], ["x"]])),
        ("names = ['a/m']", "Two models are named a/m"),
        ("flags.api-key = 'k'", "--api-key is for all models"),
        ("flags.max-modle-len = 1", "In the flags of b/m: "),
        ("flags.additional-config.lowbit.weights = 'int3'", "cannot be 'int3'"),
    ],
)
def test_names_and_flags_are_checked_before_any_model_starts(tmp_path, second, result):
    (tmp_path / "m.toml").write_text(f"[[models]]\nmodel='a/m'\n[[models]]\nmodel='b/m'\n{second}")
    found = in_fork(names_or_refusal, tmp_path / "m.toml")
    assert result in found if isinstance(result, str) else found == result


class Scripted:
    tokens, hit_limit = 3, False

    def ask(self, question):
        yield "reasoning", "Hm\x1b]0;title\x07 [bold]"
        yield "content", "\x1b[2J\x9b1m\rA\tB\n\U0001f469\u200d\U0001f4bb"


def test_reasoning_stands_apart_and_no_control_code_gets_through(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert TerminalChat(Scripted()).ask("Hi") == 0
    answer, aside = capsys.readouterr()
    assert answer == "\\x1b[2J\\x9b1m\\rA\tB\n\U0001f469\u200d\U0001f4bb\n"
    assert aside.startswith("Thinking: Hm\\x1b]0;title\\x07 [bold]\n\n(3 tokens; ")


def test_a_pipe_is_read_and_only_the_answer_is_printed():
    command = [PROGRAMS / "lowbit", "run", MODEL, "Answer this.", "--temperature", "0"]
    command += ["--enforce-eager", "--override-generation-config", '{"max_new_tokens": 12}']
    done = subprocess.run(
        command, input="What is the capital of France?", text=True, capture_output=True
    )
    assert (done.returncode, "Paris" in done.stdout) == (0, True), done.stderr
    assert done.stdout.count("\n") == 1
    assert re.fullmatch(r"Loading .*\n\(\d+ tokens.*; [\d.]+ a second\)\n", done.stderr)


def test_a_chat_remembers_and_ctrl_c_stops_only_the_answer():
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", PROGRAMS / "lowbit", "run", MODEL, "--temperature", "0"]
    chat = psutil.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)

    def after(keys, until):
        os.write(keyboard, keys.encode())
        shown, deadline = "", time.monotonic() + 180
        while not re.search(until, shown, re.DOTALL):
            assert time.monotonic() < deadline, shown
            if select.select([keyboard], [], [], 1)[0]:
                shown += os.read(keyboard, 4096).decode(errors="replace")
        return shown

    family = [chat]
    try:
        after("", ">>> ")
        family += chat.children(recursive=True)
        after('"""The secret word is\npumpkin."""\n', "a second.*>>> ")
        assert "pumpkin" in after("What is the secret word?\n", "a second.*>>> ").lower()
        after("/clear\n", ">>> ")
        after("Write a very long story.\n", r"story\.\r\n.{20}")
        assert int(re.search(r"\((\d+) tokens", after("\x03", "a second.*>>> "))[1]) < 100
        assert "Paris" in after("What is the capital of France?\n", "a second.*>>> ")
        os.write(keyboard, b"\x04")
        assert chat.wait(30) == 0
    finally:
        left = survivors(family, 5)
        with contextlib.suppress(OSError):
            os.close(keyboard)
    assert left == []
