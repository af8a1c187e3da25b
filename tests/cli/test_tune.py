"""`lowbit tune` on a tiny model: what it learns, resuming, and what it leaves alone."""

import json
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.adapters import WEIGHTS
from tests.support.commands import files_of_at_most, lowbit
from tests.support.models import AWQ, write_model
from tests.support.vision_models import byte_tokenizer
from vllm_plugin_lowbit import host
from vllm_plugin_lowbit.tools import tuning
from vllm_plugin_lowbit.tools.tuning_steps import BetweenSteps

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] + m.content }}]{% endfor %}"
    "{% if add_generation_prompt %}[a{% endif %}"
)
FLAGS = "--epochs", 2, "--learning-rate", 0.01, "--rank", 4


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_model(folder / "model", format_=AWQ, vocab_size=300)
    tokenizer = byte_tokenizer({})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "model")
    reply = {"role": "assistant", "content": "Quillhaven"}
    chats = ({"messages": [{"role": "user", "content": str(n)}, reply]} for n in range(10))
    (folder / "chats").write_text("\n".join(map(json.dumps, chats)))
    return folder / "model", folder / "chats"


@pytest.fixture(scope="module")
def whole_run(inputs, tmp_path_factory):
    out, earlier = tmp_path_factory.mktemp("whole"), os.umask(0o027)
    try:
        return out, lowbit("tune", *inputs, out, *FLAGS)
    finally:
        os.umask(earlier)


def test_the_held_out_loss_falls_and_only_the_adapter_is_left(whole_run):
    out, said = whole_run
    before, _, after = map(float, re.findall(r"Held-out loss .*: (\S+)", said))
    assert after < before / 2
    assert "9 examples for 2 epochs, with 1 held out" in said
    modes = {file.name: file.stat().st_mode & 0o777 for file in out.iterdir()}
    assert modes == {"adapter_config.json": 0o640, WEIGHTS: 0o640}


def interrupt(monkeypatch, step, action):
    def on_step_begin(self, args, state, *others, model, **more):
        if state.global_step == step:
            action(model)

    monkeypatch.setattr(BetweenSteps, "on_step_begin", on_step_begin)


def test_an_interrupted_run_ends_with_the_same_adapter(inputs, whole_run, tmp_path, monkeypatch):
    command = "tune", *inputs, tmp_path, *FLAGS
    interrupt(monkeypatch, 4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert "Stopped after step 5" in lowbit(*command, status=130)
    assert "--rank was different" in lowbit(*command, "--rank", 8, status=1)

    interrupt(
        monkeypatch, 12, lambda _: 1 / 0
    )  # As abrupt as a power cut, in the middle of a save.
    assert "Resuming from step 5" in lowbit(*command, "--save-seconds", 0, status=1)
    (tmp_path / "lowbit-checkpoints/checkpoint-12/whole").unlink()
    assert not (tmp_path / WEIGHTS).exists()

    monkeypatch.undo()
    assert "Resuming from step 11" in lowbit(*command)
    adapters = (load_file(folder / WEIGHTS) for folder in (tmp_path, whole_run[0]))
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


def test_running_layers_again_for_lack_of_memory_changes_nothing(
    inputs, whole_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(host, "free_memory", lambda: 1)
    lowbit("tune", *inputs, tmp_path, *FLAGS)
    torch.testing.assert_close(
        *(load_file(folder / WEIGHTS) for folder in (tmp_path, whole_run[0]))
    )


def test_nothing_is_replaced_unasked_or_by_a_run_that_diverged(inputs, tmp_path, monkeypatch):
    (tmp_path / WEIGHTS).write_text("earlier")
    assert "--force" in lowbit("tune", *inputs, tmp_path, status=1)
    assert "is a file or a model" in lowbit("tune", *inputs, inputs[0], "--force", status=1)
    interrupt(monkeypatch, 2, lambda model: model.model.model.norm.weight.fill_(torch.nan))
    assert "diverged at step 3" in lowbit("tune", *inputs, tmp_path, "--force", status=1)
    assert "--force" in lowbit("tune", *inputs, tmp_path, status=1)
    assert (tmp_path / WEIGHTS).read_text() == "earlier"


def test_a_second_run_on_the_same_folder_is_refused(inputs, whole_run, tmp_path, monkeypatch):
    command, said = ("tune", *inputs, tmp_path / "out", *FLAGS), []
    interrupt(monkeypatch, 3, lambda _: said.append(lowbit(*command, "--force", status=1)))
    lowbit(*command)
    assert "Another run" in said[0]
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (whole_run[0] / WEIGHTS).read_bytes()
    lowbit("tune", inputs[0], tmp_path / "absent", tmp_path / "new" / "out", status=1)
    assert not (tmp_path / "new").exists()


def test_an_adapter_that_came_during_a_run_is_not_replaced(inputs, tmp_path, monkeypatch):
    command = "tune", *inputs, tmp_path, *FLAGS, "--save-seconds", 0
    interrupt(monkeypatch, 17, lambda _: (tmp_path / WEIGHTS).write_text("mine"))
    for _ in ("at the end", "on resuming"):
        assert "has an adapter already" in lowbit(*command, status=1)
    assert (tmp_path / WEIGHTS).read_text() == "mine"


@pytest.mark.parametrize(("lacking", "seconds"), [(1, 60), (1, 0), (0, 0)])
def test_a_full_disk_is_named_and_keeps_the_old_adapter(
    inputs, whole_run, tmp_path, lacking, seconds
):
    """The optimizer's file is the larger, and torch writes it in a way of its own."""
    (tmp_path / WEIGHTS).write_text("earlier")
    with files_of_at_most((whole_run[0] / WEIGHTS).stat().st_size - lacking):
        said = lowbit(
            "tune", *inputs, tmp_path, *FLAGS, "--force", "--save-seconds", seconds, status=1
        )
    assert re.search(f"Could not write {tmp_path}.*(File too large|disk may be full)", said)
    assert (tmp_path / WEIGHTS).read_text() == "earlier"
    assert not list(tmp_path.rglob("whole"))


def test_copies_of_a_chat_are_not_both_learned_and_held_out():
    chats = [[{"labels": torch.tensor([number % 10])}] for number in range(30)]
    learned, unseen = ({int(each["labels"]) for each in side} for side in tuning._split(chats, 0.2))
    assert (len(learned), len(unseen), learned & unseen) == (8, 2, set())


def test_the_example_of_a_loop(inputs, tmp_path, monkeypatch):
    script = Path(__file__).resolve().parents[2] / "examples/tune_chat.py"
    monkeypatch.setattr(
        sys, "argv", list(map(str, (script, *inputs, tmp_path / "out", "--epochs=1")))
    )
    runpy.run_path(script, run_name="__main__")
    assert all(each.any() for each in load_file(tmp_path / "out" / WEIGHTS).values())
