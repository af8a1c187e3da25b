"""How far the engine's predictions are from exact ones, as a KL divergence.

    python -m benchmarks.divergence MODEL...

A checkpoint that is not quantized is rounded to int8, and compared with transformers in fp32. A
GGUF file is compared with its own values in fp32, beside llama.cpp from `llama-cpp-python`.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

from benchmarks.texts import passages
from vllm_plugin_lowbit import hf

TEXTS, POSITIONS = 64, 64

# Texts have one token more than the positions that are scored. Logits are [text, position, token].
Texts = list[list[int]]
Contender = Callable[[str, Texts], torch.Tensor]


@torch.no_grad()
def exact(model: str, texts: Texts) -> torch.Tensor:
    if model.endswith(".gguf"):
        loaded = hf.load_model(model, activations="float")
    else:
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return torch.cat([loaded(ids).logits for ids in torch.tensor(texts)[:, :-1].split(8)])


def engine(model: str, texts: Texts, **options: str) -> torch.Tensor:
    llm = LLM(model, quantization="lowbit", max_logprobs=-1, additional_config={"lowbit": options})
    every_token = np.tile(np.arange(llm.model_config.get_vocab_size()), (POSITIONS, 1))
    settings = SamplingParams(max_tokens=1, prompt_logprob_token_ids=every_token)
    outputs = [llm.generate({"prompt_token_ids": ids}, settings, use_tqdm=False) for ids in texts]
    llm.llm_engine.engine_core.shutdown()
    return torch.from_numpy(np.stack([output.prompt_token_id_logprobs for (output,) in outputs]))


def llama_cpp(model: str, texts: Texts) -> torch.Tensor:
    from llama_cpp import Llama

    peer, logits = Llama(model, logits_all=True, verbose=False), []
    for tokens in texts:
        peer.reset()
        peer.eval(tokens[:-1])
        logits.append(torch.tensor(peer.scores[:POSITIONS]))
    return torch.stack(logits)


def divergences(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    pairs = (
        (p.double().log_softmax(1), q.double().log_softmax(1))
        for p, q in zip(expected, actual, strict=True)
    )
    return torch.stack([(p.exp() * (p - q)).sum(1) for p, q in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    table = Table("model", "engine", "mean", "first tokens", "other tokens")
    for model in parser.parse_args().models:
        contenders: dict[str, Contender] = {"lowbit": engine}
        if model.endswith(".gguf"):
            contenders["llama.cpp"] = llama_cpp
        else:
            contenders["float activations"] = partial(engine, activations="float")
        texts = passages(hf.load_tokenizer(model), TEXTS, POSITIONS + 1)
        expected = exact(model, texts)
        for name, run in contenders.items():
            each = divergences(expected, run(model, texts))
            means = (f"{part.mean():.5f}" for part in (each, each[:, 0], each[:, 1:]))
            table.add_row(model.rpartition("/")[2], name, *means)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
