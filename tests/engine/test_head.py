"""The option `head`."""

import pytest

from tests.support import engine
from tests.support.models import AWQ, write_model


def head_bytes_and_logprobs(model, tokens, head):
    llm = engine.start(model, lowbit={"head": head, "activations": "float"}, dtype="float32")
    packed, _padding = engine.runner_of(llm).model.lm_head.quant_method.weights
    return packed.data.nbytes, engine.prefill_logprobs(llm, tokens).numpy()


@pytest.mark.parametrize("is_tied", [False, True])
def test_int8_halves_a_16_bit_head_and_the_default_keeps_it(tmp_path, is_tied):
    reference = write_model(tmp_path, "qwen3", AWQ, tie_word_embeddings=is_tied)
    (kept, exact), (rounded, near) = (
        engine.in_fork(head_bytes_and_logprobs, tmp_path, reference["input_ids"].tolist(), head)
        for head in ("keep", "int8")
    )
    assert rounded < 0.6 * kept
    engine.assert_close(exact, reference["logits"])
    assert 1e-4 < engine.error(near, reference["logits"]) < 0.04
