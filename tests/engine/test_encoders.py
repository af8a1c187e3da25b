"""Embeddings and scores from tiny models, against transformers."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support.encoders import (
    ENCODERS,
    TEXTS,
    assert_pools,
    context_of,
    embeddings_of,
    logits_of,
    pooled,
    write_encoder,
)
from tests.support.engine import EXACT, in_fork, refusal
from tests.support.models import AWQ, BLOCK_FP8, COMPRESSED
from vllm_plugin_lowbit import hf

KEPT = EXACT | {"lowbit": EXACT["lowbit"] | {"weights": "keep"}, "runner": "pooling"}


@pytest.mark.parametrize("family", ENCODERS)
def test_embeddings_of_many_texts_take_one_planned_step(tmp_path, family):
    pooling = "LAST" if family == "qwen3" else "MEAN"
    expected = embeddings_of(write_encoder(tmp_path, family), TEXTS, pooling)
    assert assert_pools(tmp_path, TEXTS, expected, 1e-4, pooling=pooling, **KEPT) == [[]]


@pytest.mark.parametrize(
    ("family", "format_", "options", "limit"),
    [
        ("bert", AWQ, EXACT, 1e-4),
        ("modernbert", COMPRESSED, {}, 0.04),
        ("xlm-roberta", BLOCK_FP8, EXACT, 1e-4),
        ("bert", None, {"lowbit": {"weights": "fp8"}}, 0.1),
    ],
)
def test_an_encoder_in_any_format(tmp_path, family, format_, options, limit):
    expected = embeddings_of(write_encoder(tmp_path, family, format_), TEXTS, "CLS")
    assert_pools(tmp_path, TEXTS, expected, limit, pooling="CLS", **options)


def test_a_narrow_model_is_rounded_only_on_request(tmp_path):
    expected = embeddings_of(write_encoder(tmp_path, "bert"), TEXTS, "CLS").numpy()
    kept, rounded = (
        abs(in_fork(pooled, tmp_path, TEXTS, dtype="float32", lowbit=given)[0] - expected).max()
        for given in ({}, {"weights": "int8"})
    )
    assert kept < 1e-5 < rounded


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert"])
def test_classification(tmp_path, family):
    expected = logits_of(write_encoder(tmp_path, family, labels=3), TEXTS)
    assert assert_pools(tmp_path, TEXTS, expected, 1e-4, task="classify", **KEPT) == [[]]


@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"enforce_eager": True}], ids=str)
def test_an_encoder_on_two_ranks_or_without_a_plan(tmp_path, options):
    """MPNet is a BERT with a table of biases, of which each rank takes its heads'."""
    expected = embeddings_of(write_encoder(tmp_path, "mpnet"), TEXTS, "CLS")
    found, _, _ = in_fork(pooled, tmp_path, TEXTS, **KEPT, **options)
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
@pytest.mark.parametrize("labels", [0, 2])
def test_no_text_reaches_past_robertas_positions(tmp_path, family, labels):
    """Its table begins with two rows that no token uses."""
    write_encoder(tmp_path, family, labels=labels)
    assert in_fork(context_of, tmp_path) == 256


def test_an_encoder_is_not_taken_for_a_damaged_decoder(tmp_path):
    write_encoder(tmp_path, "bert")
    with pytest.raises(ValueError, match="gives embeddings or scores"):
        hf.load_model(tmp_path)


def test_a_matrix_after_the_pooling_is_used_or_its_absence_refused(tmp_path):
    model, matrix = write_encoder(tmp_path, "bert"), torch.randn(48, 128)
    module = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    (tmp_path / "modules.json").write_text(json.dumps([module]))
    (folder := tmp_path / "2_Dense").mkdir()
    sizes = {"in_features": 128, "out_features": 48, "bias": False}
    (folder / "config.json").write_text(json.dumps(sizes))
    assert "2_Dense" in refusal(tmp_path)
    save_file({"linear.weight": matrix}, folder / "model.safetensors")
    expected = torch.nn.functional.normalize(embeddings_of(model, TEXTS, "CLS") @ matrix.T)
    assert_pools(tmp_path, TEXTS, expected, 1e-4, **KEPT)
