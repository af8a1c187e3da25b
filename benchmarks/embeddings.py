"""Embeds passages with bert-base, beside ONNX Runtime in int8 and llama.cpp in Q8_0.

python -m benchmarks.embeddings --llama-cpp BUILD/bin
"""

import argparse
import contextlib
import itertools
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from rich.console import Console
from rich.table import Table

from benchmarks.measure import machine
from tests.support.encoders import embeddings_of, save_encoder, word_piece_keys
from tests.support.server import free_port, serve
from vllm_plugin_lowbit.host import usable_cores
from vllm_plugin_lowbit.tools.windows import paragraphs

MODEL, PASSAGES, CHECKED = "google-bert/bert-base-uncased", 256, 32
Texts = list[list[int]]
Embed = Callable[[Texts], np.ndarray]


def over_http(address: str) -> Embed:
    def embed(texts: Texts) -> np.ndarray:
        answer = httpx.post(f"{address}embeddings", json={"input": texts}, timeout=None)
        return np.array([each["embedding"] for each in answer.raise_for_status().json()["data"]])

    return embed


def llama_cpp(programs: Path, file: Path, stack: contextlib.ExitStack) -> Embed:
    port = free_port()
    flags = f"--embeddings --host 127.0.0.1 --port {port} -t {usable_cores()} -b 512 -ub 512"
    command = [str(programs / "llama-server"), "-m", str(file), *flags.split()]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(server.terminate)
    client = httpx.Client(transport=httpx.HTTPTransport(retries=8))
    while client.get(f"http://127.0.0.1:{port}/health").is_error:
        time.sleep(0.2)
    return over_http(f"http://127.0.0.1:{port}/v1/")


class Mean(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids).last_hidden_state.mean(1)


def onnx_runtime(model: torch.nn.Module, folder: Path) -> Embed:
    """Texts of one length share a batch, so that it multiplies no padding."""
    file, small = str(folder / "model.onnx"), str(folder / "int8.onnx")
    axes = {"ids": {0: "texts", 1: "tokens"}}
    example = (torch.ones(2, 9, dtype=torch.int64),)
    torch.onnx.export(
        Mean(model), example, file, input_names=["ids"], dynamic_axes=axes, dynamo=False
    )
    optimize_model(file, "bert").save_model_to_file(file)
    # With all 8 bits, its sums overflow on a processor without VNNI.
    settings = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
    quantize_dynamic(file, small, **settings, extra_options={"DefaultTensorType": 1})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(small, options)

    def embed(texts: Texts) -> np.ndarray:
        found = {}
        for _, group in itertools.groupby(sorted(texts, key=len), len):
            batch = list(group)
            (vectors,) = session.run(None, {"ids": np.array(batch)})
            found |= dict(zip(map(tuple, batch), vectors, strict=True))
        return np.array([found[tuple(text)] for text in texts])

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="of its programs")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="eager")
    chosen = random.Random(0).sample(paragraphs(), PASSAGES)
    texts = tokenizer(chosen, truncation=True).input_ids
    exact, tokens = embeddings_of(model, texts[:CHECKED], "MEAN"), sum(map(len, texts))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pooling = "--pooler-config", '{"seq_pooling_type": "MEAN"}'
        for part in (model, tokenizer):  # Without the head that fills in words.
            part.save_pretrained(folder / "bert")
        client = stack.enter_context(serve(folder / "bert", folder / "log", *pooling))
        engines = {"lowbit": over_http(str(client.base_url))}
        engines["ONNX Runtime"] = onnx_runtime(model, folder)
        if given.llama_cpp:
            keys = {"pooling_type": 1}, word_piece_keys(tokenizer) | {"token_type_count": 2}
            file = save_encoder(folder / "model.gguf", model, *keys, "Q8_0")
            engines["llama.cpp"] = llama_cpp(given.llama_cpp, file, stack)
        cosines = {
            name: torch.cosine_similarity(torch.tensor(embed(texts[:CHECKED])), exact).min()
            for name, embed in engines.items()
        }
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for _, (name, embed) in itertools.product(range(given.rounds), engines.items()):
            start = time.perf_counter()
            embed(texts)
            rates[name].append(tokens / (time.perf_counter() - start))
    lengths = f"{min(map(len, texts))} to {max(map(len, texts))} tokens, {tokens:,} in all"
    table = Table("", "tokens a second", "lowbit's gain", "least cosine", title=machine())
    for name, own in rates.items():
        gain = median(ours / theirs for ours, theirs in zip(rates["lowbit"], own, strict=True))
        table.add_row(name, f"{median(own):,.0f}", f"{gain:.2f}x", f"{cosines[name]:.4f}")
    Console(width=120).print(table, f"{PASSAGES} passages of {lengths}")


if __name__ == "__main__":
    main()
