"""Perplexity through the engine, beside transformers on the same weights dequantized.

    python -m benchmarks.perplexity CHECKPOINT_FOLDER

The text is from Python's own reference manual, which every installation has.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams

from vllm_plugin_lowbit.formats import StoredMatrix, format_from_config

TOPICS = ("assignment", "calls", "class", "comparisons", "function", "import", "try", "types")
TOKENS_PER_TOPIC = 512


def dequantized_model(folder: Path) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(folder)
    format_ = format_from_config(vars(config).pop("quantization_config"))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    stored = {
        name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()
    }
    for name, parameter in model.named_parameters():
        layer = name.removesuffix(".weight")
        tensors = {
            s: stored[f"{layer}.{s}"]
            for s in ("weight", *format_.suffixes)
            if f"{layer}.{s}" in stored
        }
        if parameter.dim() == 2:
            parameter.data = format_.read(
                StoredMatrix(layer, *parameter.shape, tensors)
            ).dequantize()
        else:
            parameter.data = stored[name].float()
    return model.eval()


def reference_loss(folder: Path, passages: list[list[int]]) -> float:
    model = dequantized_model(folder)
    with torch.no_grad():
        losses = [model(ids, labels=ids).loss for ids in torch.tensor(passages)[:, None]]
    return float(torch.stack(losses).mean())


def engine_loss(folder: Path, passages: list[list[int]]) -> float:
    llm = LLM(str(folder), quantization="lowbit")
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
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    passages = [
        tokenizer.encode(" ".join(topics[name].split()))[:TOKENS_PER_TOPIC] for name in TOPICS
    ]
    ours, theirs = (math.exp(loss(folder, passages)) for loss in (engine_loss, reference_loss))
    print(f"lowbit {ours:.3f}, transformers {theirs:.3f}: {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
