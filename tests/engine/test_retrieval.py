"""Trained embedders and a reranker with default options, through the server's own routes."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
import transformers

from tests.support.encoders import assert_pools, embeddings_of, save_encoder, word_piece_keys
from tests.support.tiny_server import forked_gateway
from vllm_plugin_lowbit.tools.windows import paragraphs

pytestmark = pytest.mark.slow

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["How do I catch an exception?", "What does a for loop do?", "What is a metaclass?"]
PASSAGES = [text[:700] for text in paragraphs()[::12]][:48]
LIMIT = (2 * (1 - 0.999)) ** 0.5  # The distance of unit vectors whose cosine is 0.999.


def original(name, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    return model, tokenizer, embeddings_of(model, map(tokenizer.encode, texts), "MEAN")


def best_passages(vectors):
    return (vectors[: len(QUESTIONS)] @ vectors[len(QUESTIONS) :].T).argmax(1).tolist()


@pytest.fixture(scope="module")
def client():
    with forked_gateway(EMBEDDER, RERANKER, WRITER) as gateway:
        yield gateway.client()


def test_embeddings(client):
    texts = QUESTIONS + PASSAGES
    answer = client.embeddings.create(model=EMBEDDER, input=texts)
    ours, theirs = (
        torch.tensor([each.embedding for each in answer.data]),
        original(EMBEDDER, texts)[2],
    )
    assert (ours - theirs).norm(dim=1).max() < LIMIT
    assert best_passages(ours) == best_passages(theirs)
    (alone,) = client.embeddings.create(model=EMBEDDER, input=texts[5]).data
    assert alone.embedding == answer.data[5].embedding


def test_another_embedder_and_its_gguf(tmp_path):
    name, texts = "intfloat/e5-small-v2", QUESTIONS + PASSAGES
    model, tokenizer, expected = original(name, texts)
    keys = {"pooling_type": 1}
    file = save_encoder(tmp_path / "m.gguf", model, keys, word_piece_keys(tokenizer), "Q8_0")
    for source in (name, file):
        assert_pools(source, texts, expected, LIMIT)


def test_mpnet():
    name, texts = "sentence-transformers/all-mpnet-base-v2", QUESTIONS + PASSAGES[:6]
    assert assert_pools(name, texts, original(name, texts)[2], LIMIT) == [[]]


def test_reranking_scoring_and_classifying(client):
    def post(route, **fields):
        address = client.base_url.join(route)
        fields["model"] = RERANKER
        return httpx.post(str(address), json=fields, timeout=100).raise_for_status().json()

    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    for question in QUESTIONS:
        pairs = tokenizer([question] * len(PASSAGES), PASSAGES, padding=True, return_tensors="pt")
        expected = model(**pairs).logits[:, 0].detach()
        ranked = post("/rerank", query=question, documents=PASSAGES)["results"]
        assert ranked[0]["index"] == expected.argmax()
    scored = post("/score", text_1=question, text_2=PASSAGES, use_activation=False)["data"]
    assert torch.cosine_similarity(torch.tensor([x["score"] for x in scored]), expected, 0) > 0.999
    (classified,) = post("/classify", input=question)["data"]
    assert classified["num_classes"] == 1


def test_the_example_answers_from_a_folder(client, tmp_path):
    (tmp_path / "boat.txt").write_text(
        "The ferry to Ormsay leaves at nine.\n\nTickets cost little."
    )
    (tmp_path / "food.md").write_bytes("Caf\u00e9 Lune serves onion soup.".encode("latin-1"))
    (tmp_path / "many.txt").write_text("\n\n".join(map(str, range(1100))))
    script = Path(__file__).parents[2] / "examples/ask_folder.py"
    command = [sys.executable, script, tmp_path, "When does the ferry leave?"]
    command += ["--server", str(client.base_url)]
    answer, _, sources = subprocess.check_output(command, text=True).rpartition("Sources: ")
    assert "nine" in answer or "9" in answer
    assert sources.startswith("boat.txt")
