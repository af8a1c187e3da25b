"""A hybrid model goes on from a chat's last turn, with the bits that reading it all would give."""

import pytest

from tests.support import families
from tests.support.caches import both_caches, running, tokens
from tests.support.engine import in_fork
from tests.support.models import write_model
from tests.support.speculation import make_drafts_free

OPENING = [5, 6, 7, 8]  # As Qwen3.5's template writes an empty thought, and later leaves it out.
TURN, ANSWER = 20, 90
HYBRIDS = {"qwen3.5": ("qwen3_5_text", families.LINEAR_ATTENTION), **families.HYBRIDS}


def chat(model, folder):
    make_drafts_free()
    prompts, answers = [tokens(1000) + OPENING], []

    def take_turn(engine, keeps_opening):
        answers.append(engine.ask(prompts[-1], length=ANSWER))
        before = prompts[-1] if keeps_opening else prompts[-1][: -len(OPENING)]
        prompts.append(before + answers[-1].bits[0] + tokens(TURN, len(prompts)) + OPENING)

    with running(model, both_caches(folder)) as engine:
        for keeps_opening in (True, False, True, True):
            take_turn(engine, keeps_opening)
    with running(model, both_caches(folder)) as engine:
        take_turn(engine, False)
        take_turn(engine, False)
    again = [len(prompt) - answer.reused for prompt, answer in zip(prompts, answers, strict=False)]
    new = TURN + len(OPENING)
    assert [again[turn] for turn in (1, 3, 4)] == [new + 1] * 3  # The answer's last token too.
    # An answer that follows other tokens than it did must be read again in any engine.
    assert all(again[turn] <= ANSWER + new + 48 for turn in (2, 5)), again
    with running(model, enable_prefix_caching=False) as plain:
        for prompt, answer in zip(prompts, answers, strict=False):
            assert plain.ask(prompt, length=ANSWER).bits == answer.bits


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("qwen3.5", marks=pytest.mark.each_vllm),
        pytest.param("granite-hybrid", marks=pytest.mark.slow),
    ],
)
def test_a_turn_reads_only_what_is_new(tmp_path, name):
    family, settings = HYBRIDS[name]
    write_model(tmp_path / "model", family, **settings | {"max_position_embeddings": 2048})
    in_fork(chat, tmp_path / "model", tmp_path)
