"""What becomes of a text before an embedder sees it: its default prompt, and truncation."""

import json
import re

import psutil
import pytest
import torch
from safetensors.torch import save_file

from tests.support import engine
from tests.support.commands import lowbit
from tests.support.encoders import embeddings_of, pooled, write_encoder
from tests.support.engine import in_fork, refusal
from tests.support.server import peak_growth
from tests.support.tiny_server import forked_server
from tests.support.vision_models import byte_tokenizer

pytestmark = pytest.mark.each_vllm

PROMPTS = {"prompts": {"query": "Q: ", "document": "D: "}, "default_prompt_name": "query"}


def write_embedder(folder, family, pooling, more_modules=()):
    model = write_encoder(folder, family, vocab_size=300, tie_word_embeddings=True)
    byte_tokenizer({}).save_pretrained(folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", **dict(more_modules), "3": "Normalize"}
    modules = [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling)
    write_json(folder / "config_sentence_transformers.json", PROMPTS)
    return model


def write_json(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server, and a function that gives transformers' vector of a text."""
    folder = tmp_path_factory.mktemp("model")
    model = write_embedder(folder, "bert", {"pooling_mode_mean_tokens": True})
    with forked_server(folder, "--dtype", "float32", "--max-model-len", "64") as server:
        yield server, lambda text: embeddings_of(model, [byte_tokenizer({}).encode(text)], "MEAN")


def post(server, route, **body):
    return server.http.post(route, json=body).raise_for_status().json()


def embed(server, text, **fields):
    (found,) = post(server, "/v1/embeddings", input=text, **fields)["data"]
    return torch.tensor([found["embedding"]])


def test_the_default_prompt_is_put_in_front_unless_another_is_named(served):
    server, vector_of = served
    torch.testing.assert_close(embed(server, "Soup"), vector_of("Q: Soup"))
    torch.testing.assert_close(embed(server, byte_tokenizer({}).encode("Soup")), vector_of("Soup"))
    for named, text in (({}, "Q: Soup"), ({"input_type": "document"}, "D: Soup")):
        found = post(server, "/v2/embed", texts=["Soup"], **named)["embeddings"]["float"]
        torch.testing.assert_close(torch.tensor(found), vector_of(text))
    (scored,) = post(server, "/score", text_1="a", text_2="b")["data"]
    assert scored["score"] == pytest.approx(float(vector_of("Q: a") @ vector_of("Q: b").T), 1e-5)


def test_a_prompt_that_cannot_be_applied_is_refused(tmp_path):
    write_embedder(tmp_path, "bert", {"pooling_mode_mean_tokens": True, "include_prompt": False})
    assert "include_prompt" in refusal(tmp_path, skip_tokenizer_init=False)


def test_a_text_that_is_to_be_truncated_costs_what_is_kept(served):
    server, vector_of = served
    text = "Onion soup, and the ferry at nine. " * 150_000
    with peak_growth(psutil.Process(server.process.pid)) as growth:
        found = embed(server, text, truncate_prompt_tokens=-1)
        post(server, "/rerank", query="a", documents=[text], max_tokens_per_doc=9)
    assert growth() < 100e6
    torch.testing.assert_close(found, vector_of(f"Q: {text}"[:64]))


def test_a_long_text_or_another_width_is_refused_with_its_fix(served):
    server, vector_of = served
    torch.testing.assert_close(embed(server, "Soup", dimensions=128), vector_of("Q: Soup"))
    for fields, fix in (
        ({"input": ["a", "b" * 70]}, "truncate_prompt_tokens.*long_texts"),
        ({"input": ["a", "b" * 7000]}, "truncate_prompt_tokens.*long_texts"),
        ({"input": "a", "dimensions": 64}, "128 numbers.*is_matryoshka"),
    ):
        answer = server.http.post("/v1/embeddings", json=fields)
        assert answer.status_code == 400
        assert re.search(fix, answer.json()["error"]["message"])


@pytest.mark.slow
def test_a_server_can_be_told_to_cut_every_text_and_to_shorten_vectors(tmp_path):
    model = write_embedder(tmp_path, "bert", {"pooling_mode_mean_tokens": True})
    flags = ["--additional-config", '{"lowbit": {"long_texts": "truncate"}}', "--dtype", "float32"]
    flags += ["--hf-overrides", '{"is_matryoshka": true}', "--max-model-len", "64"]
    text = "Onion soup. " * 90
    whole = embeddings_of(model, [byte_tokenizer({}).encode(f"Q: {text}"[:64])], "MEAN")
    with forked_server(tmp_path, *flags) as server:
        found = embed(server, text, dimensions=32)
        uncut = server.http.post("/v2/embed", json={"texts": [text], "truncate": "NONE"})
    torch.testing.assert_close(found, torch.nn.functional.normalize(whole[:, :32]))
    assert uncut.status_code == 400


def scores_of_long_documents(folder):
    options = {"skip_tokenizer_init": False, "max_model_len": 64}
    llm = engine.start(folder, {"long_texts": "truncate"}, **options)
    documents = ["Onion soup. " * repeats for repeats in (10, 400_000)]
    return [output.outputs.score for output in llm.score("a", documents)]


def test_a_reranker_truncates_a_document_of_any_length(tmp_path):
    write_encoder(tmp_path, "bert", labels=1, vocab_size=300)
    byte_tokenizer({}).save_pretrained(tmp_path)
    short, long = in_fork(scores_of_long_documents, tmp_path)
    assert short == long


def test_an_export_keeps_what_follows_the_decoder(tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    write_embedder(model, "qwen3", {"pooling_mode_mean_tokens": True}, {"2_Dense": "Dense"})
    dense = {"in_features": 128, "out_features": 128, "bias": False}
    write_json(model / "2_Dense/config.json", dense)
    save_file({"linear.weight": torch.randn(128, 128)}, model / "2_Dense/model.safetensors")
    lowbit("export", model, out)
    before, after = (in_fork(pooled, folder, ["Onion soup"])[0][0] for folder in (model, out))
    assert before @ after > 0.999
