"""Answers a question about a folder of text, with three models on one port.

python examples/ask_folder.py FOLDER QUESTION
"""

import argparse
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np
from charset_normalizer import from_path

PASSAGE_LETTERS, TEXTS_A_REQUEST, CANDIDATES, QUOTED = 600, 256, 20, 3
MODELS = {
    "embedder": "all-MiniLM-L6-v2",
    "reranker": "ms-marco-MiniLM-L6-v2",
    "writer": "SmolLM2-135M-Instruct",
}


def read_passages(folder: Path) -> list[tuple[str, str]]:
    """Each with its file's name. A long paragraph is cut, since an embedder reads little."""
    passages = []
    for file in sorted([*folder.rglob("*.txt"), *folder.rglob("*.md")]):
        for paragraph in re.split(r"\n\s*\n", str(from_path(file).best() or "")):
            pieces = textwrap.wrap(paragraph, PASSAGE_LETTERS)
            passages += [(str(file.relative_to(folder)), piece) for piece in pieces]
    return passages


def post(server: str, route: str, **fields: object) -> dict:
    answer = httpx.post(httpx.URL(server).join(route), json=fields, timeout=None)
    if answer.is_error:
        raise SystemExit(f"{server} answered {answer.status_code}: {answer.text}")
    return answer.json()


def embed(server: str, model: str, texts: list[str]) -> Iterator[list[float]]:
    for first in range(0, len(texts), TEXTS_A_REQUEST):
        fields = {"input": texts[first : first + TEXTS_A_REQUEST], "truncate_prompt_tokens": -1}
        answer = post(server, "/v1/embeddings", model=model, **fields)
        yield from (each["embedding"] for each in answer["data"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--server", default="http://127.0.0.1:8000", metavar="URL")
    for job, model in MODELS.items():
        parser.add_argument(f"--{job}", default=model, metavar="MODEL")
    given = parser.parse_args()
    if not (passages := read_passages(given.folder)):
        parser.error(f"{given.folder} has no text in .txt or .md files")

    # Embeddings are cheap, and find the candidates.
    texts = [given.question, *(text for _, text in passages)]
    question, *vectors = embed(given.server, given.embedder, texts)
    near = [passages[index] for index in np.argsort(-np.dot(vectors, question))[:CANDIDATES]]

    # A reranker reads each of them beside the question, which is slower and better.
    fields = {"query": given.question, "documents": [text for _, text in near], "top_n": QUOTED}
    ranked = post(
        given.server, "/rerank", model=given.reranker, **fields, truncate_prompt_tokens=-1
    )
    best = [near[each["index"]] for each in ranked["results"]]

    quotes = "\n\n".join(text for _, text in best)
    chat = [
        {"role": "user", "content": f"{quotes}\n\nAnswer from the text above: {given.question}"}
    ]
    fields = {"messages": chat, "temperature": 0, "max_tokens": 200}
    answer = post(given.server, "/v1/chat/completions", model=given.writer, **fields)
    print(answer["choices"][0]["message"]["content"])
    print("Sources:", ", ".join(dict.fromkeys(name for name, _ in best)))


if __name__ == "__main__":
    try:
        main()
    except httpx.ConnectError as error:
        raise SystemExit(f"No server answers at {error.request.url}.") from None
