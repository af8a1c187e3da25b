"""Perplexity through the engine, beside transformers in fp32 with float activations.

    python -m benchmarks.perplexity MODEL

The text is from Python's own reference manual, which every installation has.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from vllm import LLM, SamplingParams

from vllm_plugin_lowbit import hf

TOPICS = ("assignment", "calls", "class", "comparisons", "function", "import", "try", "types")
TOKENS_PER_TOPIC = 512


def reference_loss(checkpoint: Path, passages: list[list[int]]) -> float:
    model = hf.load_model(checkpoint, activations="float")
    with torch.no_grad():
        losses = [model(ids, labels=ids).loss for ids in torch.tensor(passages)[:, None]]
    return float(torch.stack(losses).mean())


def engine_loss(checkpoint: Path, passages: list[list[int]]) -> float:
    llm = LLM(str(checkpoint), quantization="lowbit")
    prompts = [{"prompt_token_ids": tokens} for tokens in passages]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [
        choices[token].logprob
        for output in outputs
        for token, choices in zip(
            output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True
        )
    ]
    return -sum(logprobs) / len(logprobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    checkpoint = parser.parse_args().checkpoint
    tokenizer = hf.load_tokenizer(checkpoint)
    passages = [
        tokenizer.encode(" ".join(topics[name].split()))[:TOKENS_PER_TOPIC] for name in TOPICS
    ]
    ours, theirs = (math.exp(loss(checkpoint, passages)) for loss in (engine_loss, reference_loss))
    print(f"lowbit {ours:.3f}, float activations {theirs:.3f}: {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
